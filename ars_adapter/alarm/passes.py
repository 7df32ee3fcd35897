"""One pass of the alarm: expiry, mirror, rotation, snapshot and collection, in that order.

klappy://canon/constraints/ars-bounded-storage#P4
"""

import fcntl
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ars_adapter.alarm import collection, epochs, expiry, rotation, snapshots
from ars_adapter.alarm.mirror import Mirror
from ars_adapter.db.account import Account
from ars_adapter.db.snapshot_index import overdue_seconds
from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import Fenced, local_files
from ars_adapter.model.progress import Progress
from ars_adapter.objects.tails import End
from reservoir import Clock, ReservoirError, StorageFailed

log = logging.getLogger(__name__)

_NOTE_SUCCESS_EVERY_MS = 60_000
_LONGEST_ABSENCE_MS = 3_600_000
_FAILURES_BEFORE_A_PAUSE = 3
_LONGEST_PAUSE_SECONDS = 3600

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class AlarmReport:
    """What one pass did."""

    expired_records: int
    mirrored_events: int
    rotated_rows: int
    took_snapshot: bool
    collected_objects: int


class _Backoff:
    """Spaces out the retries of a failing step, each of which transfers a whole snapshot."""

    def __init__(self, step: str, clock: Clock) -> None:
        self._step, self._clock = step, clock
        self._failures, self._failed_at, self._cause = 0, 0.0, ""

    def attempt(self, work: Callable[[], T], *, at_once: bool) -> T:
        if (repeats := self._failures - _FAILURES_BEFORE_A_PAUSE) >= 0 and not at_once:
            pause_seconds = min(60 * 2**repeats, _LONGEST_PAUSE_SECONDS)
            if self._clock.monotonic() < self._failed_at + pause_seconds:
                detail = f"the {self._step} keeps failing, so it is put off: {self._cause}"
                raise StorageFailed("storage_io", detail)
        try:
            result = work()
        except ReservoirError as error:
            self._failures += 1
            self._failed_at, self._cause = self._clock.monotonic(), error.detail
            raise
        self._failures = 0
        return result


