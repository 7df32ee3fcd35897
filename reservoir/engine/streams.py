"""Making, changing, pausing and dropping streams. Each is a commit that no other request shares."""

from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

from reservoir.engine.engine import Engine
from reservoir.model.errors import InvalidRequest, ReservoirError
from reservoir.model.limits import Compression, Flow, Limits, Retention, StoredSettings, check_types
from reservoir.model.streams import StreamChange, checked_name
from reservoir.storage.context import View, Write
from reservoir.storage.ledger import streams
from reservoir.storage.ledger.books import no_such_stream


def declare(
    engine: Engine,
    changes: Mapping[str, StreamChange],
    *,
    create: bool = True,
    file: Mapping[str, Any] | None = None,
) -> None:
    """Make or change all of these streams, or none. If they are already so, nothing is written.

    `file` has keywords of `set_limits`, for the same commit. If there is no room for a new stream,
    they may be stored without it.
    """

    def changed_file(view: View) -> StoredSettings | None:
        settings = view.settings.changed(**file) if file else view.settings
        return None if settings == view.settings else settings

    def survey(view: View) -> tuple[bool, list[str]]:
        differing = streams.differing(view, changes)
        new = [name for name in differing if name not in view.books.streams]
        return bool(differing or changed_file(view)), new

    def work(write: Write) -> ReservoirError | None:
        if settings := changed_file(write):
            streams.change_file(write, settings)
        return streams.declare(write, changes)

    differs, new = engine.look(survey)
    if new and (not create or engine.store.read_only):
        raise no_such_stream(new[0])
    # A limit can be changed on a full disk, but a new stream may not take its headroom.
    if differs and (refusal := engine.commit_alone(work, draining=not new)):
        raise refusal


def drop(engine: Engine, name: str, discard: bool) -> None:
    work = partial(streams.drop, name=checked_name(name), discard=discard is True)
    engine.commit_alone(work, draining=True)


def set_limits(
    engine: Engine,
    limits: Limits | None,
    retention: Retention | None,
    compression: Compression | None,
) -> None:
    """Those of the whole file. If they are already so, nothing is written."""
    check_types(limits, retention, compression)
    engine.store.check_writable()
    declare(engine, {}, file={"limits": limits, "retention": retention, "compression": compression})


def set_pause(engine: Engine, flow: Flow, name: str | None, is_paused: bool) -> None:
    if flow not in get_args(Flow):
        raise InvalidRequest("only ingress or delivery can be paused")
    name = None if name is None else checked_name(name)
    work = partial(streams.set_pause, flow=flow, name=name, is_paused=is_paused)
    engine.commit_alone(work, draining=True)
