"""Streams: their names, what each may set for itself, and the terms that follow from that.

Every bound of the file is divided in the same way. Each stream has a *floor* that is its alone, and
what the floors leave is *common*, for whichever stream comes first (see `usage.py`).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self

from reservoir.model.errors import InvalidRequest
from reservoir.model.limits import (
    Compression,
    Flow,
    Limits,
    Retention,
    StoredSettings,
    check_types,
    named_fields,
)

DEFAULT = "default"
MAX_STREAMS = 256
DETACHED = "off"  # as `copy_of`
NAME = re.compile(r"[a-z0-9_-]{1,63}")

# The limits that no stream can have its own value of.
FILE_ONLY = ("reserve_bytes", "resume_bytes", "unknown_disk")
# Each figure that the file bounds for all streams together, and the setting that does so.
BOUNDED = {
    "pending_rows": "max_pending_rows",
    "pending_bytes": "max_pending_bytes",
    "dead_letter_rows": "max_dead_letter_rows",
    "dead_letter_bytes": "max_dead_letter_bytes",
    "delivered_rows": "max_delivered_bytes",  # it caps rows too, or empty events would pile up
    "delivered_bytes": "max_delivered_bytes",
    "key_rows": "max_keys",
}
# What the floors add up to, if no stream names a `min_share`.
USUAL_FLOORS = Fraction(1, 5)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidRequest(f"a stream's name is 1 to 63 of a-z, 0-9, - and _, not {name!r:.80}")
    return name


@dataclass(frozen=True, kw_only=True)
class StreamChange:
    """The keywords of `Reservoir.stream`. None leaves a setting as it is."""

    limits: Limits | None = None
    retention: Retention | None = None
    copy_of: str | None = None
    compression: Compression | None = None
    usual: "OwnSettings | None" = None  # limits and retention for a stream that has named none

    def __post_init__(self) -> None:
        check_types(self.limits, self.retention, self.compression)
        if self.copy_of is not None:
            checked_name(self.copy_of)
        for name in named_fields(self.limits).keys() & FILE_ONLY:
            raise InvalidRequest(f"{name} is for the whole file, and cannot be set for a stream")


@dataclass(frozen=True)
class OwnSettings:
    """What a stream has named for itself, as it is stored. The rest is the file's."""

    limits: dict[str, Any] = field(default_factory=dict)
    retention: dict[str, Any] = field(default_factory=dict)
    copy_of: str | None = None
    compression: Compression | None = None
    # Since which Unix time. None stands for a stream that was resumed while the file is paused.
    paused: dict[Flow, float | None] = field(default_factory=dict)

    def changed(self, change: StreamChange) -> Self:
        usual = change.usual or OwnSettings()
        return replace(
            self,
            limits=usual.limits | self.limits | named_fields(change.limits),
            retention=usual.retention | self.retention | named_fields(change.retention),
            copy_of=None if change.copy_of == DETACHED else change.copy_of or self.copy_of,
            compression=change.compression or self.compression,
        )


class Bound(NamedTuple):
    """One of the file's bounds, as it applies to one stream."""

    floor: int
    common: int | None  # None if the file has no such bound
    own: int | None  # the stream's own limit, if it has one

    def most(self) -> int | None:
        """What the stream could hold if all the others were empty."""
        return _least(self.own, None if self.common is None else self.floor + self.common)


@dataclass(frozen=True, kw_only=True)
class Terms:
    """All that the settings say about one stream."""

    name: str
    own: OwnSettings
    # Its own values over the file's. Each of the `BOUNDED` is the most that it could ever hold.
    limits: Limits
    retention: Retention
    compression: Compression
    bounds: dict[str, Bound]
    copies: tuple[str, ...]
    # A larger batch could never enter, with its copies. None also while a quota of zero pauses it.
    max_batch_rows: int | None
    max_batch_bytes: int | None
    is_alone: bool  # whether it is the file's only stream
    ingress_paused_at: float | None  # a copy's is its original's
    delivery_paused_at: float | None


