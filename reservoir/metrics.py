"""A Prometheus collector over the snapshot, for a registry of the caller's own.

A figure that is absent still has a series, so that queries need no special case:
a limit that is off is +Inf, and a disk figure that cannot be read is NaN.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.api.blocking import Reservoir
from reservoir.model.errors import REASONS, REFUSAL_REASONS, STORAGE_REASONS, ReservoirError
from reservoir.model.limits import resume_bytes
from reservoir.model.snapshot import Snapshot

__all__ = ["ReservoirCollector"]

log = logging.getLogger(__name__)


class _Gauge(NamedTuple):
    help: str
    if_absent: float = math.nan


_GAUGES = {
    "admission_open": _Gauge("1 while new events are admitted."),
    "pending_rows": _Gauge("Events pending or replaying."),
    "pending_bytes": _Gauge("Size of the events pending or replaying."),
    "replaying_rows": _Gauge("Events that a claim holds."),
    "replaying_bytes": _Gauge("Size of the events that a claim holds."),
    "delivered_rows": _Gauge("Acknowledged events that are still kept."),
    "delivered_bytes": _Gauge("Size of the acknowledged events that are still kept."),
    "dead_letter_rows": _Gauge("Dead letters."),
    "dead_letter_bytes": _Gauge("Size of the dead letters."),
    "oldest_pending_seconds": _Gauge("Age of the oldest pending event; 0 if there is none.", 0),
    "oldest_pending_timestamp_seconds": _Gauge("When the oldest pending event was accepted."),
    "rows_utilization": _Gauge("Share of the row quota in use; 0 if it is off.", 0),
    "bytes_utilization": _Gauge("Share of the byte quota in use; 0 if it is off.", 0),
    "key_rows": _Gauge("Idempotency keys remembered."),
    "keys_shortened_to_seconds": _Gauge("How long keys last while their cap cuts them short."),
    "database_bytes": _Gauge("Size of the database file."),
    "wal_bytes": _Gauge("Size of the write-ahead log."),
    "disk_known": _Gauge("1 while free disk space can be read."),
    "disk_available_bytes": _Gauge("Free space on the database's filesystem."),
    "disk_total_bytes": _Gauge("Size of the database's filesystem."),
    "disk_utilization": _Gauge("Share of the database's filesystem in use."),
    "disk_to_free_bytes": _Gauge("Space to free before a tripped reserve reopens."),
    "headroom_intact": _Gauge("1 while the space set aside for draining a full disk is held."),
    "ledger_repairs": _Gauge("Times that the stored totals disagreed with a recount."),
    "maintenance_age_seconds": _Gauge("Time since the last whole pass of maintenance.", math.inf),
    "max_event_bytes": _Gauge("Limit on one event's size.", math.inf),
    "max_pending_rows": _Gauge("Limit on events pending or replaying.", math.inf),
    "max_pending_bytes": _Gauge("Limit on the size of events pending or replaying.", math.inf),
    "resume_ratio": _Gauge("Share of a quota at which admission reopens after a refusal."),
    "max_dead_letter_rows": _Gauge("Dead letters past which events are refused.", math.inf),
    "max_dead_letter_bytes": _Gauge("Dead letter size past which events are refused.", math.inf),
    "reserve_bytes": _Gauge("Free disk space at which admission shuts; 0 if off.", 0),
    "resume_bytes": _Gauge("Free disk space at which admission reopens; 0 if off.", 0),
    "unknown_disk_refuses": _Gauge("1 if events are refused while free space cannot be read."),
    "pending_retention_seconds": _Gauge("Age at which a pending event expires.", math.inf),
    "delivered_retention_seconds": _Gauge("How long acknowledged events are kept.", math.inf),
    "dead_letter_retention_seconds": _Gauge("How long dead letters are kept.", math.inf),
    "keys_retention_seconds": _Gauge("How long idempotency keys are remembered.", math.inf),
    "max_delivered_bytes": _Gauge("Limit on the size of acknowledged events kept.", math.inf),
    "max_keys": _Gauge("Limit on idempotency keys remembered.", math.inf),
}

_COUNTERS = {
    "events_accepted": "Events that this process stored.",
    "events_duplicate": "Events that this process recognised by their key and did not store again.",
    "events_acknowledged": "Events acknowledged through this process.",
}

_COUNTERS_BY_REASON = {
    "refusals": ("Appends that this process refused.", REFUSAL_REASONS),
    "storage_failures": ("Failures of the disk or database in this process.", STORAGE_REASONS),
}

_LIMITING_REASONS = tuple(name for name, reason in REASONS.items() if reason.status == 503)


class ReservoirCollector(Collector):
    """Takes one snapshot per scrape. That reads the file, so scrape off the event loop."""

    def __init__(self, buffer: Reservoir | AsyncReservoir) -> None:
        self._engine = engine_of(buffer)

    def describe(self) -> Iterator[Metric]:
        return _families(None)

    def collect(self) -> Iterator[Metric]:
        try:
            snapshot = self._engine.snapshot()
        except ReservoirError as error:
            # Raising would take every other collector in the caller's registry down too.
            log.warning("metrics are incomplete: %s", error)
            snapshot = None
        yield from (family for family in _families(snapshot) if family.samples)


def _families(snapshot: Snapshot | None) -> Iterator[Metric]:
    """Every family. Without a snapshot, only `reservoir_up` has a sample."""
    figures = _figures(snapshot) if snapshot else {}
    yield GaugeMetricFamily("reservoir_up", "1 if the file could be read.", bool(snapshot))

    for name, gauge in _GAUGES.items():
        value = figures.get(name)
        if snapshot and value is None:
            value = gauge.if_absent
        yield GaugeMetricFamily(f"reservoir_{name}", gauge.help, value)

    limiting = GaugeMetricFamily(
        "reservoir_limiting", "1 for the reason that admission is shut.", labels=["reason"]
    )
    if snapshot:
        for reason in _LIMITING_REASONS:
            limiting.add_metric([reason], snapshot.limiting == reason)
    yield limiting

    for name, help in _COUNTERS.items():
        yield CounterMetricFamily(f"reservoir_{name}", help, figures.get(name))

    for name, (help, reasons) in _COUNTERS_BY_REASON.items():
        counter = CounterMetricFamily(f"reservoir_{name}", help, labels=["reason"])
        if snapshot:
            for reason, count in (dict.fromkeys(reasons, 0) | figures[name]).items():
                counter.add_metric([reason], count)
        yield counter

    commits = HistogramMetricFamily(
        "reservoir_commit_duration_seconds", "Time that this process's commits took, sync included."
    )
    if snapshot:
        buckets = list(snapshot.commit_seconds_buckets.items())
        commits.add_metric([], buckets, snapshot.commit_seconds_sum)
    yield commits


def _figures(snapshot: Snapshot) -> dict[str, Any]:
    """The snapshot, its limits and its retention in one flat table, by metric name."""
    figures = snapshot.as_dict()
    retention = {
        name if name.startswith("max_") else f"{name}_retention_seconds": value
        for name, value in figures["retention"].items()
    }
    return {
        **figures,
        **figures["limits"],
        **retention,
        "admission_open": snapshot.admitting,
        "oldest_pending_timestamp_seconds": snapshot.oldest_pending_at,
        "disk_known": snapshot.disk_evidence == "known",
        "resume_bytes": resume_bytes(snapshot.limits),
        "unknown_disk_refuses": snapshot.limits.unknown_disk == "refuse",
    }
