"""Puts together one handle's store, writer, posture and maintenance, and closes them.

Those four *parts* belong to one process. A forked child drops them, and makes its own when it first
needs one, so that a child that never uses the handle never opens the file.
"""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar, cast

from reservoir.engine import forks, snapshot
from reservoir.engine.consumers import Consumers
from reservoir.engine.maintenance import Maintenance
from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.engine.writer import Writer
from reservoir.model.errors import InvalidRequest, ReservoirClosed, StorageFailed
from reservoir.model.snapshot import Snapshot, StreamSnapshot
from reservoir.storage.check import check
from reservoir.storage.context import View, Write
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.faults import as_storage_failures
from reservoir.storage.store import Store

T = TypeVar("T")


class _Part(Generic[T]):
    """Python asks this only if the engine has no attribute of the same name: after a fork."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, engine: "Engine", owner: type) -> T:
        engine.open_in_child()
        return cast(T, vars(engine)[self._name])


class Engine:
    """What a `Reservoir` or an `AsyncReservoir` holds. Any thread may use it."""

    store = _Part[Store]()
    posture = _Part[Posture]()
    writer = _Part[Writer]()
    maintenance = _Part[Maintenance]()

    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        with as_storage_failures():
            self._file = Path(path).resolve()
        # A child stores no settings: a worker that starts days later would undo an operator's.
        self._in_child = replace(
            options, limits=None, retention=None, compression=None, create=False
        )
        self.clock = options.clock
        # Streams that the server was told to have, and that a full disk has kept it from making.
        self.streams_awaiting_room: set[str] = set()
        self.forks = 0  # how many forks lie between the process that opened it and this one
        self._closed = False
        self._start_process()
        self._open(options)

    def forked(self) -> None:
        for name in ("store", "posture", "writer", "maintenance"):
            vars(self).pop(name, None)
        self.forks += 1
        self._start_process()

    def open_in_child(self) -> None:
        """Does nothing if this process has its parts. If it fails, the next use tries again."""
        with self._opening:
            if self.has_parts:
                return
            if self._closed:
                raise ReservoirClosed
            if self._in_child.owner is not None:
                raise InvalidRequest("this outbox was opened before fork(); open it in the child")
            self._open(self._in_child)

    def look(self, work: Callable[[View], T]) -> T:
        """Run `work` on one unchanging view of the file, without waiting for the turn."""
        try:
            with self.store.read() as view, as_storage_failures():
                return work(view)
        except StorageFailed as error:
            self.failed_aside(error)
            raise

    def commit_alone(self, work: Callable[[Write], T], *, draining: bool) -> T:
        """Run `work` in a commit that no other request shares. `draining` may use the headroom."""
        store = self.store
        store.check_writable()
        try:
            with self.writer.turn():
                done, write = store.drain(work) if draining else store.write(work, draining=False)
                self.writer.committed(write)
        except StorageFailed as error:
            self.failed_aside(error)
            raise
        return done

    def failed_aside(self, error: StorageFailed) -> None:
        """Record a failure, such as a read's, that says nothing of appends unless it is damage."""
        (self.posture if error.reason == "storage_corrupt" else self.tally).failed(error)

    def check(self) -> list[str]:
        found = self.look(check)
        self.posture.checked(found.failure())
        return found.problems()

    def snapshot(self) -> Snapshot:
        return self.look(lambda view: snapshot.take(view, self.store, self.posture, self.tally))

    def stream_snapshot(self, name: str) -> StreamSnapshot:
        def take(view: View) -> StreamSnapshot:
            stream, available = view.books.stream(name), self.store.headroom.disk().available
            return snapshot.take_stream(view, stream, available, self.posture, self.tally)

        return self.look(take)

    def close(self) -> None:
        """Requests that are already waiting for the turn are answered first."""
        with self._opening:
            self._closed = True
        if self.has_parts:
            _close(self.writer, self.maintenance)

    def _start_process(self) -> None:
        self.tally = Tally()
        self.consumers = Consumers()
        self.has_parts = False
        self._opening = threading.RLock()

    def _open(self, options: Options) -> None:
        forks.check_openable(self._file)
        with forks.no_fork():
            store = Store(self._file, options)
            posture = Posture(store, self.tally)
            writer = Writer(store, posture, self.tally)
            maintenance = Maintenance(writer, posture)
            forks.watch(self, writer)
        try:
            if not options.read_only:
                maintenance.start(in_background=options.auto_maintain)
        except BaseException:
            _close(writer, maintenance)
            raise
        # Last, and in one step: other threads use the parts as soon as they are there.
        vars(self).update(
            store=store, posture=posture, writer=writer, maintenance=maintenance, has_parts=True
        )


def _close(writer: Writer, maintenance: Maintenance) -> None:
    with writer.group_commit.turn(math.inf, urgent=True):
        writer.store.close()
    maintenance.stop()
    writer.listeners.close()
