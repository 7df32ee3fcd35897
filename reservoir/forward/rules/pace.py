"""How fast the whole loop may go. No I/O.

    state     sends                      moves on
    FLOWING   a window that widens by    to CHECKING when several untried events fail in a row,
              one with every answer      or too many are rejected;
                                         to BACKOFF when the failure is plainly an outage
    CHECKING  one later event, at once   to FLOWING if it is answered, else to BACKOFF
    BACKOFF   one later event per wait   to FLOWING if it is answered, else the wait doubles

An event that has failed before never starts a backoff by failing again, so that a known bad one
does not slow the rest.
"""

import math
from enum import Enum, auto
from random import Random

from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Failure, Kind

MIN_PATIENCE = 3
MAX_PATIENCE = 1_000
STALL_SECONDS = 0.25  # a send this slow no longer keeps others out of the window
RATE_SLACK_SECONDS = 0.01  # timers fire late; without it a high rate would not be reached


class State(Enum):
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
        self.state = State.FLOWING
        self.paused_until = -math.inf
        self.waits = 0
        self._window = 1
        self._patience = MIN_PATIENCE
        self._untried_failures = 0
        self._last_sent_at = -math.inf
        self._rate_allows_at = -math.inf

    def next_send_at(self, in_flight: int, *, one_by_one: bool = False) -> float:
        if in_flight >= (1 if self._settings.ordered else self._settings.concurrency):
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
        """An event was taken or rejected. A wait that has begun still runs to its end."""
        # A false alarm means a run of bad events: go twice as far into it before checking again.
        false_alarm = self.state is State.CHECKING
        self._patience = min(2 * self._patience, MAX_PATIENCE) if false_alarm else MIN_PATIENCE
        self.state = State.FLOWING
        self.waits = self._untried_failures = 0
        self._window += 1

    def failed(self, failure: Failure, now: float, *, untried: bool, probe: bool) -> None:
        asked_seconds = min(failure.retry_after_seconds, self._settings.max_retry_after_seconds)
        self.paused_until = max(self.paused_until, now + asked_seconds)
        if self.state is State.BACKOFF:
            # Sends that were already under way are the same news, and do not double the wait.
            if probe:
                self._back_off(now)
        elif failure.kind is Kind.OUTAGE or self._settings.ordered or (probe and untried):
            self._back_off(now)
        elif self.state is State.FLOWING:
            self._window += 1
            self._untried_failures += untried
            if self._untried_failures >= self._patience:
                self.state = State.CHECKING

    def doubted(self, now: float, *, probe: bool) -> None:
        """An event was rejected, after too many others for that to be believed."""
        if probe or self._settings.ordered:
            self._back_off(now)
        elif self.state is State.FLOWING:
            self.state = State.CHECKING

    def skip_wait(self) -> None:
        self._window = 1

    def _back_off(self, now: float) -> None:
        wait_seconds = backoff_seconds(self._settings, self.waits, self._random)
        self.paused_until = max(self.paused_until, now + wait_seconds)
        self.state = State.BACKOFF
        self.waits += 1
        self._window = 0  # the probe goes alone, and its answer opens the window to one
