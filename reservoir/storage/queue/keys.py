"""Idempotency keys: remembered with their events, and forgotten by age or by count.

The oldest keys go first, but a key is *needed*, and stays, while its event is undelivered. The
sweep has two positions. Its *front* moves only forward, and skips needed keys. The other position
revisits the skipped keys a few at a time. So a million dead letters with keys neither block the
sweep nor slow each step. An append that adds keys also sweeps in proportion, so no load outruns it.

The table also finds an event by its key. So it has rows for replayed events, and for the ids of
imported ones (`arrivals.py`), which are bounded and forgotten in the same way.
"""

from collections.abc import Sequence

from msgspec import Struct

from reservoir.model import batches
from reservoir.model.limits import lifetime
from reservoir.model.usage import DELIVERED, Usage
from reservoir.storage.context import View, Write
from reservoir.storage.queue.retention import FEW_ROWS
from reservoir.storage.sqlite.database import as_json
from reservoir.storage.sqlite.schema import on

# A step is small, because each key is likely to be on a different page of the index.
_STEP_KEYS = 250
# How many old keys an append looks at for each that it adds. More than one, since some are needed.
_LOOKS_PER_KEY = 4

_NEEDED = f"""EXISTS (
    SELECT 1 FROM reservoir_events LEFT JOIN reservoir_states USING (seq)
    WHERE seq BETWEEN first_seq AND last_seq AND state IS NOT {DELIVERED}
)"""
_BETWEEN = "FROM reservoir_keys WHERE first_seq > ?1 AND first_seq < ?2"
_OLDEST = f"SELECT first_seq, since, {_NEEDED} AS needed {_BETWEEN} ORDER BY first_seq LIMIT +?3"
_FIRST_NOT_NEEDED = f"""SELECT coalesce(
    (SELECT first_seq {_BETWEEN} AND NOT {_NEEDED} ORDER BY first_seq LIMIT 1), ?2)"""
_FIND = "SELECT k.* FROM json_each(?) CROSS JOIN reservoir_keys AS k ON name = unhex(value)"
_SPANS = "SELECT * FROM reservoir_keys WHERE name BETWEEN unhex(?1) AND unhex(?1 || 'ff')"
_REMEMBER = """INSERT OR FAIL INTO reservoir_keys (name, digest, first_seq, last_seq, size, since)
SELECT unhex(value->>0), unhex(value->>1), (value->>2) + ?1, (value->>3) + ?1, value->>4, ?2
FROM jsonb_each(?3)"""
_FORGET = "DELETE FROM reservoir_keys WHERE first_seq IN (SELECT value FROM json_each(?))"
_FORGET_BY_NAME = "DELETE FROM reservoir_keys WHERE name IN (SELECT unhex(value) FROM json_each(?))"
_OLDEST_SINCE = "SELECT coalesce((SELECT since FROM reservoir_keys ORDER BY first_seq LIMIT 1), ?)"


class KnownKey(Struct, array_like=True, gc=False):
    name: str
    digest: str
    first_seq: int
    last_seq: int
    size: int


def find(view: View, stream: Usage, names: Sequence[str]) -> dict[str, KnownKey]:
    if not names:
        return {}
    columns = "lower(hex(name)), lower(hex(digest)), first_seq, last_seq, size"
    rows = view.db.table(columns, on(stream, _FIND), (as_json(names),))
    return {row[0]: KnownKey(*row) for row in rows}


def further(name: str, seq: int) -> str:
    """The name for one more event with a key: `spans` finds it, and `find` does not."""
    return f"{name}{seq:016x}"


def spans(view: View, stream: Usage, key: str) -> list[list[int]]:
    """The first and last seq of each append, replay and import with that key."""
    return view.db.table("first_seq, last_seq", on(stream, _SPANS), (batches.key_name(key),))


def imported_as(view: View, stream: Usage, id: str) -> int | None:
    """The seq that the event with this id got, if it was imported."""
    found = find(view, stream, [batches.id_name(id)])
    return next((known.last_seq for known in found.values()), None)


