"""Puts together one handle's store, writer, posture and maintenance, and closes them."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from reservoir.engine import forks, snapshot
from reservoir.engine.maintenance import Maintenance
from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.engine.writer import Writer
from reservoir.model.errors import StorageFailed
from reservoir.model.snapshot import Snapshot, StreamSnapshot
from reservoir.storage.check import check
from reservoir.storage.context import View, Write
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.faults import as_storage_failures
from reservoir.storage.store import Store

T = TypeVar("T")


class Engine:
    """What a `Reservoir` or an `AsyncReservoir` holds. Any thread may use it."""

    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        with as_storage_failures():
            file = Path(path).resolve()
        forks.check_openable(file)
        self.clock = options.clock
        self.tally = Tally()
        # Streams that the server was told to have, and that a full disk has kept it from making.
        self.streams_awaiting_room: set[str] = set()
        with forks.no_fork():
            self.store = Store(file, options)
            self.posture = Posture(self.store, self.tally)
            self.writer = Writer(self.store, self.posture, self.tally)
            self.maintenance = Maintenance(self.writer, self.posture)
            forks.watch(self.writer)
        try:
            if not options.read_only:
                self.maintenance.start(in_background=options.auto_maintain)
        except BaseException:
            self.close()
            raise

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
        if self.store.forked:
            return
        with self.writer.group_commit.turn(math.inf, urgent=True):
            self.store.close()
        self.maintenance.stop()
        self.writer.listeners.close()
