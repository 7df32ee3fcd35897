"""The reservoir, for threads. The queue's own methods are in `queue.py`."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Self, Unpack

from reservoir.api import finding, restoring, transaction
from reservoir.api.queue import Queue, Stream
from reservoir.api.transaction import Reader, Transaction
from reservoir.engine import streams
from reservoir.engine.engine import Engine
from reservoir.model.events import Event, Imported, Replayed
from reservoir.model.limits import Compression, Flow, Limits, Retention
from reservoir.model.search import Filters
from reservoir.model.snapshot import Snapshot
from reservoir.model.streams import DEFAULT, StreamChange, checked_name
from reservoir.storage.backup import backup
from reservoir.storage.clock import Clock
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.database import Durability


class Reservoir(Queue):
    """A durable, bounded buffer in one file. Threads and forked processes may share it."""

    def __init__(self, engine: Engine) -> None:
        """Use `Reservoir.open`."""
        super().__init__(engine, DEFAULT)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        limits: Limits | None = None,
        retention: Retention | None = None,
        compression: Compression | None = None,
        durability: Durability = "full",
        create: bool = True,
        read_only: bool = False,
        owner: str | None = None,
        first_seq: int = 1,
        auto_maintain: bool = True,
        clock: Clock = time,
    ) -> Self:
        """Open the file, or create it. The fields named in `limits` and `retention` are stored.

        With `owner`, a new file is that owner's ordered outbox.
        """
        options = Options(
            limits,
            retention,
            compression,
            durability,
            create,
            read_only,
            owner,
            first_seq,
            auto_maintain,
            clock,
        )
        return cls(Engine(path, options))

    def stream(
        self,
        name: str,
        *,
        limits: Limits | None = None,
        retention: Retention | None = None,
        copy_of: str | None = None,
        compression: Compression | None = None,
        create: bool = True,
    ) -> Stream:
        """The stream of that name, made if it is missing. The settings that are named are stored.

        With `copy_of`, it gets every event that that stream admits from now on, until it is "off".
        """
        change = StreamChange(
            limits=limits, retention=retention, copy_of=copy_of, compression=compression
        )
        streams.declare(self._engine, {checked_name(name): change}, create=create)
        return Stream(self._engine, name)

    def drop_stream(self, name: str, *, discard: bool = False) -> None:
        """Delete a stream. If it has pending events or dead letters, that needs `discard`."""
        streams.drop(self._engine, name, discard)

    def set_limits(
        self,
        limits: Limits | None = None,
        *,
        retention: Retention | None = None,
        compression: Compression | None = None,
    ) -> None:
        """Store the fields that are named, for the whole file. `stream` does so for one stream."""
        streams.set_limits(self._engine, limits, retention, compression)

    def pause(self, flow: Flow, *, stream: str | None = None) -> None:
        """Refuse new events ("ingress") or claims ("delivery"), in one stream or in all."""
        streams.set_pause(self._engine, flow, stream, True)

    def resume(self, flow: Flow, *, stream: str | None = None) -> None:
        streams.set_pause(self._engine, flow, stream, False)

    def find(self, *, newest_first: bool = False, **filters: Unpack[Filters]) -> Iterator[Event]:
        """The events of any stream that meet the filters, read as they are asked for."""
        return finding.events_of(finding.pages_for(self._engine, filters, newest_first))

    def replay(self, *, wait_seconds: float = 0, **filters: Unpack[Filters]) -> Replayed:
        """Append the delivered events that meet the filters again, each to its own stream."""
        return restoring.to_the_end(restoring.replay(self._engine, filters, wait_seconds))

    def export_events(self, **filters: Unpack[Filters]) -> Iterator[bytes]:
        """A line of JSON for each event that meets the filters, for `import_events`."""
        return chain.from_iterable(finding.exported(finding.pages_for(self._engine, filters)))

    def import_events(
        self, lines: Iterable[bytes], *, trust: bool = False, wait_seconds: float = 0
    ) -> Imported:
        """Store exported events as they were, but for those whose ids are known.

        Only with `trust` does an event keep the mark of its sender's proof, and so get signed.
        """
        steps = restoring.import_events(self._engine, lines, trust, wait_seconds)
        return restoring.to_the_end(steps)

    def transaction(self, *, draining: bool = False) -> AbstractContextManager[Transaction]:
        """One commit for your own tables and your events. Other writers wait, so keep it short."""
        return transaction.transaction(self._engine, draining=draining)

    def read(self) -> AbstractContextManager[Reader]:
        """One unchanging view for your own queries. It blocks no writer."""
        return transaction.read(self._engine)

    def snapshot(self) -> Snapshot:
        return self._engine.snapshot()

    def maintain(self) -> bool:
        """Do one short step of maintenance, as the background thread does. True if more is due."""
        return self._engine.maintenance.step()

    def check(self) -> list[str]:
        """Verify the whole file and recount its totals. Returns the problems; changes nothing."""
        return self._engine.check()

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new file, while writes go on."""
        backup(self._engine.store, path)

    def close(self) -> None:
        """Stop any `consume`, answer the calls that have been made, and refuse later ones."""
        self._close_handle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
