"""The settings that are stored in the file: how much it holds, and for how long."""

import math
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import Any, Literal, Self

from reservoir.model.errors import InvalidRequest

MIB = 1024 * 1024
GIB = 1024 * MIB
MAX_INTEGER = 2**63 - 1


def checked_integer(name: str, value: object, low: int = 0, high: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InvalidRequest(f"{name} must be a whole number from {low} to {high}")
    return value


def checked_seconds(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e12:
        raise InvalidRequest(f"{name} must be a finite number of seconds, zero or more")
    return float(value)


@dataclass(frozen=True)
class _RemembersNamedFields:
    """Remembers which fields the caller named, since only those change in the file."""

    def __new__(cls, *_: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        self.__dict__["_named"] = tuple(named)
        return self

    def _over(self, stored: Self) -> Self:
        return replace(stored, **{name: getattr(self, name) for name in self.__dict__["_named"]})


@dataclass(frozen=True, kw_only=True)
class Limits(_RemembersNamedFields):
    """When new events are refused. `None` disables a limit; exactly at a limit is accepted."""

    max_event_bytes: int | None = MIB
    max_pending_rows: int | None = 1_000_000
    max_pending_bytes: int | None = GIB
    resume_ratio: float = 1.0
    max_dead_letter_rows: int | None = 1_000_000
    max_dead_letter_bytes: int | None = GIB
    reserve_bytes: int | None = 128 * MIB
    resume_bytes: int | None = None  # None follows the reserve, at 1.25 times it
    unknown_disk: Literal["allow", "refuse"] = "allow"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith(("_bytes", "_rows")) and value is not None:
                checked_integer(field.name, value)
        if not isinstance(self.resume_ratio, int | float) or not 0 <= self.resume_ratio <= 1:
            raise InvalidRequest("resume_ratio must be a number from 0 to 1")
        if self.unknown_disk not in ("allow", "refuse"):
            raise InvalidRequest("unknown_disk must be allow or refuse")


@dataclass(frozen=True, kw_only=True)
class Retention(_RemembersNamedFields):
    """How long things are kept, in seconds or as a timedelta. `None` is for ever."""

    pending: float | timedelta | None = None
    delivered: float | timedelta | None = 3600.0
    dead_letter: float | timedelta | None = None
    keys: float | timedelta | None = 86400.0
    max_delivered_bytes: int | None = 256 * MIB
    max_keys: int | None = 10_000_000

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                check = checked_integer if field.name.startswith("max_") else checked_seconds
                object.__setattr__(self, field.name, check(field.name, value))


@dataclass(frozen=True)
class StoredSettings:
    """All that a file stores about how it is to be run."""

    limits: Limits
    retention: Retention
    owner: str | None

    def changed(self, limits: Limits | None, retention: Retention | None) -> Self:
        limits = limits._over(self.limits) if limits else self.limits
        retention = retention._over(self.retention) if retention else self.retention
        reserve, resume = limits.reserve_bytes, limits.resume_bytes
        if reserve is not None and resume is not None and resume < reserve:
            raise InvalidRequest(
                f"resume_bytes ({resume}) is below reserve_bytes ({reserve}); set both"
            )
        if self.owner is not None and retention.pending is not None:
            raise InvalidRequest("nothing expires in an outbox, so pending retention must be off")
        return replace(self, limits=limits, retention=retention)


def lifetime(retention: float | timedelta | None) -> float:
    """One of `Retention`'s ages in seconds, infinite if it is off."""
    return math.inf if retention is None else checked_seconds("retention", retention)


def resume_bytes(limits: Limits) -> int | None:
    """The free space at which admission reopens, after the reserve has shut it."""
    if limits.reserve_bytes is None:
        return None
    if limits.resume_bytes is None:
        return math.ceil(limits.reserve_bytes * 1.25)
    return limits.resume_bytes
