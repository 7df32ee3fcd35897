"""Counts and logs the requests that were denied, so that a wrong secret does not go unnoticed."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from reservoir.model.errors import ReservoirError
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.http")

Cause = Literal["no_credentials", "wrong_token", "wrong_signature", "role", "proxy", "web_page"]
_AT_A_DOOR: tuple[Cause, ...] = ("no_credentials", "wrong_token", "wrong_signature", "web_page")
_MAX_DETAIL_CHARACTERS = 300  # a detail may quote a stranger's Host or Origin


class Denied(ReservoirError):
    """A 401 or a 403. The detail is logged, so it must never quote a token or a signature."""

    def __init__(self, cause: Cause, detail: str, door: str | None = None) -> None:
        is_stranger = cause in ("no_credentials", "wrong_token", "wrong_signature")
        super().__init__("unauthorized" if is_stranger else "forbidden", detail, stream=door)
        self.cause = cause


class DoorDenials:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(_AT_A_DOOR, 0)
        self.last_at: float | None = None
        self.last_detail: str | None = None


class Denials:
    """Counts denials since the server started. A reload resets none, even of a removed door."""

    def __init__(self) -> None:
        self.counts: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
        self.doors: dict[str, DoorDenials] = {}
        self._throttle = Throttle(every_seconds=60)

    def watch(self, doors: Iterable[str]) -> None:
        # A new dict, since a scrape may be reading the old one in another thread.
        self.doors = {name: DoorDenials() for name in doors} | self.doors

    def report(self, denied: Denied, route: str, client: str | None) -> None:
        cause, name, detail = denied.cause, denied.stream, denied.detail[:_MAX_DETAIL_CHARACTERS]
        count = self.counts[cause] = self.counts[cause] + 1
        if name:
            door, route = self.doors[name], f"at the door of {name}"
            count = door.counts[cause] = door.counts[cause] + 1
            door.last_at, door.last_detail = time.time(), detail
        # Each cause and door is throttled by itself, so that a scanner cannot hide a wrong secret.
        # At a door, the detail tells a signature that is too old from one that does not match.
        kind = detail if name and cause == "wrong_signature" else cause
        if self._throttle.allows((name, kind)):
            log.warning(
                "denied %s from %s: %s (%s, %d so far; logged at most once a minute)",
                *(route, client, detail, cause, count),
            )


class DenialCollector(Collector):
    def __init__(self, denials: Denials, prefix: str) -> None:
        self._denials = denials
        self._prefix = prefix

    def collect(self) -> Iterator[Metric]:
        help = "Requests that this server answered with 401 or 403."
        counter = CounterMetricFamily(f"{self._prefix}_http_denied", help, labels=["cause"])
        for cause, count in self._denials.counts.items():
            counter.add_metric([cause], count)
        yield counter
        help = "Requests that a door answered with 401 or 403."
        name = f"{self._prefix}_stream_denied"
        counter = CounterMetricFamily(name, help, labels=["stream", "cause"])
        for stream, door in self._denials.doors.items():
            for cause, count in door.counts.items():
                counter.add_metric([stream, cause], count)
        if counter.samples:
            yield counter

    describe = collect