class Alarm:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._mirror = Mirror(account)
        self._confirmed_at_ms: int | None = None
        self._snapshots = _Backoff("snapshot", account.clock)
        self._collections = _Backoff("collection", account.clock)
        self.succeeded_at_ms: int | None = None

    def run(self, progress: Progress, *, full: bool, afresh: bool) -> AlarmReport:
        """One pass. A step that fails holds up only the steps that depend on it."""
        account = self._account
        failures: list[ReservoirError] = []
        expired = rotated = collected = 0
        took_snapshot = False
        with alarm_path(), _deferred(failures):
            # Before the lock, which another pass may hold while it waits for the bucket.
            expired = self.expire()
        with self._exclusively():
            account.records.forget()
            before = account.meta()
            if full:  # Record the request first, so that a later pass does it if this one fails.
                account.note(snapshot_wanted=1)
            self._catch_up(progress, afresh=afresh, insist=full)
            # A read-only copy, or a store that has handed over, has a role and skips these steps.
            if "role" not in before:
                with _deferred(failures):
                    rotated = self._rotate(progress)
                with _deferred(failures):
                    took_snapshot = self._snapshot_if_due(progress, at_once=full)
                with _deferred(failures):
                    collected = self._collections.attempt(
                        lambda: collection.collect(account, progress), at_once=full
                    )
            elif full and before["epoch"]:  # A snapshot can mend what a restore fails on.
                snapshots.take(account, self._mirror, progress)
                took_snapshot = True
            if failures:
                raise failures[0]
            after = account.meta()
            self._succeeded(after.get("alarm_succeeded_at_ms"))
        return AlarmReport(
            expired_records=expired,
            mirrored_events=after["watermark"] - before["watermark"],
            rotated_rows=rotated,
            took_snapshot=took_snapshot,
            collected_objects=collected,
        )

    def expire(self) -> int:
        """The first step of a pass alone. It waits neither for the objects nor for another pass."""
        if "fenced" in self._account.meta():
            return 0
        try:
            expiry.watch_admission(self._account)
            return expiry.expire(self._account)
        except Fenced:  # It happened just now, and whoever fenced the store has reported it.
            return 0

    def mirror(self, progress: Progress) -> None:
        """Mirror what is pending, without the other steps of a pass."""
        with self._exclusively():
            self._catch_up(progress)

    def hand_over(self, progress: Progress, can_be_restored: Callable[[], bool]) -> int:
        """Stop taking writes, mirror the rest and mark the end. Returns the last change's seq."""
        account = self._account
        with self._exclusively():
            # Writes stop only once the objects are known to be sound, and little is left to send.
            self._catch_up(progress, insist=True)
            if account.meta()["epoch"] and not can_be_restored():
                snapshots.take(account, self._mirror, progress)
            if "role" not in account.meta():
                account.note(fenced=epochs.HANDED_OVER, role="leaving")
                account.lease_clock.pause()
                account.save_pause()
                self._catch_up(progress)
        return account.last_seq()

    def _catch_up(self, progress: Progress, *, afresh: bool = False, insist: bool = False) -> None:
        """A copy, or a store that has handed over, leaves the objects alone unless told to."""
        account = self._account
        known, seq, now_ms = account.meta(), account.last_seq(), account.now_ms()
        if (role := known.get("role")) in ("copy", "left"):
            if not insist:
                return
            if role == "copy":
                raise Fenced(epochs.COPY)
            if epochs.exists(account.objects, known["epoch"] + 1):
                detail = "the account has been handed over and restored elsewhere already"
                raise ReservoirError("conflict", detail)
        epochs.confirm(account, thorough=self._has_been_away(now_ms), afresh=afresh)
        self._mirror.catch_up(seq, progress)
        self._confirmed_at_ms = now_ms
        if role:  # A hand-over is marked here, so that any pass finishes an interrupted one.
            epochs.prepare_upload(account)
            epoch = account.meta()["epoch"]
            end = End("owner", known.get("refused_since_ms", now_ms))
            if epoch and not epochs.mark_end(account.objects, epoch, seq, end):
                epochs.fence(account, epochs.DIVERGED)
            account.note(role="left")

    def _has_been_away(self, now_ms: int) -> bool:
        """Whether another copy could have written the next tail object, and collected it since."""
        grace_ms = self._account.settings.collection_grace_seconds * 1000
        at_ms = self._confirmed_at_ms
        return at_ms is None or abs(now_ms - at_ms) > min(grace_ms / 2, _LONGEST_ABSENCE_MS)

    def _rotate(self, progress: Progress) -> int:
        account = self._account
        resumed = expiry.resume_if_admitting(account)
        forgot = rotation.forget_old_keys(account)
        rotated = rotation.rotate(account, progress)
        if resumed or forgot or rotated:
            self._mirror.catch_up(account.last_seq(), progress)
        return rotated

    def _snapshot_if_due(self, progress: Progress, *, at_once: bool) -> bool:
        account = self._account
        with account.reservoir.read() as db:
            interval_seconds = account.settings.snapshot_interval_seconds
            overdue = overdue_seconds(db, account.now_ms(), interval_seconds)
        if overdue is None or not account.meta()["epoch"]:
            return False
        self._snapshots.attempt(
            lambda: snapshots.take(account, self._mirror, progress), at_once=at_once
        )
        return True

    def _succeeded(self, noted_ms: int | None) -> None:
        self.succeeded_at_ms = now_ms = self._account.now_ms()
        if noted_ms is None or abs(now_ms - noted_ms) >= _NOTE_SUCCESS_EVERY_MS:
            self._account.note(alarm_succeeded_at_ms=now_ms)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Allow one pass at a time across threads and processes. A crash frees the lock."""
        # The lock has its own file: closing a descriptor of the database would drop SQLite's locks.
        path = self._account.path.with_name(f"{self._account.path.name}-alarm")
        with alarm_path():
            with local_files(f"cannot open {path}"):
                lock = path.open("ab")
            with lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield


@contextmanager
def _deferred(failures: list[ReservoirError]) -> Iterator[None]:
    try:
        yield
    except ReservoirError as error:
        if failures:
            log.warning("a later step of the same pass failed too: %s", error)
        failures.append(error)
