"""Reading events in order of seq, at a cost that does not grow with the backlog.

A *touched* event has a row in `reservoir_states`, and an index finds it. A *fresh* one has no such
row yet, and is pending. A scan merges the two kinds.
"""

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple, get_args

import msgspec

from reservoir.interrupts import interrupt_safe
from reservoir.model.events import Event, State
from reservoir.storage.context import View
from reservoir.storage.queue.bookmarks import SeqRange
from reservoir.storage.queue.ledger import PENDING, REPLAYING

STATES: tuple[State, ...] = get_args(State)

EventRow = tuple[Any, ...]
SEQ, SIZE, STATE, DUE_AT, COMMIT_ID = range(5)
_seq = itemgetter(SEQ)

_EVENT = "printf('%016x-%d', commit_id, e.seq), body, content_type, key, headers, accepted_at"
_FRESH_ONLY = """FROM reservoir_events AS e WHERE seq > ? AND seq <= ?
    AND NOT EXISTS (SELECT 1 FROM reservoir_states WHERE seq = e.seq) ORDER BY seq"""
_FRESH = f"SELECT seq, size, {PENDING}, 0, commit_id, 0, 0, NULL, {_EVENT} {_FRESH_ONLY}"


class Query(NamedTuple):
    touched: str  # the SQL that selects the touched events
    with_fresh: bool


def _touched(index: str, condition: str) -> str:
    return f"""SELECT s.seq, s.size, state, due_at, commit_id, attempts, lapses, error, {_EVENT}
        FROM reservoir_states AS s INDEXED BY {index} CROSS JOIN reservoir_events AS e USING (seq)
        WHERE {condition} AND s.seq > :after"""


def _in_state(state: int) -> str:
    return _touched("reservoir_by_state", f"state = {state}")


def _merged(*sources: str, with_fresh: bool = False) -> Query:
    """Each source is already in order, so SQLite merges them as it goes and sorts nothing."""
    return Query(" UNION ALL ".join(sources) + " ORDER BY 1", with_fresh)


DUE = _merged(_touched("reservoir_by_due", "due_at = 0"), with_fresh=True)
DUE_AGAIN = _merged(_touched("reservoir_by_due", "due_at = 0"))
UNSETTLED = _merged(_in_state(PENDING), _in_state(REPLAYING), with_fresh=True)

_LISTINGS: dict[State | None, Query] = {
    **{name: _merged(_in_state(state)) for state, name in enumerate(STATES)},
    "pending": _merged(_in_state(PENDING), with_fresh=True),
    None: _merged(*map(_in_state, range(len(STATES))), with_fresh=True),
}

_decode_headers = msgspec.json.Decoder(dict[str, str]).decode


@interrupt_safe
def scan(view: View, query: Query, after: int) -> Generator[Iterator[EventRow], None, None]:
    """The query's rows, in order of seq.

    The cursors must be closed: an open one keeps its connection on an old view, unable to write.
    """
    touched, fresh = view.db.cursor(), view.db.cursor()
    try:
        rows: Iterator[EventRow] = touched.execute(query.touched, {"after": after})
        if query.with_fresh:
            first = next(rows, None)
            untouched = _fresh(view, after, partial(fresh.execute, _FRESH))
            rows = heapq.merge(chain([first], rows), untouched, key=_seq) if first else untouched
        yield rows
        touched.close()
        fresh.close()
    except BaseException:
        # This also covers an interrupt between the two calls above.
        touched.close(force=True)
        fresh.close(force=True)
        raise


def _fresh(view: View, after: int, select: Callable[[SeqRange], Iterable[Any]]) -> Iterator[Any]:
    """The fresh events, in order of seq.

    No index finds them, so the query walks over touched events too. Each run of seqs without a
    fresh event is bookmarked, and not walked over again.
    """
    bookmarks, at = view.bookmarks, max(after, view.ledger.fresh_seq - 1)
    for seqs in bookmarks.maybe_fresh(at):
        for row in select(seqs):
            if row[SEQ] != (at := at + 1):
                bookmarks.note_touched(at - 1, row[SEQ] - 1)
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


def events(view: View, state: State | None, after: int, limit: int, max_bytes: int) -> list[Event]:
    with scan(view, _LISTINGS[state], after) as rows:
        return as_events(take(rows, limit, max_bytes), None)


def as_events(rows: Iterable[EventRow], token: int | None) -> list[Event]:
    """The events as they were read or, given a token, as its claim leaves them."""
    claimed = token is not None
    return [
        Event(
            seq,
            id,
            body,
            content_type,
            key,
            _decode_headers(headers) if headers else {},
            size,
            accepted_at,
            "replaying" if claimed else STATES[state],
            attempts + claimed,
            lapses + (claimed and state == REPLAYING),
            error,
            token,
        )
        for (
            seq, size, state, _, _, attempts, lapses, error,
            id, body, content_type, key, headers, accepted_at,
        ) in rows
    ]  # fmt: skip


def oldest_fresh(view: View, limit: int) -> list[list[Any]]:
    """The seq of each, and when it was accepted by the reservoir's own clock (`since`)."""
    source = f"SELECT seq, since {_FRESH_ONLY} LIMIT {limit}"
    fresh = _fresh(view, 0, partial(view.db.table, "seq, since", source))
    return list(islice(fresh, limit))


def oldest_pending_seconds(view: View) -> float | None:
    oldest = "SELECT min(since) FROM reservoir_states WHERE state = ?"
    found = [view.db.value(oldest, (state,)) for state in (PENDING, REPLAYING)]
    found += [since for _, since in oldest_fresh(view, 1)]
    ages = [max(view.now - since, 0.0) for since in found if since is not None]
    return max(ages, default=None)
