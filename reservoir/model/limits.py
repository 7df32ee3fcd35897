"""The settings that are stored in the file: how much it holds, and for how long."""

import math
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Literal, Self, get_args

from reservoir.model.errors import InvalidRequest

MIB = 1024 * 1024
GIB = 1024 * MIB
MAX_INTEGER = 2**63 - 1

Compression = Literal["zstd", "off"]
Flow = Literal["ingress", "delivery"]  # what can be paused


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


def named_fields(settings: _RemembersNamedFields | None) -> dict[str, Any]:
    names = settings.__dict__["_named"] if settings else ()
    return {name: getattr(settings, name) for name in names}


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
    # A stream's floor, as a share of the file's bounds. None is 0.2 divided among the streams.
    min_share: float | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name.endswith(("_bytes", "_rows")) and value is not None:
                checked_integer(each.name, value)
        if not isinstance(self.resume_ratio, int | float) or not 0 <= self.resume_ratio <= 1:
            raise InvalidRequest("resume_ratio must be a number from 0 to 1")
        share = self.min_share
        if share is not None and not (type(share) in (int, float) and 0 <= share <= 1):
            raise InvalidRequest("min_share must be a number from 0 to 1")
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
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None:
                check = checked_integer if each.name.startswith("max_") else checked_seconds
                object.__setattr__(self, each.name, check(each.name, value))


@dataclass(frozen=True)
class StoredSettings:
    """All that a file stores about how it is to be run."""

    limits: Limits
    retention: Retention
    owner: str | None
    compression: Compression = "zstd"
    paused: dict[Flow, float] = field(default_factory=dict)  # in all streams, since this Unix time

    def changed(
        self, limits: Limits | None, retention: Retention | None, compression: Compression | None
    ) -> Self:
        limits = replace(self.limits, **named_fields(limits))
        retention = replace(self.retention, **named_fields(retention))
        reserve, resume = limits.reserve_bytes, limits.resume_bytes
        if reserve is not None and resume is not None and resume < reserve:
            raise InvalidRequest(
                f"resume_bytes ({resume}) is below reserve_bytes ({reserve}); set both"
            )
        if self.owner is not None and retention.pending is not None:
            raise InvalidRequest("nothing expires in an outbox, so pending retention must be off")
        compression = compression or self.compression
        return replace(self, limits=limits, retention=retention, compression=compression)


def check_types(limits: object, retention: object, compression: object) -> None:
    if not isinstance(limits, Limits | None):
        raise InvalidRequest("limits must be a Limits")
    if not isinstance(retention, Retention | None):
        raise InvalidRequest("retention must be a Retention")
    if compression not in (None, *get_args(Compression)):
        raise InvalidRequest("compression must be zstd or off")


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
