"""Checks a call's arguments and makes the function to run, for `Reservoir` and `AsyncReservoir`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from reservoir.model.errors import InvalidRequest
from reservoir.model.events import STATES, Event, Lease
from reservoir.model.limits import MAX_INTEGER, checked_integer, checked_seconds
from reservoir.storage.context import View, Write
from reservoir.storage.queue import backlog, claims, settling
from reservoir.storage.queue.settling import LeaseChange

Claimed = Iterable[Event | Lease]

MAX_ERROR_BYTES = 1024


def claim(
    stream: str, limit: int, lease_seconds: float, max_bytes: int | None, ordered: bool, after: int
) -> Callable[[Write], list[Event]]:
    limit, budget, after = _page(limit, max_bytes, after)
    seconds = checked_seconds("lease_seconds", lease_seconds)
    return partial(
        claims.claim, wanted=claims.Wanted(stream, limit, seconds, budget, ordered, after)
    )


def ack(events: Claimed) -> LeaseChange:
    return LeaseChange(settling.ack, _leases(events))


def retry(events: Claimed, delay_seconds: float, error: object) -> LeaseChange:
    seconds, text = checked_seconds("delay_seconds", delay_seconds), error_text(error)
    return LeaseChange(partial(settling.retry, delay_seconds=seconds, error=text), _leases(events))


def dead_letter(events: Claimed, error: object) -> LeaseChange:
    return LeaseChange(partial(settling.dead_letter, error=error_text(error)), _leases(events))


def extend(events: Claimed, lease_seconds: float) -> LeaseChange:
    seconds = checked_seconds("lease_seconds", lease_seconds)
    return LeaseChange(partial(settling.extend, lease_seconds=seconds), _leases(events))


def events(
    stream: str, state: str | None, after: int, limit: int, max_bytes: int | None
) -> Callable[[View], list[Event]]:
    if state is not None and state not in STATES:
        raise InvalidRequest(f"state must be one of {', '.join(STATES)}")
    limit, budget, after = _page(limit, max_bytes, after)
    return lambda view: backlog.events(view, stream, state, after, limit, budget)


def _page(limit: int, max_bytes: int | None, after: int) -> tuple[int, int, int]:
    return (
        checked_integer("limit", limit, 1),
        MAX_INTEGER if max_bytes is None else checked_integer("max_bytes", max_bytes),
        checked_integer("after", after),
    )


def _leases(events: Claimed) -> settling.Leases:
    leases: defaultdict[tuple[str, int | None], list[int]] = defaultdict(list)
    try:
        for event in events:
            leases[event.stream, event.token].append(event.seq)
    except (AttributeError, TypeError):
        raise InvalidRequest("pass a list of the events that claim() returned") from None
    if any(token is None for _, token in leases):
        raise InvalidRequest("an event from events() was only looked at; claim() it to settle it")
    return leases  # type: ignore[return-value]


def error_text(error: object) -> str | None:
    if error is None:
        return None
    return str(error).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
