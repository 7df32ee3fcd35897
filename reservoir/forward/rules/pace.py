"""How fast the whole loop may send: a circuit breaker with a slow start, and a rate limit.

    state     sends                      moves on
    FLOWING   several at once, and one   to CHECKING when several untried events fail in a row,
              more after every answer    or too many are rejected;
                                         to BACKOFF when the failure is plainly an outage
    CHECKING  one probe, at once         to FLOWING if it is answered, else to BACKOFF
    BACKOFF   one probe after each wait  to FLOWING if it is answered, else the wait doubles

A probe is one event, sent to learn whether the downstream works. An answer is a delivery, or a
rejection within `max_rejections`. An untried event is one that has not failed before. The others
do not count, so that a known bad event does not slow the rest.

In strict order there is no CHECKING: every send that is not answered starts a backoff.
"""

import math
from enum import Enum, auto
from random import Random

from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Failure, FailureKind

MIN_CHECK_AFTER = 3  # failures of untried events in a row
MAX_CHECK_AFTER = 1_000
STALL_SECONDS = 0.25  # after this long, the slow start lets another send go without an answer
RATE_SLACK_SECONDS = 0.01  # timers fire late; without it a high rate would not be reached


class PaceState(Enum):
    FLOWING = auto()
    CHECKING = auto()
    BACKOFF = auto()


def backoff_seconds(settings: ForwardSettings, earlier_waits: int, random: Random) -> float:
    ceiling = settings.backoff_seconds * 2.0 ** min(earlier_waits, 64)
    return min(ceiling, settings.max_backoff_seconds) * random.uniform(0.5, 1)


class Pace:
    def __init__(self, settings: ForwardSettings, random: Random) -> None:
        self._settings = settings
        self._random = random
        self.state = PaceState.FLOWING
        self.paused_until = -math.inf
        self.waits = 0  # in this backoff
        self._window = 1  # how many sends may be under way, up to `concurrency`
        self._check_after = MIN_CHECK_AFTER
        self._untried_failures = 0
        self._last_sent_at = -math.inf
        self._rate_allows_at = -math.inf

    def next_send_at(self, in_flight: int, stuck: int, *, one_by_one: bool = False) -> float:
        # A send that had to queue behind stuck ones could time out through no fault of its events.
        if in_flight and in_flight + stuck >= self._settings._sends_at_once:
            return math.inf
        at = max(self.paused_until, self._rate_allows_at)
        if in_flight >= (1 if one_by_one else self._window):
            return max(at, self._last_sent_at + STALL_SECONDS)
        return at

    def sent(self, now: float) -> None:
        self._last_sent_at = now
        if rate := self._settings.rate_per_second:
            self._rate_allows_at = max(self._rate_allows_at, now - RATE_SLACK_SECONDS) + 1 / rate

    def answered(self) -> None:
        """An event was delivered or rejected. A wait that has begun still runs to its end."""
        # An answer while CHECKING shows that the events were bad, so next time allow twice as many.
        doubled = min(2 * self._check_after, MAX_CHECK_AFTER)
        self._check_after = doubled if self.state is PaceState.CHECKING else MIN_CHECK_AFTER
        self.state = PaceState.FLOWING
        self.waits = self._untried_failures = 0
        self._window += 1

    def failed(self, failure: Failure, now: float, *, untried: bool, probe: bool) -> None:
        asked_seconds = min(failure.retry_after_seconds, self._settings.max_retry_after_seconds)
        self.paused_until = max(self.paused_until, now + asked_seconds)
        if self.state is PaceState.BACKOFF:
            # Only a probe doubles the wait. Any other send began before the backoff did.
            if probe:
                self._back_off(now)
        elif failure.kind is FailureKind.OUTAGE or self._settings.ordered or (probe and untried):
            self._back_off(now)
        elif self.state is PaceState.FLOWING:
            self._window += 1
            self._untried_failures += untried
            if self._untried_failures >= self._check_after:
                self.state = PaceState.CHECKING

    def rejected_past_limit(self, now: float, *, probe: bool) -> None:
        if probe or self._settings.ordered:
            self._back_off(now)
        elif self.state is PaceState.FLOWING:
            self.state = PaceState.CHECKING

    def searching(self) -> None:
        self._window = 1  # the next probe of a search follows with no wait

    def _back_off(self, now: float) -> None:
        wait_seconds = backoff_seconds(self._settings, self.waits, self._random)
        self.paused_until = max(self.paused_until, now + wait_seconds)
        self.state = PaceState.BACKOFF
        self.waits += 1
        self._window = 0  # the probe goes alone, and its answer opens the window to one
