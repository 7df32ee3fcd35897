"""Admit events and insert them. The check, the rows and the ledger share one transaction."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import chain, count, repeat

from reservoir import admission
from reservoir.errors import InvalidEvent, ReservoirError
from reservoir.events import Receipt
from reservoir.measure import Batch, Row
from reservoir.storage import keys
from reservoir.storage.keys import KnownKey
from reservoir.storage.work import Write

_ROWS_PER_STATEMENT = 128


def append(
    write: Write, batches: Sequence[Batch], allowance: admission.Allowance | None = None
) -> list[list[Receipt] | ReservoirError]:
    """Each batch gets its receipts or its own refusal, as if it had come alone."""
    write.relatch()
    ledger = write.ledger
    first_seq = ledger.next_seq
    known = keys.find(write, batches)
    admitted: list[Row] = []
    admitted_keys: list[KnownKey] = []
    outcomes: list[list[Receipt] | ReservoirError] = []
    for batch in batches:
        try:
            if batch.keys:
                rows, receipts, new_keys = _without_duplicates(batch, known, ledger.next_seq)
                _admit(write, [row[0] for row in rows], allowance)
                known.update(new_keys)
                admitted_keys += new_keys.values()
                write.duplicates += len(receipts) - len(rows)
            else:
                rows, seqs = batch.rows, count(ledger.next_seq)
                _admit(write, batch.sizes, allowance)
                receipts = list(map(Receipt, seqs, batch.sizes, repeat(False)))
        except ReservoirError as refusal:
            # Its traceback would keep this frame, and so every body in the group, alive.
            outcomes.append(refusal.with_traceback(None))
        else:
            admitted += rows
            outcomes.append(receipts)
    if admitted:
        _insert(write, first_seq, admitted)
        keys.remember(write, admitted_keys)
    return outcomes


def _admit(write: Write, sizes: list[int], allowance: admission.Allowance | None) -> None:
    if not sizes:
        return
    limits, ledger = write.settings.limits, write.ledger
    rows, size = len(sizes), sum(sizes)
    refusal: ReservoirError | None = admission.oversize(limits, sizes)
    if refusal and refusal.reason == "event_too_large":
        raise refusal
    refusal = refusal or admission.refusal(limits, ledger, write.unpromised(), rows, size)
    if refusal and not (allowance and allowance.take(limits, ledger, rows, size)):
        admission.latch(limits, ledger, refusal)
        raise refusal
    ledger.next_seq += rows
    ledger.pending_rows += rows
    ledger.pending_bytes += size
    write.accepted += rows
    write.disk_promised += admission.disk_cost(size)


def _without_duplicates(
    batch: Batch, known: dict[str, KnownKey], next_seq: int
) -> tuple[list[Row], list[Receipt], dict[str, KnownKey]]:
    """The rows that are new, a receipt for every row, and the keys to remember."""
    assert batch.keys
    rows: list[Row] = []
    receipts: list[Receipt] = []
    new_keys: dict[str, KnownKey] = {}
    while (at := len(receipts)) < len(batch.rows):
        key = batch.keys.get(at)
        covered = slice(at, at + (key.events if key else 1))
        sizes = batch.sizes[covered]
        if key and (first := known.get(key.name) or new_keys.get(key.name)):
            if first.digest != key.digest:
                raise InvalidEvent(
                    "idempotency_conflict",
                    f"this key was used for another body, at seq {first.first_seq}",
                )
            receipts += map(Receipt, count(first.first_seq), [first.size, *sizes[1:]], repeat(True))
            continue
        seq = next_seq + len(rows)
        if key:
            new_keys[key.name] = KnownKey(key.name, key.digest, seq, seq + key.events - 1, sizes[0])
        rows += batch.rows[covered]
        receipts += map(Receipt, count(seq), sizes, repeat(False))
    return rows, receipts, new_keys


def _insert(write: Write, first_seq: int, rows: list[Row]) -> None:
    if write.commit_id is None:
        # Random, so that ids stay unique where seqs repeat: across files, and after a restore.
        write.commit_id = int.from_bytes(os.urandom(8), signed=True)
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        part = rows[start : start + _ROWS_PER_STATEMENT]
        shared = (first_seq + start, write.commit_id, write.wall_time, write.now)
        write.db.execute(_insert_sql(len(part)), (*shared, *chain.from_iterable(part)))


@cache
def _insert_sql(rows: int) -> str:
    """One statement, since each gives up the GIL. OR FAIL spares it a journal of its own."""
    values = ",".join(f"(?1+{offset},?2,?3,?4,?,?,?,?,?)" for offset in range(rows))
    return f"""INSERT OR FAIL INTO reservoir_events
        (seq, commit_id, accepted_at, since, size, key, content_type, headers, body)
        VALUES {values}"""
