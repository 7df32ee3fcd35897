"""What a server does for its streams: make them, give each its forwarder, and warn of neglect."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

import click

from reservoir import AsyncReservoir, AsyncStream, StorageFailed, StreamSnapshot
from reservoir.api.asynchronous import engine_of
from reservoir.cli.kit.terminal import counted
from reservoir.cli.settings import (
    CliSettings,
    DownstreamSection,
    ForwardSection,
    HttpSinkSection,
    StreamSettings,
    blaming,
)
from reservoir.engine import streams
from reservoir.forward import Forwarder, ForwardSettings, HttpSink, NatsSink
from reservoir.http import Door
from reservoir.http.acceptor import max_connections

log = logging.getLogger("reservoir.serve")

RETRY_SECONDS = 1.0
WARN_EVERY_SECONDS = 600.0


class ServedStreams:
    def __init__(self, settings: CliSettings) -> None:
        """Checks the settings, and touches no file."""
        self._changes = settings.stream_changes()
        self._downstreams: dict[str, StreamSettings] = {}
        self.doors: dict[str, Door] = {}
        for name, own in settings.streams.items():
            with blaming(name):
                if door := own.door():
                    self.doors[name] = door
                if _is_forwarded(own):
                    _downstream(own, door)  # only to check its settings
                    self._downstreams[name] = own

    async def declare(self, buffer: AsyncReservoir) -> None:
        """Make them all. On a full disk, leave out the new ones, so that the rest can drain."""
        engine, changes = engine_of(buffer), self._changes
        try:
            await asyncio.to_thread(streams.declare, engine, changes)
        except StorageFailed as error:
            new = changes.keys() - engine.store.terms.keys()
            if error.reason != "storage_full" or not new:
                raise
            engine.streams_awaiting_room = new
            log.warning("no room yet to make %s: %s", ", ".join(sorted(new)), error.detail)
            rest = {n: c for n, c in changes.items() if n not in new and c.copy_of not in new}
            await asyncio.to_thread(streams.declare, engine, rest)

    def forwarders(self, buffer: AsyncReservoir) -> list[Forwarder]:
        forwarders, sends, terms = [], 0, engine_of(buffer).store.terms
        for name, own in self._downstreams.items():
            # A copy's events passed its original's door, and are signed with that one's secrets.
            original = terms[name].own.copy_of if name in terms else own.copy_of
            sink, forwarding = _downstream(own, self.doors.get(original or name))
            forwarders.append(Forwarder(AsyncStream(buffer._async, name), sink, forwarding))
            sends += forwarding.concurrency
        if sends > max_connections():
            log.warning(
                "the forwarders may need %d connections, and there are file descriptors for %d. "
                "Raise the limit on open files (ulimit -n), or lower forward_concurrency",
                *(sends, max_connections()),
            )
        return forwarders

    def announce_doors(self, url: str) -> None:
        for name, door in self.doors.items():
            log.info("the door of %s takes the sender %s at %s/in/%s", name, door.sender, url, name)
            if name not in self._downstreams:
                log.warning("[streams.%s] has no forward_to: its events wait to be claimed", name)

    async def tend(self, buffer: AsyncReservoir) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._await_room(buffer))
            while True:
                with suppress(StorageFailed):  # the posture has logged it
                    for warning in self._neglect((await buffer.snapshot()).streams):
                        log.warning("%s", warning)
                await asyncio.sleep(WARN_EVERY_SECONDS)

    async def _await_room(self, buffer: AsyncReservoir) -> None:
        engine = engine_of(buffer)
        while waiting := engine.streams_awaiting_room:
            await asyncio.sleep(RETRY_SECONDS)
            # Only what was left out: an operator may have changed the others in the meantime.
            rest = {n: c for n, c in self._changes.items() if waiting & {n, c.copy_of}}
            with suppress(StorageFailed):
                await asyncio.to_thread(streams.declare, engine, rest)
                engine.streams_awaiting_room = set()
                log.info("made %s, now that there is room", ", ".join(sorted(waiting)))

    def _neglect(self, found: Mapping[str, StreamSnapshot]) -> Iterator[str]:
        for name, stream in found.items():
            is_named = name in self._changes
            held = counted(stream.pending_rows + stream.dead_letter_rows, "undelivered event")
            is_stuck = (stream.oldest_pending_seconds or 0) > WARN_EVERY_SECONDS
            if stream.copy_of and name not in self._downstreams and (is_stuck or not is_named):
                yield (
                    f"the stream {name} has {held} and no forwarder. It is a copy of "
                    f"{stream.copy_of}, which it will shut once it is full: drain it, drop it, or "
                    'detach it with copy_of = "off"'
                )
            elif not is_named and (stream.pending_rows or stream.dead_letter_rows):
                yield (
                    f"the stream {name} has {held}, and the settings do not name it: add "
                    f"[streams.{name}] to the --config file, or run "
                    f"`reservoir streams drop {name} --discard`"
                )


def _is_forwarded(settings: StreamSettings) -> bool:
    idle = settings.named(ForwardSection) + settings.named(HttpSinkSection)
    if idle and "forward_to" not in settings.named(DownstreamSection):
        raise click.UsageError(f"{idle[0]} needs forward_to")
    return settings.forward_to is not None


def _downstream(
    settings: StreamSettings, door: Door | None
) -> tuple[HttpSink | NatsSink, ForwardSettings]:
    url, forwarding = settings.forward_to, settings.build(ForwardSection)
    scheme = url.partition("://")[0].lower()
    if scheme in ("http", "https"):
        return settings.build(HttpSinkSection, url=url, door=door), forwarding
    if scheme not in ("nats", "tls"):
        raise click.UsageError("forward_to must begin with http://, https://, nats:// or tls://")
    if for_http := settings.named(HttpSinkSection):
        raise click.UsageError(f"{for_http[0]} is for HTTP, but forward_to names NATS")
    return NatsSink(url), forwarding