def check_together(file: StoredSettings, streams: Mapping[str, OwnSettings]) -> None:
    """Raise unless a file could have these settings and these streams."""
    if len(streams) > MAX_STREAMS:
        raise InvalidRequest(f"a file has at most {MAX_STREAMS} streams, `default` included")
    if file.owner is not None and dict(streams) != {DEFAULT: OwnSettings()}:
        raise InvalidRequest("an outbox has only the stream `default`, with the file's settings")
    for name, own in streams.items():
        if (original := own.copy_of) is None:
            continue
        if original not in streams:
            raise InvalidRequest(f"{name} cannot be a copy of {original}: there is no such stream")
        if original == name:
            raise InvalidRequest(f"{name} cannot be a copy of itself")
        if streams[original].copy_of is not None:
            raise InvalidRequest(f"{original} cannot both be a copy and have one ({name})")
    if (total := sum(_shares(file, streams).values())) > 1:
        raise InvalidRequest(
            f"the streams' min_share values add up to {float(total):.4g}, which is more than 1. "
            "Those that name none count too, `default` among them"
        )


def resolve(file: StoredSettings, streams: Mapping[str, OwnSettings]) -> dict[str, Terms]:
    bounds = _bounds(file, streams)
    copies: dict[str | None, list[str]] = {}
    for name, own in streams.items():
        copies.setdefault(own.copy_of, []).append(name)
    terms = {}
    for name, own in streams.items():
        family = [bounds[member] for member in (name, *copies.get(name, ()))]
        most = {BOUNDED[figure]: bound.most() for figure, bound in bounds[name].items()}
        terms[name] = Terms(
            name=name,
            own=own,
            limits=replace(file.limits, **own.limits | _fields_of(file.limits, most)),
            retention=replace(file.retention, **own.retention | _fields_of(file.retention, most)),
            compression=streams[own.copy_of or name].compression or file.compression,
            bounds=bounds[name],
            copies=tuple(copies.get(name, ())),
            max_batch_rows=_max_batch(file.limits.max_pending_rows, family, "pending_rows"),
            max_batch_bytes=_max_batch(file.limits.max_pending_bytes, family, "pending_bytes"),
            is_alone=len(streams) == 1,
            ingress_paused_at=paused_at(file, streams[own.copy_of or name], "ingress"),
            delivery_paused_at=paused_at(file, own, "delivery"),
        )
    return terms


def paused_at(file: StoredSettings, own: OwnSettings, flow: Flow) -> float | None:
    since = own.paused.get(flow, file.paused.get(flow))
    return None if since is None else float(since)


def _shares(file: StoredSettings, streams: Mapping[str, OwnSettings]) -> dict[str, Fraction]:
    usual = USUAL_FLOORS / len(streams)
    named = {n: own.limits.get("min_share", file.limits.min_share) for n, own in streams.items()}
    # By way of its text, so that 0.1 is exactly a tenth.
    return {name: usual if share is None else Fraction(str(share)) for name, share in named.items()}


def _bounds(
    file: StoredSettings, streams: Mapping[str, OwnSettings]
) -> dict[str, dict[str, Bound]]:
    shares = {name: share.as_integer_ratio() for name, share in _shares(file, streams).items()}
    bounds: dict[str, dict[str, Bound]] = {name: {} for name in streams}
    for figure, setting in BOUNDED.items():
        whole = getattr(file.limits if hasattr(file.limits, setting) else file.retention, setting)
        floors = {name: (whole or 0) * parts // of for name, (parts, of) in shares.items()}
        common = None if whole is None else whole - sum(floors.values())
        for name, own in streams.items():
            own_limit = own.limits.get(setting, own.retention.get(setting))
            bounds[name][figure] = Bound(floors[name], common, own_limit)
    return bounds


def _max_batch(whole: int | None, family: list[dict[str, Bound]], figure: str) -> int | None:
    """The most that each of a stream and its copies could hold, all at once."""
    bounds = [member[figure] for member in family]
    own = _least(*(bound.own for bound in bounds))
    if 0 in (whole, own):
        return None
    if (common := bounds[0].common) is None:
        return own
    # Each member must hold the whole batch, in its floor and a share of the common part. A large
    # floor is of no use to the others, so try sharing among the 1, 2, ... with the smallest floors.
    floors = sorted(bound.floor for bound in bounds)
    levels = ((common + sum(floors[:count])) // count for count in range(1, len(floors) + 1))
    return _least(own, *levels)


def _fields_of(settings: object, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if hasattr(settings, name)}


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
