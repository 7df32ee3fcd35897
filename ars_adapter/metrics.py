"""Prometheus collectors: one over stores' statuses, and one over what a server knows besides."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ars_adapter.db.status import ArsStatus
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.tenant import Tenant

__all__ = ["ArsCollector"]

_OUTCOMES = ("ok", "rejected", "refused")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class _Gauge(NamedTuple):
    help: str
    read: Callable[[ArsStatus], float]


_GAUGES = {
    "admission_open": _Gauge(
        "1 while writes are taken.", lambda status: status.outbox.admitting and not status.fenced
    ),
    "fenced": _Gauge(
        "1 if another store owns the account's objects.", lambda status: bool(status.fenced)
    ),
    "epoch": _Gauge("The epoch that this store writes; 0 at first.", lambda status: status.epoch),
    "mirror_watermark": _Gauge(
        "The last change that is in the objects.", lambda status: status.watermark
    ),
    "mirror_lag_events": _Gauge(
        "Changes that are not in the objects yet.", lambda status: status.mirror_lag_events
    ),
    "mirror_lag_bytes": _Gauge("Their size.", lambda status: status.outbox.pending_bytes),
    "mirror_lag_seconds": _Gauge(
        "The age of the oldest of them; 0 if there is none.",
        lambda status: status.mirror_lag_seconds,
    ),
    "mirror_quota_utilization": _Gauge(
        "Their share of the fuller quota. Writes are refused at 1.",
        lambda status: max(
            status.outbox.rows_utilization or 0, status.outbox.bytes_utilization or 0
        ),
    ),
    "last_alarm_success_timestamp_seconds": _Gauge(
        "When a whole pass last succeeded; 0 if never.",
        lambda status: status.last_alarm_success_at or 0,
    ),
    "last_full_snapshot_timestamp_seconds": _Gauge(
        "When the newest full snapshot was taken; 0 if never.",
        lambda status: status.last_full_snapshot_at or 0,
    ),
    "snapshot_overdue_seconds": _Gauge(
        "For how long a snapshot has been due. None is while nothing changes.",
        lambda status: status.snapshot_overdue_seconds,
    ),
    "last_verify_success_timestamp_seconds": _Gauge(
        "When a verify last found nothing wrong; 0 if never.",
        lambda status: status.last_verify_success_at or 0,
    ),
    "database_bytes": _Gauge(
        "Size of the database with its write-ahead log.",
        lambda status: status.outbox.database_bytes + status.outbox.wal_bytes,
    ),
}

_GAUGES_BY_TABLE = {
    "resident_rows": "Rows that count against the resident window.",
    "resident_bytes": "Size of the rows that count against the resident window.",
}

_TENANT_GAUGES: dict[str, tuple[str, Callable[[Tenant], object]]] = {
    "account_up": ("1 if the account's database could be read.", lambda tenant: tenant.status),
    "account_open": ("1 while the server holds it open.", lambda tenant: tenant.is_open),
    "alarm_failing": ("1 if the last pass failed.", lambda tenant: tenant.alarm_failure),
    "verify_failing": (
        "1 from a scheduled verify that fails until any verify succeeds.",
        lambda tenant: tenant.verify_is_failing,
    ),
}


class ArsCollector(Collector):
    """For a program that runs its own stores: `ArsCollector(lambda: [store.status()])`."""

    def __init__(self, statuses: Callable[[], Iterable[ArsStatus]]) -> None:
        self._statuses = statuses

    def describe(self) -> Iterator[Metric]:
        return _families([])

    def collect(self) -> Iterator[Metric]:
        return _families(list(self._statuses()))


def _families(statuses: list[ArsStatus]) -> Iterator[Metric]:
    for name, gauge in _GAUGES.items():
        family = GaugeMetricFamily(f"ars_{name}", gauge.help, labels=["account"])
        for status in statuses:
            family.add_metric([status.account], gauge.read(status))
        yield family
    for name, help in _GAUGES_BY_TABLE.items():
        family = GaugeMetricFamily(f"ars_{name}", help, labels=["account", "table"])
        for status in statuses:
            for table, value in getattr(status, name).items():
                family.add_metric([status.account, table], value)
        yield family


class ServerMetrics(Collector):
    """It reads no file: await `Accounts.read_statuses` before a scrape."""

    def __init__(self, accounts: Accounts, registry: CollectorRegistry) -> None:
        self._accounts = accounts
        registry.register(self)
        calls = Counter(
            "ars_tool_calls",
            "Calls by outcome: ok, rejected (4xx) or refused (5xx).",
            ["tool", "outcome"],
            registry=registry,
        )
        durations = Histogram(
            "ars_tool_duration_seconds",
            "Time from a call's whole body to its reply.",
            ["kind"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._calls = {(name, end): calls.labels(name, end) for name in TOOLS for end in _OUTCOMES}
        self._durations = {
            name: durations.labels("write" if tool.writes else "read")
            for name, tool in TOOLS.items()
        }

    def called(self, tool: str, status: int, seconds: float) -> None:
        outcome = "ok" if status < 400 else "rejected" if status < 500 else "refused"
        self._calls[tool, outcome].inc()
        self._durations[tool].observe(seconds)

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        settings, tenants = self._accounts.settings, list(self._accounts.tenants.values())
        yield from _families([status for tenant in tenants if (status := tenant.status)])
        for name, (help, read) in _TENANT_GAUGES.items():
            family = GaugeMetricFamily(f"ars_{name}", help, labels=["account"])
            for tenant in tenants:
                family.add_metric([tenant.name], bool(read(tenant)))
            yield family
        for name, help, value in (
            ("accounts", "Accounts in the data folder.", len(tenants)),
            ("max_resident_rows", "A table's bound in rows.", settings.retention.max_rows),
            ("max_resident_bytes", "A table's bound in bytes.", settings.retention.max_bytes),
            (
                "verify_interval_seconds",
                "How often each account is verified; +Inf if never.",
                settings.verify_interval_seconds or math.inf,
            ),
        ):
            yield GaugeMetricFamily(f"ars_{name}", help, value)
