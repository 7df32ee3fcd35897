"""Counts and logs requests that were denied, so that a wrong secret does not go unnoticed."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from reservoir.errors import ReservoirError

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
        self._logged_at = dict.fromkeys(self.counts, -math.inf)

    def add(self, denied: Denied, route: str, client: str | None) -> None:
        cause, now = denied.cause, time.monotonic()
        self.counts[cause] += 1
        if now >= self._logged_at[cause] + _LOG_EVERY_SECONDS:
            self._logged_at[cause] = now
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
