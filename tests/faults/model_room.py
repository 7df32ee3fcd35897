"""The model's streams, and how they share the file's bounds. `model.py` has the calls.

Each answer is counted anew from the events, by the rule as users are told it: a stream may use
anything but the unused part of the others' floors. The product keeps running totals instead.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from math import floor, inf
from typing import NamedTuple

UNSETTLED = ("pending", "replaying")
QUOTAS = ("pending_rows", "pending_bytes")

_exactly = cache(Fraction)


class Refusal(NamedTuple):
    reason: str
    stream: str | None = None  # whose room ran out


@dataclass
class Stream:
    name: str
    place: int = 0  # copies get their seqs in this order
    own: dict = field(default_factory=dict)  # limits and ages alike
    copy_of: str | None = None
    rows: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    latch: str | None = None
    accepted: int = 0
    acknowledged: int = 0
    paused: set = field(default_factory=set)

    def holds(self, figure):
        if figure == "key_rows":
            return len(self.keys)
        state, unit = figure.rsplit("_", 1)
        states = UNSETTLED if state == "pending" else (state,)
        sizes = [row.size for row in self.rows.values() if row.state in states]
        return len(sizes) if unit == "rows" else sum(sizes)


@dataclass
class Room:
    settings: dict  # the file's
    streams: dict[str, Stream] = field(default_factory=lambda: {"default": Stream("default")})
    paused: set = field(default_factory=set)  # what a stream that is made now begins with

    def setting(self, stream, name):
        return stream.own.get(name, self.settings[name])

    def family(self, stream):
        copies = [other for other in self.streams.values() if other.copy_of == stream.name]
        return [stream, *sorted(copies, key=lambda copy: copy.place)]

    def is_possible(self):
        originals = {name for name, stream in self.streams.items() if not stream.copy_of}
        named = {stream.copy_of for stream in self.streams.values()} - {None}
        return named <= originals and sum(map(self._share, self.streams.values())) <= 1

    def floor(self, stream, figure):
        return floor((self.settings[_bound(figure)] or 0) * self._share(stream))

    def room(self, stream, figure, holding=None):
        """What a stream may hold, beside what the others do, or would by `holding`."""
        holding = holding or (lambda other: other.holds(figure))
        others = [other for other in self.streams.values() if other is not stream]
        theirs = sum(max(holding(other), self.floor(other, figure)) for other in others)
        return min(_or_endless(self.settings[_bound(figure)]) - theirs, _own(stream, figure))

    def is_past(self, stream, figure):
        """For what arrives unasked, such as dead letters. Others' excess never costs its floor."""
        assured = min(self.floor(stream, figure), _own(stream, figure))
        return stream.holds(figure) > max(self.room(stream, figure), assured)

    def refusal(self, family, rows, size, heeds_pause=True):
        if heeds_pause and "ingress" in family[0].paused:
            return Refusal("paused", family[0].name)
        if over := self.over_quota(family, rows, size):
            return over
        for stream in family:
            if stream.latch and self._is_high(stream, stream.latch):
                return Refusal(stream.latch, stream.name)
            if any(self.is_past(stream, f"dead_letter_{unit}") for unit in ("rows", "bytes")):
                return Refusal("dead_letters", stream.name)
        return None

    def over_quota(self, family, rows, size):
        for figure, wanted in zip(QUOTAS, (rows, size), strict=True):
            if short := self._short_of(family, figure, wanted, Stream.holds):
                worst = max(short, key=lambda s, f=figure: s.holds(f) - self.floor(s, f))
                return Refusal(figure, worst.name)
        return None

    def too_large(self, family, sizes):
        """Never means that it would not enter even an empty file, unless that is only paused."""

        def never(figure, wanted):
            limits = [self.settings[_bound(figure)], *(_own(s, figure) for s in family)]
            return wanted and 0 not in limits and self._short_of(family, figure, wanted, _nothing)

        largest = _or_endless(self.setting(family[0], "max_event_bytes"))
        if max(sizes) > largest or never("pending_bytes", max(sizes)):
            return Refusal("event_too_large")
        if never("pending_bytes", sum(sizes)) or never("pending_rows", len(sizes)):
            return Refusal("batch_too_large")
        return None

    def latch(self, refusal):
        stream = self.streams.get(refusal.stream)
        if refusal.reason in QUOTAS and self._is_high(stream, refusal.reason):
            stream.latch = refusal.reason

    def unlatch(self, streams):
        for stream in streams:
            if stream.latch and not self._is_high(stream, stream.latch):
                stream.latch = None

    def _short_of(self, family, figure, wanted, holds):
        """Those that would have too much, if each got that much more. No room at all is a pause."""

        def after(stream):
            return holds(stream, figure) + wanted * any(stream is member for member in family)

        rooms = [(stream, self.room(stream, figure, after)) for stream in family]
        return [stream for stream, room in rooms if after(stream) > room or room == 0]

    def _is_high(self, stream, figure):
        ratio, room = self.setting(stream, "resume_ratio"), self.room(stream, figure)
        return ratio < 1 and room < inf and stream.holds(figure) > max(room, 0) * ratio

    def _share(self, stream):
        share = self.setting(stream, "min_share")
        return _exactly(f"1/{5 * len(self.streams)}" if share is None else str(share))


def _bound(figure):
    special = {"key_rows": "max_keys", "delivered_rows": "max_delivered_bytes"}
    return special.get(figure, f"max_{figure}")


def _own(stream, figure):
    return _or_endless(stream.own.get(_bound(figure)))


def _or_endless(limit):
    return inf if limit is None else limit


def _nothing(stream, figure):
    return 0
