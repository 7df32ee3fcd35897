"""Idempotency keys: remembered with their events, and forgotten by age or by count.

The oldest keys go first, but a key is *needed*, and stays, while its event is undelivered. The
sweep has two positions. Its *front* moves only forward, and skips needed keys. The other position
revisits the skipped keys a few at a time. So a million dead letters with keys neither block the
sweep nor slow each step. An append that adds keys also sweeps in proportion, so no load outruns it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from reservoir.model.batches import Batch
from reservoir.model.limits import lifetime
from reservoir.storage.context import View, Write
from reservoir.storage.queue.ledger import DELIVERED
from reservoir.storage.queue.retention import FEW_ROWS
from reservoir.storage.sqlite.database import as_json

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


class KnownKey(NamedTuple):
    name: str
    digest: str
    first_seq: int
    last_seq: int
    size: int


def find(view: View, batches: Sequence[Batch]) -> dict[str, KnownKey]:
    names = [key.name for batch in batches if batch.keys for key in batch.keys.values()]
    if not names:
        return {}
    rows = view.db.table(
        "lower(hex(name)), lower(hex(digest)), first_seq, last_seq, size",
        "SELECT * FROM reservoir_keys WHERE name IN (SELECT unhex(value) FROM json_each(?))",
        (as_json(names),),
    )
    return {row[0]: KnownKey(*row) for row in rows}


def remember(write: Write, keys: Sequence[KnownKey]) -> None:
    if keys:
        write.db.execute(
            """INSERT OR FAIL INTO reservoir_keys (name, digest, first_seq, last_seq, size, since)
            SELECT unhex(value->>0), unhex(value->>1), value->>2, value->>3, value->>4, ?
            FROM json_each(?)""",
            (write.now, as_json(keys)),
        )
        write.ledger.key_rows += len(keys)
        if _over_cap(write) or (write.ledger.key_rows > FEW_ROWS and _any_too_old(write)):
            sweep(write, _LOOKS_PER_KEY * len(keys))


def shortened_to_seconds(view: View) -> float | None:
    """How far back keys are known, if `max_keys` has made that less than retention asks."""
    if view.ledger.keys_cut_at is None:
        return None
    window = max(view.now - view.ledger.keys_cut_at, 0.0)
    return window if window < lifetime(view.settings.retention.keys) else None


def find_front(view: View) -> int:
    """Where a new handle's sweep starts: at the first key that is not needed.

    From zero, a short-lived handle might never get past the needed keys. The search can be slow,
    so it is done once, on opening, without the write lock.
    """
    return int(view.db.value(_FIRST_NOT_NEEDED, (0, _horizon(view)))) - 1


def sweep(write: Write, looks: int = _STEP_KEYS) -> bool:
    """One step. Returns whether there is more to do at once."""
    marks, keys_before = write.bookmarks, write.ledger.key_rows
    behind, more_behind = _forget(write, marks.keys_revisited, marks.keys_front + 1, looks)
    marks.keys_revisited = behind if more_behind else 0
    worth_going_on = more_behind and write.ledger.key_rows < keys_before
    marks.keys_front, more = _forget(write, marks.keys_front, _horizon(write), looks)
    return more or worth_going_on


def _horizon(view: View) -> int:
    """The seq at which the front stops, because the newest events still wait to be claimed.

    Usually that is the first fresh event. But claims may have skipped it and gone far ahead, so it
    is also estimated from the number of events that are waiting.
    """
    ledger = view.ledger
    return max(ledger.fresh_seq, ledger.next_seq - (ledger.pending_rows - ledger.replaying_rows))


def _over_cap(view: View) -> bool:
    max_keys = view.settings.retention.max_keys
    return max_keys is not None and view.ledger.key_rows > max_keys


def _any_too_old(view: View) -> bool:
    cutoff = view.now - lifetime(view.settings.retention.keys)
    if view.bookmarks.keys_since <= cutoff:
        oldest = "SELECT coalesce((SELECT since FROM reservoir_keys ORDER BY first_seq LIMIT 1), ?)"
        view.bookmarks.keys_since = view.db.value(oldest, (view.now,))
    return view.bookmarks.keys_since <= cutoff


def _forget(write: Write, after: int, before: int, looks: int) -> tuple[int, bool]:
    """Sweep up to `looks` keys between two seqs. Returns how far it got, and if more is due."""
    ledger = write.ledger
    cutoff = write.now - lifetime(write.settings.retention.keys)
    page = write.db.table("first_seq, since, needed", _OLDEST, (after, before, looks))
    more = len(page) == looks
    doomed = []
    for first_seq, since, needed in page:
        if since > cutoff and not _over_cap(write):
            more = False
            break
        after = first_seq
        if not needed:
            doomed.append(first_seq)
            ledger.key_rows -= 1
            if since > cutoff:
                ledger.keys_cut_at = max(since, ledger.keys_cut_at or 0)
    if doomed:
        write.db.execute(
            "DELETE FROM reservoir_keys WHERE first_seq IN (SELECT value FROM json_each(?))",
            (as_json(doomed),),
        )
    return after, more
