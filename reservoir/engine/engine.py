"""One open reservoir, as both facades use it: who may write, in what order, and what is counted."""

import math
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from reservoir.engine import forks, snapshot
from reservoir.engine.maintenance import Maintenance
from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.engine.turn import GroupCommit
from reservoir.engine.waiting import Listeners
from reservoir.engine.writer import Request, Writer, result
from reservoir.interrupts import interrupt_safe
from reservoir.model.errors import (
    CapacityRefused,
    InvalidRequest,
    ReservoirClosed,
    ReservoirError,
    StorageFailed,
)
from reservoir.model.limits import Limits
from reservoir.model.snapshot import Snapshot
from reservoir.storage import check
from reservoir.storage.context import View
from reservoir.storage.opening import Options
from reservoir.storage.queue import dead_letters
from reservoir.storage.sqlite.database import BUSY_SECONDS
from reservoir.storage.sqlite.faults import as_storage_failures
from reservoir.storage.store import Store

T = TypeVar("T")


class Engine:
    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        with as_storage_failures():
            file = Path(path).resolve()
        forks.check_openable(file)
        self.clock = options.clock
        self.tally = Tally()
        self.listeners = Listeners()
        self._options = options
        self._forked = False
        with forks.no_fork():
            self.store = Store(file, options)
            self.posture = Posture(self.store, self.tally)
            self.writer = Writer(self.store, self.posture, self.tally, self.listeners)
            self.group: GroupCommit[Request] = GroupCommit(self.writer.commit)
            self.maintenance = Maintenance(
                self.store,
                self.posture,
                self.turn,
                self.group.is_wanted_urgently,
                self.writer.committed,
            )
            forks.watch(self)
        self._may_write = not options.read_only and self.store.settings.owner == options.owner
        try:
            if not options.read_only:
                self.maintenance.start(in_background=options.auto_maintain)
        except BaseException:
            self.close()
            raise

    @property
    def limits(self) -> Limits:
        """As last read from the file."""
        return self.store.settings.limits

    def perform(self, request: Request) -> Any:
        """Return once the request is on disk, or raise."""
        return result(self.perform_all((request,))[0])

    def perform_all(self, requests: Sequence[Request]) -> list[Any]:
        """A result or an exception for each."""
        try:
            if not self._may_write:
                self.check_writable()  # which says why not
            return self.group.submit(requests)
        except ReservoirError as error:
            return [self.writer.told(error) for _ in requests]

    @interrupt_safe
    def turn(self, wait_seconds: float = BUSY_SECONDS) -> Generator[None, None, None]:
        """The writing connection to oneself."""
        self._check_open()
        with self.group.turn(wait_seconds):
            self._check_open()
            yield

    def view(self) -> AbstractContextManager[View]:
        self._check_open()
        return self.store.read()

    def look(self, work: Callable[[View], T]) -> T:
        try:
            with self.view() as view, as_storage_failures():
                return work(view)
        except StorageFailed as error:
            # A look that fails says nothing about appends, unless it has found damage.
            (self.posture if error.reason == "storage_corrupt" else self.tally).failed(error)
            raise

    def snapshot(self) -> Snapshot:
        return self.look(lambda view: snapshot.take(view, self.store, self.posture, self.tally))

    def redrive(self, seqs: list[int] | None) -> int:
        if seqs is None:
            return self._in_steps(dead_letters.redrive_next)
        return int(self.perform(lambda write: dead_letters.redrive(write, seqs)))

    def purge(self, seqs: list[int] | None) -> int:
        if seqs is None:
            return self._in_steps(dead_letters.purge_next)
        return int(self.perform(lambda write: dead_letters.purge(write, seqs)))

    def check(self) -> list[str]:
        return self.look(check.check)

    def backup(self, destination: str | os.PathLike[str]) -> None:
        # Not `look`: a full or failing destination says nothing about the reservoir's own disk.
        with self.view() as view, as_storage_failures():
            check.backup(view, Path(destination).absolute())

    def maintain(self) -> bool:
        self._check_not_read_only()
        return self.maintenance.step()

    def check_writable(self) -> None:
        self._check_not_read_only()
        if (owner := self.store.settings.owner) != self._options.owner:
            raise ReservoirError(
                "forbidden", f"this is the outbox of {owner!r}; others may only look"
            )

    def close(self) -> None:
        """Whatever is already waiting for the turn is answered first."""
        if self._forked:
            return
        with self.group.turn(math.inf, urgent=True):
            self._may_write = False
            self.store.close()
        self.maintenance.stop()
        self.listeners.notify()

    def pause_for_fork(self, stack: ExitStack, wait_seconds: float) -> bool:
        """Keep this process's threads out of SQLite. Returns whether the writer is idle."""
        if self._forked:
            return True
        try:
            stack.enter_context(self.group.turn(wait_seconds, urgent=True))
        except ReservoirError:
            return False
        stack.enter_context(self.store.readers.paused(wait_seconds))
        return True

    def disown_after_fork(self, writer_was_idle: bool) -> None:
        if not self.store.closed and not self._forked:
            self._forked, self._may_write = True, False
            readers, reading = self.store.readers.disown()
            idle = writer_was_idle and not reading
            forks.dispose(self.store.path, [*readers, self.store.db], idle=idle)

    def check_not_forked(self) -> None:
        if self._forked:
            raise InvalidRequest("this reservoir was opened before fork(); open it in the child")

    def _check_open(self) -> None:
        self.check_not_forked()
        if self.store.closed:
            raise ReservoirClosed

    def _check_not_read_only(self) -> None:
        self._check_open()
        if self._options.read_only:
            raise ReservoirError("forbidden", "this reservoir was opened with read_only=True")

    def _in_steps(self, step: Callable[..., list[int]]) -> int:
        """Over all dead letters, in short transactions, or until the pending quotas are full."""
        count = after = 0
        try:
            while seqs := self.perform(partial(step, after=after)):
                count, after = count + len(seqs), seqs[-1]
        except CapacityRefused:
            if not count:
                raise
        except StorageFailed as error:
            if not count:
                raise
            # A new error, since everyone in the failed commit was given that one.
            detail = f"{error.detail}; it stopped after {count} dead letters, which are done"
            raise StorageFailed(error.reason, detail) from error
        return count
