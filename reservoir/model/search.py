"""Which events an operator means: the filters of a search, checked."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self, TypedDict

from reservoir.model.errors import InvalidRequest
from reservoir.model.events import STATES, Event
from reservoir.model.limits import MAX_INTEGER, checked_integer, checked_seconds
from reservoir.model.streams import checked_name

Moment = float | datetime | timedelta
"""Unix time, a datetime with its zone, or how long ago."""


class Filters(TypedDict, total=False):
    """An event must meet all of them. None is the same as leaving one out."""

    stream: str | None
    state: str | Collection[str] | None
    seqs: Iterable[int] | None
    key: str | None
    id: str | None
    since: Moment | None
    until: Moment | None
    contains: str | bytes | None
    after: int | None
    before: int | None


@dataclass(frozen=True, kw_only=True)
class Search:
    stream: str | None
    states: frozenset[int]  # by their place in `STATES`
    seqs: frozenset[int] | None
    key: str | None
    id: str | None
    since: float | None  # accepted at or after this
    until: float | None  # accepted before this
    contains: bytes | None
    after: int
    before: int
    newest_first: bool

    @classmethod
    def of(cls, filters: Filters, now: float, newest_first: bool = False) -> Self:
        if unknown := filters.keys() - Filters.__annotations__.keys():
            known = ", ".join(Filters.__annotations__)
            raise InvalidRequest(f"{min(unknown)} is not among the filters: {known}")
        stream, seqs, before = filters.get("stream"), filters.get("seqs"), filters.get("before")
        if not isinstance(seqs, Iterable | None):
            raise InvalidRequest("seqs must be a list of numbers")
        since = _unix_time("since", filters.get("since"), now)
        until = _unix_time("until", filters.get("until"), now)
        if since is not None and until is not None and since > until:
            raise InvalidRequest("since is later than until")
        contains = filters.get("contains")
        if not (contains and isinstance(contains, bytes)):
            contains = (_text("contains", contains) or "").encode()
        return cls(
            stream=None if stream is None else checked_name(stream),
            states=_states(filters.get("state")),
            seqs=None if seqs is None else frozenset(checked_integer("each seq", s) for s in seqs),
            key=_text("key", filters.get("key")),
            id=_text("id", filters.get("id")),
            since=since,
            until=until,
            contains=contains or None,
            after=checked_integer("after", filters.get("after") or 0),
            before=MAX_INTEGER if before is None else checked_integer("before", before),
            newest_first=newest_first,
        )

    @property
    def is_lookup(self) -> bool:
        """Whether an index finds its events, so that nothing is scanned."""
        return not (self.seqs is None and self.key is None and self.id is None)

    def beyond(self, seq: int) -> Self:
        """What is left of it, once it has got that far."""
        return replace(self, before=seq) if self.newest_first else replace(self, after=seq)

    def matches_content(self, event: Event) -> bool:
        """The filters that can be judged only once an event has been read."""
        if self.id not in (None, event.id):
            return False
        text = self.contains
        return text is None or text in event.body or text in (event.key or "").encode()


def _states(state: str | Collection[str] | None) -> frozenset[int]:
    names = STATES if state is None else [state] if isinstance(state, str) else state
    if not (isinstance(names, Collection) and names and all(name in STATES for name in names)):
        raise InvalidRequest(f"state must be one or more of {', '.join(STATES)}")
    return frozenset(at for at, name in enumerate(STATES) if name in names)


def _text(name: str, text: object) -> str | None:
    """An empty one is refused: from an unset variable, it would choose every event."""
    if text is None:
        return None
    if not (isinstance(text, str) and text and text == text.encode(errors="replace").decode()):
        raise InvalidRequest(f"{name} must be text in UTF-8, and not empty")
    return text


def _unix_time(name: str, moment: Moment | None, now: float) -> float | None:
    if isinstance(moment, datetime):
        if moment.tzinfo is None:
            raise InvalidRequest(f"{name} has no time zone; give one, as in 2026-01-31T00:00Z")
        return moment.timestamp()
    if isinstance(moment, timedelta):
        return now - checked_seconds(name, moment)
    return None if moment is None else checked_seconds(name, moment)
