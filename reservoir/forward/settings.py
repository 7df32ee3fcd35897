"""How hard the forwarder pushes, how long it waits, and when it gives up on an event."""

from dataclasses import dataclass, fields

from reservoir.model.errors import InvalidRequest
from reservoir.model.limits import checked_integer, checked_seconds

_MAY_BE_ZERO = ("max_retry_after_seconds", "suspect_seconds")


@dataclass(frozen=True, kw_only=True)
class ForwardSettings:
    """What is common to every sink. `None` turns a limit off."""

    concurrency: int = 8
    rate_per_second: float | None = None  # of sends, so a batch counts once
    ordered: bool = False  # one send at a time, and a failing event blocks the rest
    timeout_seconds: float = 30.0
    lease_seconds: float = 30.0
    backoff_seconds: float = 0.1  # the first wait; it doubles, with jitter
    max_backoff_seconds: float = 30.0
    max_retry_after_seconds: float = 300.0
    max_rejections: int | None = 100  # dead letters in a row; further rejections are an outage
    max_strikes: int | None = 5  # failures of one event while others were delivered
    suspect_seconds: float = 10.0  # how long an event may still recover after `max_strikes`
    max_failures: int | None = None  # of one event, whatever others do; it replaces strikes
    max_lapses: int | None = 3  # crashes with an event claimed, all but the first with it alone

    def __post_init__(self) -> None:
        checked_integer("concurrency", self.concurrency, 1, 1_000)
        # A `max_lapses` of 1 would dead-letter every event that was claimed during a crash.
        limits = {"max_rejections": 1, "max_strikes": 1, "max_failures": 1, "max_lapses": 2}
        for name, least in limits.items():
            if getattr(self, name) is not None:
                checked_integer(name, getattr(self, name), least)
        rate = self.rate_per_second
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise InvalidRequest("rate_per_second must be a number above zero")
        for name in (field.name for field in fields(self) if field.name.endswith("_seconds")):
            seconds = checked_seconds(name, getattr(self, name))
            if not seconds and name not in _MAY_BE_ZERO:
                raise InvalidRequest(f"{name} must be above zero")
            object.__setattr__(self, name, seconds)

    @property
    def _sends_at_once(self) -> int:
        return 1 if self.ordered else self.concurrency
