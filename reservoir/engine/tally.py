"""What one handle has counted since it was opened."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from reservoir.model.errors import REFUSAL_REASONS, STORAGE_REASONS, ReservoirError, StorageFailed
from reservoir.model.histogram import Histogram
from reservoir.model.snapshot import Delivery
from reservoir.storage.context import Write

_COMMIT_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_EVENTS = ("events_accepted", "events_duplicate", "events_acknowledged", "events_damaged")


class Tally:
    """It has no lock, which an interrupt could leave held. The GIL keeps each `+=` whole."""

    def __init__(self) -> None:
        # For each stream, by what happened: one of `_EVENTS`, or a refusal's reason.
        self._by_stream: dict[str, dict[str, int]] = {}
        self.deliveries: dict[str, Callable[[], Delivery]] = {}  # by stream, while it is forwarded
        self._storage_failures = dict.fromkeys(STORAGE_REASONS, 0)
        self._commit_seconds = Histogram(_COMMIT_BOUNDS)

    def committed(self, write: Write) -> None:
        for stream, what, count in write.counts:
            self._of(stream)[what] += count
        if write.changed:
            self._commit_seconds.observe(write.db.commit_seconds)

    def refused(self, error: ReservoirError, stream: str) -> None:
        """Count an error that an append to that stream is about to raise."""
        if error.reason in REFUSAL_REASONS:
            self._of(stream)[error.reason] += 1

    def failed(self, error: StorageFailed) -> None:
        self._storage_failures[error.reason] += 1

    def figures(self) -> dict[str, Any]:
        """The fields of a `Snapshot`. Streams that have been dropped still count in them."""
        totals: Counter[str] = Counter()
        for counts in list(self._by_stream.values()):
            totals.update(counts)
        return {
            **_fields(totals),
            "storage_failures": dict(self._storage_failures),
            "commit_seconds_sum": self._commit_seconds.sum,
            "commit_seconds_buckets": self._commit_seconds.buckets(),
        }

    def stream_figures(self, stream: str) -> dict[str, Any]:
        """The fields of a `StreamSnapshot`."""
        delivery = self.deliveries.get(stream)
        return _fields(self._by_stream.get(stream, {})) | {"delivery": delivery and delivery()}

    def _of(self, stream: str) -> dict[str, int]:
        return self._by_stream.get(stream) or self._by_stream.setdefault(
            stream, dict.fromkeys((*_EVENTS, *REFUSAL_REASONS), 0)
        )


def _fields(counts: dict[str, int]) -> dict[str, Any]:
    refusals = {reason: counts.get(reason, 0) for reason in REFUSAL_REASONS}
    return {"refusals": refusals, **{name: counts.get(name, 0) for name in _EVENTS}}
