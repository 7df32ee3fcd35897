"""What a server exports to Prometheus: its accounts' statuses, their health, and its calls."""

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ars_adapter.metrics import account_gauges, status_gauges
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.server.accounts import Accounts, may_wait

_OUTCOMES = ("ok", "rejected", "refused")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

_HEALTH_GAUGES = {
    "account_up": "1 if the account's database could be read.",
    "account_open": "1 while the server holds the account's database open.",
    "alarm_failing": "1 if the last pass or expiry failed, or the present pass is stuck.",
    "verify_failing": "1 from a scheduled verify that fails until any verify succeeds.",
}


class ServerMetrics(Collector):
    """Collecting reads no file, so await `Accounts.read_statuses` before a scrape."""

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

    def called(self, tool: str, arguments: object, status: int, seconds: float) -> None:
        outcome = "ok" if status < 400 else "rejected" if status < 500 else "refused"
        self._calls[tool, outcome].inc()
        if not may_wait(tool, arguments):  # Long polls would drown out the reads that are slow.
            self._durations[tool].observe(seconds)

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        settings, tenants = self._accounts.settings, list(self._accounts.tenants.values())
        yield from status_gauges([status for tenant in tenants if (status := tenant.status)])
        health = [
            {
                "account": tenant.name,
                "account_up": bool(tenant.status),
                "account_open": tenant.is_open,
                "alarm_failing": bool(tenant.failures),
                "verify_failing": tenant.verify_is_failing,
            }
            for tenant in tenants
        ]
        yield from account_gauges(_HEALTH_GAUGES, health)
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
