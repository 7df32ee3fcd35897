"""Prometheus gauges for stores' statuses, for a registry of the caller's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ars_adapter.db.status import ArsStatus

__all__ = ["ArsCollector"]

_GAUGES = {
    "admission_open": "1 while writes are taken.",
    "fenced": "1 if another store owns the account's objects.",
    "epoch": "The epoch that this store writes; 0 at first.",
    "mirror_watermark": "The last change that is in the objects.",
    "mirror_lag_events": "Changes that are not in the objects yet.",
    "mirror_lag_bytes": "Size of the changes that are not in the objects yet.",
    "mirror_lag_seconds": "Age of the oldest unmirrored change; 0 if there is none.",
    "mirror_quota_utilization": "Share in use of the fuller quota. Writes are refused at 1.",
    "last_alarm_success_timestamp_seconds": "When a whole pass last succeeded; 0 if never.",
    "last_full_snapshot_timestamp_seconds": "When the newest full snapshot was taken; 0 if never.",
    "snapshot_overdue_seconds": "For how long a snapshot has been due; 0 while nothing changes.",
    "last_verify_success_timestamp_seconds": "When a verify last found nothing wrong; 0 if never.",
    "database_bytes": "Size of the database with its write-ahead log.",
}

_GAUGES_BY_TABLE = {
    "resident_rows": "Rows that count against the resident window.",
    "resident_bytes": "Size of the rows that count against the resident window.",
}


class ArsCollector(Collector):
    """For a program that runs its own stores: `ArsCollector(lambda: [store.status()])`."""

    def __init__(self, statuses: Callable[[], Iterable[ArsStatus]]) -> None:
        self._statuses = statuses

    def describe(self) -> Iterator[Metric]:
        return status_gauges([])

    def collect(self) -> Iterator[Metric]:
        return status_gauges(list(self._statuses()))


def status_gauges(statuses: list[ArsStatus]) -> Iterator[Metric]:
    yield from account_gauges(_GAUGES, [_figures(status) for status in statuses])
    for name, help in _GAUGES_BY_TABLE.items():
        family = GaugeMetricFamily(f"ars_{name}", help, labels=["account", "table"])
        for status in statuses:
            for table, value in getattr(status, name).items():
                family.add_metric([status.account, table], value)
        yield family


def account_gauges(helps: Mapping[str, str], accounts: list[dict[str, Any]]) -> Iterator[Metric]:
    """A gauge for each name in `helps`, given each account's figures by name. None counts as 0."""
    for name, help in helps.items():
        family = GaugeMetricFamily(f"ars_{name}", help, labels=["account"])
        for figures in accounts:
            family.add_metric([figures["account"]], figures[name] or 0)
        yield family


def _figures(status: ArsStatus) -> dict[str, Any]:
    outbox = status.outbox
    return vars(status) | {
        "admission_open": outbox.admitting and not status.fenced,
        "fenced": bool(status.fenced),
        "mirror_watermark": status.watermark,
        "mirror_lag_bytes": outbox.pending_bytes,
        "mirror_quota_utilization": max(
            outbox.rows_utilization or 0, outbox.bytes_utilization or 0
        ),
        "last_alarm_success_timestamp_seconds": status.last_alarm_success_at,
        "last_full_snapshot_timestamp_seconds": status.last_full_snapshot_at,
        "last_verify_success_timestamp_seconds": status.last_verify_success_at,
        "database_bytes": outbox.database_bytes + outbox.wal_bytes,
    }
