"""Idempotency keys: remembered with their events, and forgotten by age or by count."""

from collections.abc import Sequence
from typing import NamedTuple

from reservoir.limits import MAX_INTEGER, lifetime
from reservoir.measure import Batch
from reservoir.storage.database import as_json
from reservoir.storage.ledger import DELIVERED
from reservoir.storage.work import View, Write

# Few, because each key is likely to be on a page of its own in the index.
_STEP_KEYS = 250

_OLDEST = f"""
SELECT first_seq, since, EXISTS (
    SELECT 1 FROM reservoir_events LEFT JOIN reservoir_states USING (seq)
    WHERE seq BETWEEN first_seq AND last_seq AND state IS NOT {DELIVERED}
) AS needed
FROM reservoir_keys WHERE first_seq > ? AND first_seq < ? ORDER BY first_seq LIMIT {_STEP_KEYS}"""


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


def shortened_to_seconds(view: View) -> float | None:
    """How far back keys are known, if the cap has made that less than retention asks."""
    if view.ledger.keys_cut_at is None:
        return None
    window = max(view.now - view.ledger.keys_cut_at, 0.0)
    return window if window < lifetime(view.settings.retention.keys) else None


class Sweep:
    """Forgets the oldest keys, but none whose event is undelivered.

    Those are passed over and revisited a few at a time, so that a million dead letters with keys
    neither hold up the sweep nor make each step dearer.
    """

    def __init__(self) -> None:
        self._front = 0
        self._behind = 0

    def step(self, write: Write) -> bool:
        """Returns whether there is more to do at once."""
        keys_before = write.ledger.key_rows
        behind, more_behind = _forget(write, self._behind, self._front + 1)
        self._behind = behind if more_behind else 0
        worth_going_on = more_behind and write.ledger.key_rows < keys_before
        self._front, more = _forget(write, self._front, write.ledger.fresh_seq)
        return more or worth_going_on


def _forget(write: Write, after: int, before: int) -> tuple[int, bool]:
    """One page of the keys between two seqs. Returns how far it got, and whether more is due."""
    ledger, retention = write.ledger, write.settings.retention
    cutoff = write.now - lifetime(retention.keys)
    max_keys = MAX_INTEGER if retention.max_keys is None else retention.max_keys
    page = write.db.table("first_seq, since, needed", _OLDEST, (after, before))
    more = len(page) == _STEP_KEYS
    doomed = []
    for first_seq, since, needed in page:
        if since > cutoff and ledger.key_rows <= max_keys:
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
