"""Reading a stream's events in order of seq, at a cost that does not grow with the backlog.

A *touched* event has a row in `reservoir_states`, and an index finds it. A *fresh* one has no such
row yet, and is pending. A scan merges the two kinds.
"""

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

from reservoir.interrupts import interrupt_safe
from reservoir.model.events import STATES, Event, State
from reservoir.model.usage import PENDING, REPLAYING, Usage
from reservoir.storage.context import View
from reservoir.storage.queue import event_rows
from reservoir.storage.queue.bookmarks import SeqRange
from reservoir.storage.queue.event_rows import SEQ, SIZE, SIZE_SQL, STATE_SQL, EventRow
from reservoir.storage.sqlite.schema import on

# When an event was accepted, as a time that can be worked with even if its row is damaged.
SINCE_SQL = "min(max(ifnull(CAST(e.since AS REAL), 0), 0), 1e12)"

_seq = itemgetter(SEQ)
_FRESH_ONLY = """FROM reservoir_events AS e WHERE seq > ? AND seq <= ?
    AND NOT EXISTS (SELECT 1 FROM reservoir_states WHERE seq = e.seq) ORDER BY seq"""


class Query(NamedTuple):
    touched: tuple[tuple[str, str], ...]  # each kind of touched event: its index, and the condition
    with_fresh: bool = False


def _in_states(*states: int) -> tuple[tuple[str, str], ...]:
    return tuple(("reservoir_by_state", f"state = {state}") for state in states)


DUE_AGAIN = Query((("reservoir_by_due", "due_at = 0"),))
DUE = DUE_AGAIN._replace(with_fresh=True)
UNSETTLED = Query(_in_states(PENDING, REPLAYING), with_fresh=True)

_LISTINGS: dict[State | None, Query] = {
    **{name: Query(_in_states(state)) for state, name in enumerate(STATES)},
    "pending": Query(_in_states(PENDING), with_fresh=True),
    None: Query(_in_states(*range(len(STATES))), with_fresh=True),
}


@cache
def _statements(query: Query, format: int) -> tuple[str, str]:
    """The SQL for the touched events, and that for the fresh ones."""
    content = event_rows.content_sql(format)
    sources = (
        f"""SELECT s.seq, {SIZE_SQL}, {STATE_SQL}, {content}
        FROM reservoir_states AS s INDEXED BY {index} CROSS JOIN reservoir_events AS e USING (seq)
        WHERE {condition} AND s.seq > :after"""
        for index, condition in query.touched
    )
    # Each source is already in order, so SQLite merges them as it goes and sorts nothing.
    touched = " UNION ALL ".join(sources) + " ORDER BY 1"
    return touched, f"{event_rows.select_as_fresh(format)} {_FRESH_ONLY}"


@interrupt_safe
def scan(
    view: View, stream: Usage, query: Query, after: int
) -> Generator[Iterator[EventRow], None, None]:
    """The query's rows, in order of seq.

    The cursors must be closed: an open one keeps its connection on an old view, unable to write.
    """
    touched_sql, fresh_sql = _statements(query, view.books.format)
    touched, fresh = view.db.cursor(), view.db.cursor()
    try:
        rows: Iterator[EventRow] = touched.execute(on(stream, touched_sql), {"after": after})
        if query.with_fresh:
            first = next(rows, None)
            untouched = _fresh(view, stream, after, partial(fresh.execute, on(stream, fresh_sql)))
            rows = heapq.merge(chain([first], rows), untouched, key=_seq) if first else untouched
        yield rows
        touched.close()
        fresh.close()
    except BaseException:
        # This also covers an interrupt between the two calls above.
        touched.close(force=True)
        fresh.close(force=True)
        raise


def _fresh(
    view: View, stream: Usage, after: int, select: Callable[[SeqRange], Iterable[Any]]
) -> Iterator[Any]:
    """The fresh events, in order of seq.

    No index finds them, so the query walks over touched events too. Runs of seqs without a fresh
    event are bookmarked, and not walked over again. But other streams' seqs leave such a run after
    every event, at no cost to the query. So a scan bookmarks only its longest runs.
    """
    bookmarks, at = view.bookmarks.of(stream), max(after, stream.fresh_seq - 1)
    longest = 0
    for seqs in bookmarks.maybe_fresh(at):
        for row in select(seqs):
            if (run := row[SEQ] - 1 - at) > 2 * longest:
                bookmarks.note_touched(at, row[SEQ] - 1)
                longest = run
            at = row[SEQ]
            yield row
    bookmarks.note_touched(at, view.ledger.next_seq - 1)


def take(rows: Iterable[EventRow], limit: int, max_bytes: int) -> list[EventRow]:
    """The first rows that fit, but at least one, so that a large event cannot block the rest."""
    taken: list[EventRow] = []
    for row in rows:
        max_bytes -= row[SIZE]
        if max_bytes < 0 and taken:
            break
        taken.append(row)
        if len(taken) == limit:
            break
    return taken


def events(
    view: View, name: str, state: State | None, after: int, limit: int, max_bytes: int
) -> list[Event]:
    stream = view.books.stream(name)
    with scan(view, stream, _LISTINGS[state], after) as rows:
        return event_rows.as_events(view, stream, take(rows, limit, max_bytes), None)[0]


def newest_seq(view: View, name: str) -> int:
    newest = on(view.books.stream(name), "SELECT max(seq) FROM reservoir_events")
    return int(view.db.value(newest) or 0)


def oldest_fresh(view: View, stream: Usage, limit: int) -> list[list[Any]]:
    """The seq of each, and when it was accepted by the reservoir's own clock (`since`)."""
    source = on(stream, f"SELECT seq, {SINCE_SQL} AS since {_FRESH_ONLY} LIMIT {limit}")
    fresh = _fresh(view, stream, 0, partial(view.db.table, "seq, since", source))
    return list(islice(fresh, limit))


def oldest_pending_seconds(view: View, stream: Usage) -> float | None:
    if not stream.pending_rows:
        return None
    oldest = on(stream, "SELECT min(since) FROM reservoir_states WHERE state = ?")
    found = [view.db.value(oldest, (state,)) for state in (PENDING, REPLAYING)]
    found += [since for _, since in oldest_fresh(view, stream, 1)]
    ages = [max(view.now - since, 0.0) for since in found if since is not None]
    return max(ages, default=None)
