"""The background pass, and the only code that writes or removes objects.

klappy://canon/constraints/ars-bounded-storage#P4
"""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ars_adapter.account import Account
from ars_adapter.alarm import collection, epochs, expiry, rotation, snapshots
from ars_adapter.alarm.mirror import Mirror
from ars_adapter.policy import alarm_path
from ars_adapter.progress import Progress
from ars_adapter.snapshot_index import overdue_seconds
from reservoir import ReservoirError, StorageFailed

log = logging.getLogger(__name__)

_NOTE_SUCCESS_EVERY_MS = 60_000
_LONGEST_SNAPSHOT_PAUSE_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class AlarmReport:
    """What one pass did."""

    expired_records: int
    mirrored_events: int
    rotated_rows: int
    took_snapshot: bool
    collected_objects: int


class Alarm:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._mirror = Mirror(account)
        self._history_checked = False
        self._snapshot_failures = 0
        self._next_snapshot_attempt = 0.0
        self.succeeded_at_ms: int | None = None

    def run(self, progress: Progress, *, full: bool = False) -> AlarmReport:
        """One pass. A step that fails holds up only the steps that depend on it."""
        account = self._account
        failures: list[ReservoirError] = []
        expired = rotated = collected = 0
        took_snapshot = False
        with self._turn():
            account.records.forget()
            before = account.meta()
            if full:
                account.note(snapshot_wanted=1)
            if "fenced" not in before:
                with _deferred(failures):
                    expiry.watch_admission(account)
                    expired = expiry.expire(account)
            self._catch_up(account.last_seq(), progress, reseed=full)
            with _deferred(failures):
                resumed = expiry.resume_if_admitting(account)
                forgot = rotation.forget_old_keys(account)
                rotated = rotation.rotate(account, progress)
                if resumed or forgot or rotated:
                    self._mirror.catch_up(account.last_seq(), progress)
            with _deferred(failures):
                took_snapshot = self._snapshot_if_due(progress, at_once=full)
            with _deferred(failures):
                collected = collection.collect(account, progress)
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

    def mirror_through(self, seq: int, progress: Progress) -> None:
        """The mirror alone."""
        with self._turn():
            self._catch_up(seq, progress, reseed=False)

    def _catch_up(self, seq: int, progress: Progress, *, reseed: bool) -> None:
        epochs.confirm(self._account, thorough=not self._history_checked, reseed=reseed)
        self._history_checked = True
        self._mirror.catch_up(seq, progress)

    def _snapshot_if_due(self, progress: Progress, *, at_once: bool) -> bool:
        account = self._account
        with account.reservoir.read() as db:
            interval_seconds = account.settings.snapshot_interval_seconds
            overdue = overdue_seconds(db, account.now_ms(), interval_seconds)
        if overdue is None or not account.meta()["epoch"]:
            return False
        if not at_once and account.clock.monotonic() < self._next_snapshot_attempt:
            raise StorageFailed("storage_io", "snapshots keep failing; the next attempt is put off")
        try:
            snapshots.take(account, self._mirror, progress)
        except ReservoirError:
            # Each failure can leave a copy of the tables behind, and passes are seconds apart.
            self._snapshot_failures += 1
            if (repeats := self._snapshot_failures - 3) >= 0:
                pause = min(60 * 2 ** min(repeats, 10), _LONGEST_SNAPSHOT_PAUSE_SECONDS)
                self._next_snapshot_attempt = account.clock.monotonic() + pause
            raise
        self._snapshot_failures, self._next_snapshot_attempt = 0, 0.0
        return True

    def _succeeded(self, noted_ms: int | None) -> None:
        self.succeeded_at_ms = now_ms = self._account.now_ms()
        if noted_ms is None or abs(now_ms - noted_ms) >= _NOTE_SUCCESS_EVERY_MS:
            self._account.note(alarm_succeeded_at_ms=now_ms)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """One pass at a time among threads and processes. The kernel frees a dead holder's lock."""
        # A file of its own: closing any descriptor of the database would drop SQLite's locks.
        path = self._account.path.with_name(f"{self._account.path.name}-alarm")
        with alarm_path():
            try:
                lock = path.open("ab")
            except OSError as error:
                raise StorageFailed(
                    "storage_io", f"cannot open {path}: {error.strerror}"
                ) from error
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
