"""Every change of an event's state, each with its precondition and its effect on the ledger.

    append ─► pending ── claim ──► replaying ── ack ──► delivered ── retention ─► gone
               ▲ │ ▲                │   │
               │ │ └─ retry, lapse ─┘   │ dead_letter
       redrive │ │ expiry, damage       ▼
               │ └────────────────► dead_letter ── purge, retention ─► gone
               └────────────────────────┘

A lease that has lapsed can still be settled, until another claim takes the event.
"""

from collections.abc import Sequence
from typing import NamedTuple

from reservoir.model.usage import DEAD_LETTER, DELIVERED, PENDING, REPLAYING, Usage
from reservoir.storage.context import Write
from reservoir.storage.queue.backlog import SINCE_SQL
from reservoir.storage.queue.event_rows import SEQ, SIZE, SIZE_SQL, STATE, EventRow
from reservoir.storage.sqlite.database import as_json
from reservoir.storage.sqlite.schema import on


class Transition(NamedTuple):
    only_if: str
    to: int | None  # None deletes the event
    sets: str = ""


_HELD = "held AND token = :token"  # this claim was the last to take it, and has not settled it
_ENDED = "since = :now, due_at = NULL, held = 0"
_ERROR = "error = coalesce(:error, error)"

ACK = Transition(_HELD, DELIVERED, _ENDED)
ACK_AND_FORGET = Transition(_HELD, None)
RETRY = Transition(_HELD, PENDING, f"due_at = :due_at, held = 0, {_ERROR}")
SET_ASIDE = Transition(_HELD, DEAD_LETTER, f"{_ENDED}, {_ERROR}")  # by `dead_letter`
EXTEND = Transition(_HELD, REPLAYING, "due_at = :due_at")
FALL_DUE = Transition(  # a lease has lapsed, or a retry's delay has ended
    "due_at <= :now", PENDING, f"due_at = 0, lapses = lapses + (state = {REPLAYING})"
)
EXPIRE = Transition(f"state = {PENDING}", DEAD_LETTER, f"{_ENDED}, token = NULL, {_ERROR}")
CONDEMN = EXPIRE._replace(only_if=f"state IN ({PENDING}, {REPLAYING})")  # it is damaged
REDRIVE = Transition(
    f"state = {DEAD_LETTER}",
    PENDING,
    "since = :now, due_at = 0, attempts = 0, lapses = 0, token = NULL, error = NULL",
)
PURGE = Transition(f"state = {DEAD_LETTER}", None)
PRUNE = Transition(f"state = {DELIVERED}", None)

_CHOSEN = "seq IN (SELECT value FROM json_each(:seqs))"
_NEWEST = "SELECT max(CAST(accepted_at AS REAL))"
_GIVE_STATE = f"""
INSERT OR FAIL INTO reservoir_states
    (seq, state, size, since, due_at, attempts, lapses, token, held)
SELECT seq, :state, {SIZE_SQL}, {SINCE_SQL}, :due_at, :held, 0, :token, :held
FROM reservoir_events AS e WHERE {_CHOSEN}"""
_CLAIM = f"""{_GIVE_STATE}
ON CONFLICT DO UPDATE SET state = :state, due_at = :due_at, token = :token, held = 1,
    attempts = attempts + 1, lapses = lapses + (state = {REPLAYING})"""


def apply(
    write: Write, stream: Usage, transition: Transition, seqs: Sequence[int], **values: object
) -> int:
    """Move those of `seqs` that meet the precondition, and return how many did."""
    if not seqs:
        return 0
    params = {"seqs": as_json(seqs), "now": write.now, **values}
    # NOT INDEXED leaves only the lookup by seq; an index on state would visit all of that state.
    table = on(stream, "reservoir_states NOT INDEXED")
    where = f"WHERE {_CHOSEN} AND {transition.only_if}"
    totals = f"SELECT state, count(*) AS n, sum(size) AS size FROM {table} {where} GROUP BY state"
    moved = 0
    for state, rows, size in write.db.table("state, n, size", totals, params):
        stream.add(state, -rows, -size)
        if transition.to is not None:
            stream.add(transition.to, rows, size)
        moved += rows
    if transition.to is None:
        events, chosen = on(stream, "reservoir_events"), f"SELECT seq FROM {table} {where}"
        if transition is not PURGE and moved:
            # So that a replay can say whether what it was asked for is all still here.
            newest = write.db.value(f"{_NEWEST} FROM {events} WHERE seq IN ({chosen})", params)
            stream.removed_until = max(stream.removed_until, min(newest or 0.0, write.wall_time))
        write.db.execute(f"DELETE FROM {events} WHERE seq IN ({chosen})", params)
        write.db.execute(f"DELETE FROM {table} {where}", params)
    else:
        sets = f"state = {transition.to}, {transition.sets}"
        write.db.execute(f"UPDATE OR FAIL {table} SET {sets} {where}", params)
    return moved


def claim(write: Write, stream: Usage, rows: Sequence[EventRow], token: int, due_at: float) -> int:
    """Lease events that the caller has just read, and return how many were found by their seqs."""
    values = {"state": REPLAYING, "due_at": due_at, "token": token, "held": 1}
    write.db.execute(on(stream, _CLAIM), {"seqs": as_json([row[SEQ] for row in rows]), **values})
    # An event whose lease had lapsed is already counted as replaying.
    sizes = [row[SIZE] for row in rows if row[STATE] == PENDING]
    stream.move(PENDING, REPLAYING, len(sizes), sum(sizes))
    return write.db.changes()


def touch(write: Write, stream: Usage, seqs: Sequence[int]) -> None:
    """Give those that are fresh a row of state, so that `apply` can move them."""
    values = {"seqs": as_json(seqs), "state": PENDING, "due_at": 0, "token": None, "held": 0}
    write.db.execute(on(stream, f"{_GIVE_STATE} ON CONFLICT DO NOTHING"), values)


def no_longer_fresh(write: Write, stream: Usage, after: int, last: int) -> None:
    """Record that no event is fresh from one seq to another, so that later claims skip them."""
    bookmarks = write.bookmarks.of(stream)
    if after >= stream.fresh_seq:
        bookmarks.note_touched(after, last)
    else:
        # They were the oldest, so `fresh_seq` can move past them, and past any touched ones next.
        last, _ = next(bookmarks.maybe_fresh(max(last, stream.fresh_seq - 1)))
        stream.fresh_seq = last + 1
        stream.pool.changed.add(stream.name)
