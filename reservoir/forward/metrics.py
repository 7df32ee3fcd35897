"""A Prometheus collector over forwarders: their totals, and the figures of each stream."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from reservoir.forward.forwarder import Forwarder
from reservoir.forward.report import Report
from reservoir.forward.sinks.base import FailureKind

_TOTALS = "reservoir_forward_"
_BY_STREAM = "reservoir_stream_forward_"
_COUNTERS = {
    "delivered": "Events that the downstream has taken.",
    "dead_lettered": "Events that the forwarder has moved to the dead letters.",
    "leases_lost": "Events that passed to another claim before their outcome was recorded.",
    "storage_failures": "Times that the forwarder could not claim, extend or record an outcome.",
}
# With each, how the figures of several forwarders become one.
_GAUGES: dict[str, tuple[str, Callable[[Iterable[int]], int]]] = {
    "in_flight": ("Sends under way.", sum),
    "failures_in_a_row": ("Sends that have failed since the last delivery.", max),
    "backing_off": ("1 while the downstream is taken to be down, and is only probed.", max),
    "blocked": ("1 while a failing event holds up the rest, in strict order.", max),
}
_SEND_HELP = "How long sends took, whatever their outcome."


class ForwarderCollector(Collector):
    """The metrics of one or more forwarders. A registry takes one such collector, so give it all.

    `reservoir_forward_*` are their totals, and `reservoir_stream_forward_*` are by stream.
    """

    def __init__(self, forwarder: Forwarder, *others: Forwarder) -> None:
        self._reports = [each._report for each in (forwarder, *others)]

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        return figures_of(self._reports)


def figures_of(reports: list[Report]) -> Iterator[Metric]:
    yield from _families(_TOTALS, [], {(): reports})
    buckets: Counter[str] = Counter()
    for report in reports:
        buckets.update(report.send_seconds.buckets())
    yield HistogramMetricFamily(
        _TOTALS + "send_duration_seconds",
        _SEND_HELP,
        buckets=list(buckets.items()),
        sum_value=sum(report.send_seconds.sum for report in reports),
    )

    streams: defaultdict[tuple[str, ...], list[Report]] = defaultdict(list)
    for report in reports:
        streams[report.stream,].append(report)
    yield from _families(_BY_STREAM, ["stream"], streams)
    # No buckets here: they would double the number of a forwarder's series.
    sends = SummaryMetricFamily(_BY_STREAM + "send_duration_seconds", _SEND_HELP, labels=["stream"])
    for values, own in streams.items():
        count = sum(report.send_seconds.buckets()["+Inf"] for report in own)
        sends.add_metric(values, count, sum(report.send_seconds.sum for report in own))
    yield sends


def _families(
    prefix: str, labels: list[str], groups: Mapping[tuple[str, ...], list[Report]]
) -> Iterator[Metric]:
    """One sample for each group of reports, which are given by the values of their labels."""
    for name, meaning in _COUNTERS.items():
        counter = CounterMetricFamily(prefix + name, meaning, labels=labels)
        for values, reports in groups.items():
            counter.add_metric(values, sum(getattr(report, name) for report in reports))
        yield counter

    for name, (meaning, combine) in _GAUGES.items():
        gauge = GaugeMetricFamily(prefix + name, meaning, labels=labels)
        for values, reports in groups.items():
            gauge.add_metric(values, combine(getattr(report, name) for report in reports))
        yield gauge

    failures = CounterMetricFamily(prefix + "failures", "Failed sends.", labels=[*labels, "kind"])
    for values, reports in groups.items():
        for kind in FailureKind:
            count = sum(report.failures[kind] for report in reports)
            failures.add_metric([*values, kind.value], count)
    yield failures
