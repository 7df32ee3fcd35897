"""What one handle has counted since it was opened."""

from typing import Any

from reservoir.model.errors import REFUSAL_REASONS, STORAGE_REASONS, ReservoirError, StorageFailed
from reservoir.model.histogram import Histogram
from reservoir.storage.context import Write

_COMMIT_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class Tally:
    """It has no lock, which an interrupt could leave held. The GIL keeps each `+=` whole."""

    def __init__(self) -> None:
        self._accepted = self._duplicates = self._acknowledged = 0
        self._refusals = dict.fromkeys(REFUSAL_REASONS, 0)
        self._storage_failures = dict.fromkeys(STORAGE_REASONS, 0)
        self._commit_seconds = Histogram(_COMMIT_BOUNDS)

    def committed(self, write: Write) -> None:
        self._accepted += write.accepted
        self._duplicates += write.duplicates
        self._acknowledged += write.acknowledged
        if write.changed:
            self._commit_seconds.observe(write.db.commit_seconds)

    def refused(self, error: ReservoirError) -> None:
        """Count an error that an append is about to raise."""
        if error.reason in self._refusals:
            self._refusals[error.reason] += 1

    def failed(self, error: StorageFailed) -> None:
        self._storage_failures[error.reason] += 1

    def figures(self) -> dict[str, Any]:
        """The snapshot's fields."""
        return {
            "events_accepted": self._accepted,
            "events_duplicate": self._duplicates,
            "events_acknowledged": self._acknowledged,
            "refusals": dict(self._refusals),
            "storage_failures": dict(self._storage_failures),
            "commit_seconds_sum": self._commit_seconds.sum,
            "commit_seconds_buckets": self._commit_seconds.buckets(),
        }