def remember(write: Write, stream: Usage, keys: Sequence[KnownKey], seqs_later_by: int) -> None:
    """A copy's events have later seqs than those of its original, which `keys` give."""
    if stream.terms.own.copy_of:
        # Only the original tells duplicates, and the copy may still know a key that it has let go.
        write.db.execute(on(stream, _FORGET_BY_NAME), (as_json([key.name for key in keys]),))
        stream.count("key_rows", -write.db.changes())
    write.db.execute(on(stream, _REMEMBER), (seqs_later_by, write.now, as_json(keys)))
    stream.count("key_rows", len(keys))
    if _excess(stream) or (stream.key_rows > FEW_ROWS and _any_too_old(write, stream)):
        sweep(write, stream, _LOOKS_PER_KEY * len(keys))


def shortened_to_seconds(view: View, stream: Usage) -> float | None:
    """How far back keys are known, if `max_keys` has made that less than retention asks."""
    if stream.keys_cut_at is None:
        return None
    window = max(view.now - stream.keys_cut_at, 0.0)
    return window if window < lifetime(stream.terms.retention.keys) else None


def find_front(view: View, stream: Usage) -> None:
    """Start a new handle's sweep at the first key that is not needed.

    From zero, a short-lived handle might never get past the needed keys. The search can be slow,
    so it is done once, on opening, without the write lock.
    """
    if stream.key_rows:
        first = view.db.value(on(stream, _FIRST_NOT_NEEDED), (0, _horizon(view, stream)))
        view.bookmarks.of(stream).keys_front = first - 1


def sweep(write: Write, stream: Usage, looks: int = _STEP_KEYS) -> bool:
    """One step. Returns whether there is more to do at once."""
    if not stream.key_rows or not (_excess(stream) or _any_too_old(write, stream)):
        return False
    marks, keys_before = write.bookmarks.of(stream), stream.key_rows
    behind, more_behind = _forget(write, stream, marks.keys_revisited, marks.keys_front + 1, looks)
    marks.keys_revisited = behind if more_behind else 0
    worth_going_on = more_behind and stream.key_rows < keys_before
    horizon = _horizon(write, stream)
    marks.keys_front, more = _forget(write, stream, marks.keys_front, horizon, looks)
    return more or worth_going_on


def _horizon(view: View, stream: Usage) -> int:
    """The seq at which the front stops, because the newest events still wait to be claimed.

    Usually that is the first fresh event. But claims may have skipped it and gone far ahead, so it
    is also estimated from the number of events that are waiting. Other streams' seqs make that
    estimate too late, which only leaves more keys to revisit.
    """
    waiting = stream.pending_rows - stream.replaying_rows
    return max(stream.fresh_seq, view.ledger.next_seq - waiting)


def _excess(stream: Usage) -> int:
    max_keys = stream.cap("key_rows")
    return 0 if max_keys is None else max(stream.key_rows - max_keys, 0)


def _any_too_old(view: View, stream: Usage) -> bool:
    cutoff, marks = view.now - lifetime(stream.terms.retention.keys), view.bookmarks.of(stream)
    if marks.keys_since <= cutoff:
        marks.keys_since = view.db.value(on(stream, _OLDEST_SINCE), (view.now,))
    return marks.keys_since <= cutoff


def _forget(write: Write, stream: Usage, after: int, before: int, looks: int) -> tuple[int, bool]:
    """Sweep up to `looks` keys between two seqs. Returns how far it got, and if more is due."""
    cutoff, excess = write.now - lifetime(stream.terms.retention.keys), _excess(stream)
    page = write.db.table("first_seq, since, needed", on(stream, _OLDEST), (after, before, looks))
    more = len(page) == looks
    doomed: list[int] = []
    for first_seq, since, needed in page:
        if since > cutoff and len(doomed) >= excess:
            more = False
            break
        after = first_seq
        if not needed:
            doomed.append(first_seq)
            if since > cutoff:
                stream.keys_cut_at = max(since, stream.keys_cut_at or 0)
    if doomed:
        write.db.execute(on(stream, _FORGET), (as_json(doomed),))
        stream.count("key_rows", -len(doomed))
    return after, more
