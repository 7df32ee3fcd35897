"""A Prometheus collector over one forwarder."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from reservoir.forward.forwarder import Forwarder
from reservoir.forward.sinks.base import FailureKind

_PREFIX = "reservoir_forward_"
_COUNTERS = {
    "delivered": "Events that the downstream has taken.",
    "dead_lettered": "Events that the forwarder has moved to the dead letters.",
    "leases_lost": "Events that passed to another claim before their outcome was recorded.",
    "storage_failures": "Times that the forwarder could not claim, extend or record an outcome.",
}
_GAUGES = {
    "in_flight": "Sends under way.",
    "failures_in_a_row": "Sends that have failed since the last delivery.",
    "backing_off": "1 while the downstream is taken to be down, and is only probed.",
    "blocked": "1 while a failing event holds up the rest, in strict order.",
}


class ForwarderCollector(Collector):
    """The `reservoir_forward_*` metrics. Register it in a registry of your own."""

    def __init__(self, forwarder: Forwarder) -> None:
        self._report = forwarder._report

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        report = self._report
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(report, name))
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(_PREFIX + name, meaning, getattr(report, name))

        failures = CounterMetricFamily(_PREFIX + "failures", "Failed sends.", labels=["kind"])
        for kind in FailureKind:
            failures.add_metric([kind.value], report.failures[kind])
        yield failures

        yield HistogramMetricFamily(
            _PREFIX + "send_duration_seconds",
            "How long sends took, whatever their outcome.",
            buckets=list(report.send_seconds.buckets().items()),
            sum_value=report.send_seconds.sum,
        )
