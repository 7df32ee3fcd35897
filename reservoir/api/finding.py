"""Finding and exporting events, in short reads that block no writer and do not pin the WAL."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reservoir.engine.engine import Engine
from reservoir.model import stored_event
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Event, is_damaged
from reservoir.model.limits import MIB
from reservoir.model.search import Filters, Search
from reservoir.storage.context import View
from reservoir.storage.queue.search import Step, step

PAGE_EVENTS = 1_000
PAGE_BYTES = 4 * MIB


class Page(NamedTuple):
    """The result of one read. It may have no events, and still not be the last."""

    events: list[Event]
    reached: int  # the seq from which a later search can go on
    is_last: bool


def pages_for(
    engine: Engine, filters: Filters, newest_first: bool = False, limit: int = PAGE_EVENTS
) -> Iterator[Page]:
    """The filters are checked at once, and nothing is read before the first page is asked for."""
    return pages(engine, Search.of(filters, engine.clock.time(), newest_first), limit)


def pages(engine: Engine, search: Search, limit: int) -> Iterator[Page]:
    """Covers the events that were there at the start, so it ends under any traffic.

    Each read is of the stream that is furthest behind, and a page has the events that every stream
    has got past. So the pages are in order of seq, and one seq tells how far they have come.
    """
    names, search = engine.look(partial(_survey, search=search))
    sign = -1 if search.newest_first else 1
    start, end = (search.after, search.before)[::sign]
    behind = dict.fromkeys(names, start)
    max_bytes = PAGE_BYTES // max(len(names), 1)
    found: list[Event] = []
    while behind:
        name = min(behind, key=lambda name: sign * behind[name])
        rest = search.beyond(behind.pop(name))
        events, reached = engine.look(partial(_step, name, rest, limit, max_bytes))
        if reached is not None:
            behind[name] = reached
        found = sorted(found + events, key=lambda event: sign * event.seq)
        if behind:
            front = min(sign * seq for seq in behind.values())
            ready = [event for event in found if sign * event.seq <= front]
            del found[: len(ready)]
            yield Page(ready, sign * front, False)
    yield Page(found, sign * max(sign * start, sign * end - 1), True)


def newest_seq(engine: Engine) -> int:
    """The highest seq that has been given to an event of any stream."""
    return engine.look(lambda view: view.ledger.next_seq - 1)


def events_of(found: Iterable[Page]) -> Iterator[Event]:
    return (event for page in found for event in page.events)


def exported(found: Iterable[Page]) -> Iterator[list[bytes]]:
    """The lines of each page. If damaged events were left out, it raises after the last."""
    damaged, first = 0, 0
    for page in found:
        lines = []
        for event in page.events:
            if is_damaged(event):
                damaged, first = damaged + 1, first or event.seq
            else:
                lines.append(f"{stored_event.as_line(event)}\n".encode())
        yield lines
    if damaged:
        error = ReservoirError(
            "conflict", f"all was exported but for {damaged} damaged, the first at seq {first}"
        )
        error.action = "Have their senders send them again, and purge them."
        raise error


def _survey(view: View, search: Search) -> tuple[list[str], Search]:
    books = view.books
    streams = [books.stream(search.stream)] if search.stream else books.streams.values()
    names = [stream.name for stream in streams if not stream.is_empty()]
    return names, replace(search, before=min(search.before, view.ledger.next_seq))


def _step(name: str, search: Search, limit: int, max_bytes: int, view: View) -> Step:
    if name not in view.books.streams and not search.stream:  # it has been dropped meanwhile
        return Step([], None)
    return step(view, view.books.stream(name), search, limit, max_bytes)
