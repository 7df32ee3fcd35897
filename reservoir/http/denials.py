"""Counts and logs requests that were denied, so that a wrong secret does not go unnoticed."""

import logging
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from reservoir.model.errors import ReservoirError
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.http")

Cause = Literal["no_credentials", "wrong_token", "wrong_signature", "role", "proxy", "web_page"]

# For each cause apart, so that a scanner's noise cannot hide a sender's wrong secret.
_LOG_EVERY_SECONDS = 60.0


class Denied(ReservoirError):
    """A 401 or a 403. The detail is logged, so it must never quote a token or a signature."""

    def __init__(self, cause: Cause, detail: str) -> None:
        unknown = cause in ("no_credentials", "wrong_token", "wrong_signature")
        super().__init__("unauthorized" if unknown else "forbidden", detail)
        self.cause = cause


class Denials:
    def __init__(self) -> None:
        self.counts: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
        self._throttle = Throttle(_LOG_EVERY_SECONDS)

    def add(self, denied: Denied, route: str, client: str | None) -> None:
        cause = denied.cause
        self.counts[cause] += 1
        if self._throttle.allows(cause):
            log.warning(
                "denied %s from %s: %.300s (%s, %d so far; logged at most once a minute)",
                *(route, client, denied.detail, cause, self.counts[cause]),
            )


class DenialCollector(Collector):
    def __init__(self, denials: Denials, prefix: str) -> None:
        self._denials = denials
        self._name = f"{prefix}_http_denied"

    def collect(self) -> Iterator[Metric]:
        help = "Requests that this server answered with 401 or 403."
        counter = CounterMetricFamily(self._name, help, labels=["cause"])
        for cause, count in self._denials.counts.items():
            counter.add_metric([cause], count)
        yield counter

    describe = collect
