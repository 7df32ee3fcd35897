"""A Prometheus collector over the snapshot, for a registry of the caller's own.

A figure that is absent still has a series, so that queries need no special case:
a limit that is off is +Inf, and a disk figure that cannot be read is NaN.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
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
from reservoir.model.errors import REASONS, ReservoirError
from reservoir.model.limits import resume_bytes
from reservoir.model.snapshot import Figures, Snapshot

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
    "lost_events": _Gauge("Events that recounts have found missing."),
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
    "compression_on": _Gauge("1 if bodies are compressed, unless their stream says otherwise."),
}

_STREAM_GAUGES = {
    **{
        name: _GAUGES[name]
        for name in (
            "admission_open",
            "pending_rows",
            "pending_bytes",
            "replaying_rows",
            "dead_letter_rows",
            "dead_letter_bytes",
            "oldest_pending_seconds",
            "rows_utilization",
            "bytes_utilization",
        )
    },
    "ingress_paused": _Gauge("1 while an operator has paused its ingress."),
    "delivery_paused": _Gauge("1 while an operator has paused its delivery."),
    "quota_rows": _Gauge("Events that it may have pending, given what the others hold.", math.inf),
    "quota_bytes": _Gauge("The same limit, by size.", math.inf),
    "floor_rows": _Gauge("The part of the file's row quota that no other stream may use."),
    "floor_bytes": _Gauge("The part of the file's byte quota that no other stream may use."),
}

_COUNTERS = {
    "events_accepted": "Events that this process stored.",
    "events_duplicate": "Events that this process recognised by their key and did not store again.",
    "events_acknowledged": "Events acknowledged through this process.",
    "events_damaged": "Events that a claim of this process found damaged, and set aside.",
}

# The file has no sum of these, since it would fall when a stream is dropped.
_LIFETIME_COUNTERS = {
    "accepted": "Events stored by all processes, since the stream was made or the file migrated.",
    "acknowledged": "Events acknowledged through all processes, over the same time.",
}

_REFUSALS = "Appends that this process refused."
_STORAGE_FAILURES = "Failures of the disk or database in this process."
_LIMITING = "1 for the reason that admission is shut."
_LIMITING_REASONS = tuple(name for name, reason in REASONS.items() if reason.status == 503)

_Subjects = Mapping[tuple[str, ...], dict[str, Any]]
"""The figures of the file, or of each stream, by the values of their labels."""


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
    yield GaugeMetricFamily("reservoir_up", "1 if the file could be read.", bool(snapshot))
    file: _Subjects = {(): _file_figures(snapshot)} if snapshot else {}
    yield from _of_each("reservoir_", _GAUGES, [], file)
    streams = snapshot.streams if snapshot else {}
    by_name: _Subjects = {(name,): _figures(stream) for name, stream in streams.items()}
    yield from _of_each("reservoir_stream_", _STREAM_GAUGES, ["stream"], by_name)
    for name, help in _LIFETIME_COUNTERS.items():
        counter = CounterMetricFamily(f"reservoir_stream_lifetime_{name}", help, labels=["stream"])
        for values, figures in by_name.items():
            counter.add_metric(values, figures[f"total_{name}"])
        yield counter

    failures = CounterMetricFamily(
        "reservoir_storage_failures", _STORAGE_FAILURES, labels=["reason"]
    )
    commits = HistogramMetricFamily(
        "reservoir_commit_duration_seconds", "Time that this process's commits took, sync included."
    )
    if snapshot:
        for reason, count in snapshot.storage_failures.items():
            failures.add_metric([reason], count)
        buckets = list(snapshot.commit_seconds_buckets.items())
        commits.add_metric([], buckets, snapshot.commit_seconds_sum)
    yield from (failures, commits)


def _of_each(
    prefix: str, gauges: dict[str, _Gauge], labels: list[str], subjects: _Subjects
) -> Iterator[Metric]:
    """The families that both the file and its streams have."""
    for name, (help, if_absent) in gauges.items():
        gauge = GaugeMetricFamily(prefix + name, help, labels=labels)
        for values, figures in subjects.items():
            gauge.add_metric(values, if_absent if figures[name] is None else figures[name])
        yield gauge

    for name, help in _COUNTERS.items():
        counter = CounterMetricFamily(prefix + name, help, labels=labels)
        for values, figures in subjects.items():
            counter.add_metric(values, figures[name])
        yield counter

    by_reason = [*labels, "reason"]
    limiting = GaugeMetricFamily(prefix + "limiting", _LIMITING, labels=by_reason)
    refusals = CounterMetricFamily(prefix + "refusals", _REFUSALS, labels=by_reason)
    for values, figures in subjects.items():
        for reason in _LIMITING_REASONS:
            limiting.add_metric([*values, reason], figures["limiting"] == reason)
        for reason, count in figures["refusals"].items():
            refusals.add_metric([*values, reason], count)
    yield from (limiting, refusals)


def _figures(figures: Figures) -> dict[str, Any]:
    return vars(figures) | {
        "admission_open": figures.admitting,
        "ingress_paused": figures.ingress_paused_at is not None,
        "delivery_paused": figures.delivery_paused_at is not None,
    }


def _file_figures(snapshot: Snapshot) -> dict[str, Any]:
    """The snapshot, its limits and its retention in one flat table, by metric name."""
    retention = {
        name if name.startswith("max_") else f"{name}_retention_seconds": value
        for name, value in asdict(snapshot.retention).items()
    }
    return {
        **_figures(snapshot),
        **asdict(snapshot.limits),
        **retention,
        "oldest_pending_timestamp_seconds": snapshot.oldest_pending_at,
        "disk_known": snapshot.disk_evidence == "known",
        "resume_bytes": resume_bytes(snapshot.limits),
        "unknown_disk_refuses": snapshot.limits.unknown_disk == "refuse",
        "compression_on": snapshot.compression != "off",
    }
