"""One step of a search in one stream. Its cost is bounded, whatever the stream holds.

A step takes a *window* of the next seqs that could match, from an index where there is one. It
then reads those that are in the right state and time, and judges their content. So it may find
nothing, and still not be the last.
"""

from typing import NamedTuple

from reservoir.model.events import STATES, Event, seq_in
from reservoir.model.search import Search
from reservoir.model.usage import PENDING, Usage
from reservoir.storage.context import View
from reservoir.storage.queue import event_rows, keys
from reservoir.storage.queue.event_rows import SIZE_SQL, STATE_SQL
from reservoir.storage.sqlite.database import as_json
from reservoir.storage.sqlite.schema import on

WINDOW_SEQS = 1_000

_EVERY = "SELECT seq FROM reservoir_events WHERE seq > :after AND seq < :before"
_IN_STATE = """SELECT seq FROM reservoir_states INDEXED BY reservoir_by_state
WHERE state = :state AND seq > :after AND seq < :before"""
_CHOSEN = """FROM (SELECT key AS place, value FROM json_each(:seqs))
CROSS JOIN reservoir_events AS e ON e.seq = value
LEFT JOIN reservoir_states AS s ON s.seq = value"""
_SIZES = f"""SELECT e.seq, {SIZE_SQL} AS size {_CHOSEN}
WHERE :states >> ifnull(state & 3, {PENDING}) & 1
    AND (:since IS NULL OR accepted_at >= :since) AND (:until IS NULL OR accepted_at < :until)"""


class Step(NamedTuple):
    events: list[Event]
    reached: int | None  # the last seq that it looked at; None if nothing is left


def step(view: View, stream: Usage, search: Search, limit: int, max_bytes: int) -> Step:
    """It reads up to `max_bytes`, but at least one event, and returns up to `limit`."""
    window = sorted(_candidates(view, stream, search), reverse=search.newest_first)[:WINDOW_SEQS]
    reached = window[-1] if len(window) == WINDOW_SEQS else None
    chosen: list[int] = []
    for seq, size in _in_state_and_time(view, stream, search, window):
        max_bytes -= size
        if chosen and (max_bytes < 0 or (len(chosen) == limit and search.contains is None)):
            reached = chosen[-1]
            break
        chosen.append(seq)
    events = list(filter(search.matches_content, _read(view, stream, chosen)))
    return Step(events[:limit], events[limit - 1].seq if len(events) > limit else reached)


def with_id(view: View, stream: Usage, id: str) -> list[Event]:
    events = _read(view, stream, sorted(_seqs_of_id(view, stream, id)))
    return [event for event in events if event.id == id]


def _candidates(view: View, stream: Usage, search: Search) -> set[int]:
    """At least the next window's worth, if there are that many."""
    if search.is_lookup:
        return _looked_up(view, stream, search)
    order = f"ORDER BY seq {'DESC' * search.newest_first} LIMIT {WINDOW_SEQS}"

    def select(sql: str, after: int = search.after, state: int = 0) -> set[int]:
        params = {"after": after, "before": search.before, "state": state}
        return {seq for (seq,) in view.db.table("seq", on(stream, f"{sql} {order}"), params)}

    if len(search.states) == len(STATES):
        return select(_EVERY)
    found = set[int]().union(*(select(_IN_STATE, state=state) for state in search.states))
    if PENDING in search.states:  # a fresh event has no row of state
        found |= select(_EVERY, after=max(search.after, stream.fresh_seq - 1))
    return found


def _looked_up(view: View, stream: Usage, search: Search) -> set[int]:
    seqs = search.seqs
    if search.id is not None:
        of_id = _seqs_of_id(view, stream, search.id)
        seqs = of_id if seqs is None else seqs & of_id
    spans = [range(search.after + 1, search.before)]
    if search.key is not None:
        spans = [
            range(max(first, search.after + 1), min(last + 1, search.before))
            for first, last in keys.spans(view, stream, search.key)
        ]
    if seqs is not None:
        return {seq for seq in seqs if any(seq in span for span in spans)}
    end = slice(-WINDOW_SEQS, None) if search.newest_first else slice(WINDOW_SEQS)
    return {seq for span in spans for seq in span[end]}  # a batch's key covers many


def _seqs_of_id(view: View, stream: Usage, id: str) -> frozenset[int]:
    """An id ends in its event's seq, unless it was imported."""
    return frozenset(filter(None, (seq_in(id), keys.imported_as(view, stream, id))))


def _in_state_and_time(
    view: View, stream: Usage, search: Search, window: list[int]
) -> list[list[int]]:
    states = sum(1 << state for state in search.states)
    params = {"states": states, "since": search.since, "until": search.until}
    found = view.db.table("seq, size", on(stream, _SIZES), params | {"seqs": as_json(window)})
    return sorted(found, reverse=search.newest_first)


def _read(view: View, stream: Usage, seqs: list[int]) -> list[Event]:
    content = event_rows.content_sql(view.books.format)
    sql = f"SELECT e.seq, {SIZE_SQL}, {STATE_SQL}, {content} {_CHOSEN} ORDER BY place"
    rows = view.db.execute(on(stream, sql), {"seqs": as_json(seqs)}).fetchall()
    return event_rows.as_events(view, stream, rows, None)[0]
