"""What this process has seen since it opened the file: counts, and whether it is admitting."""

import logging
import threading
from bisect import bisect_left
from itertools import accumulate
from typing import Any

from reservoir.errors import REFUSAL_REASONS, STORAGE_REASONS, ReservoirError, StorageFailed
from reservoir.storage.work import Write

log = logging.getLogger("reservoir")

_COMMIT_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
# These say something about the reservoir, and not just about one event.
_POSTURES = {"pending_rows", "pending_bytes", "dead_letters", "disk_reserve", "disk_unknown"}


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accepted = self._duplicates = self._acknowledged = 0
        self._refusals = dict.fromkeys(REFUSAL_REASONS, 0)
        self._storage_failures = dict.fromkeys(STORAGE_REASONS, 0)
        self._commit_seconds = 0.0
        self._commits = [0] * (len(_COMMIT_BOUNDS) + 1)
        self._logged: str | None = None
        # Until a commit succeeds. Damage stays until the file is opened again.
        self.failure: StorageFailed | None = None

    @property
    def damage(self) -> StorageFailed | None:
        failure = self.failure
        return failure if failure and failure.reason == "storage_corrupt" else None

    def committed(self, write: Write) -> None:
        with self._lock:
            self._accepted += write.accepted
            self._duplicates += write.duplicates
            self._acknowledged += write.acknowledged
            if write.changed:
                seconds = write.db.commit_seconds
                self._commit_seconds += seconds
                self._commits[bisect_left(_COMMIT_BOUNDS, seconds)] += 1
                if self.failure:
                    self.failure = self.damage

    def refused(self, error: ReservoirError) -> None:
        """An append's caller is about to hear this."""
        if error.reason in self._refusals:
            with self._lock:
                self._refusals[error.reason] += 1
            if self._logged is None and error.reason in _POSTURES:
                self.log_posture(error)

    def failed(self, error: StorageFailed, *, shuts: bool = True) -> None:
        with self._lock:
            self._storage_failures[error.reason] += 1
            if shuts and not self.damage:
                self.failure = StorageFailed(error.reason, error.detail)
        if self._logged is None:
            self.log_posture(error)

    def log_posture(self, refusal: ReservoirError | None) -> None:
        """Only maintenance reports a reopening, so however it flaps, the log gets little."""
        reason = refusal.reason if refusal else None
        with self._lock:
            before, self._logged = self._logged, reason
        if refusal and reason != before:
            log.warning("refusing new events: %s. %s", refusal, refusal.action)
        elif reason != before:
            log.info("admitting new events again")

    def figures(self) -> dict[str, Any]:
        """The snapshot's fields."""
        bounds = (*map(str, _COMMIT_BOUNDS), "+Inf")
        with self._lock:
            return {
                "events_accepted": self._accepted,
                "events_duplicate": self._duplicates,
                "events_acknowledged": self._acknowledged,
                "refusals": dict(self._refusals),
                "storage_failures": dict(self._storage_failures),
                "commit_seconds_sum": self._commit_seconds,
                "commit_seconds_buckets": dict(zip(bounds, accumulate(self._commits), strict=True)),
            }
