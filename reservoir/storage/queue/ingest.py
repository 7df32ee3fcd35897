"""Admit events and insert them. The check, the rows and the ledger share one transaction."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, count, islice, repeat

from reservoir.model import admission
from reservoir.model.batches import Batch, NewRow
from reservoir.model.errors import InvalidEvent, ReservoirError
from reservoir.model.events import Receipt
from reservoir.storage.context import Write
from reservoir.storage.queue import keys
from reservoir.storage.queue.keys import KnownKey

Outcomes = list[list[Receipt] | ReservoirError]

_ROWS_PER_STATEMENT = 128


def append(
    write: Write, batches: Sequence[Batch], allowance: admission.Allowance | None = None
) -> Outcomes:
    """Each batch gets its receipts or its own refusal, as if it had come alone."""
    write.relatch()
    if write.db.peers.refused(write.now):  # only `_one_by_one` withdraws a recent refusal
        return _one_by_one(write, batches, allowance)
    rows: list[NewRow] = []
    sizes: list[int] = []
    for batch in batches:
        if batch.keys:
            return _one_by_one(write, batches, allowance)
        rows += batch.rows
        sizes += batch.sizes
    # The usual case. If all of them fit together, each would have fitted in its turn.
    if not sizes or _refusal(write, sizes):
        return _one_by_one(write, batches, allowance)
    first_seq = write.ledger.next_seq
    _add_to_totals(write, sizes)
    if len(rows) == len(batches) == 1:  # a shortcut for one caller with one event
        shared = (first_seq, write.commit_id, write.wall_time, write.now)
        write.db.execute(_insert_sql(1), shared + rows[0])
        return [[Receipt(first_seq, sizes[0], False)]]
    _insert(write, first_seq, rows)
    receipts = map(Receipt, count(first_seq), sizes, repeat(False))
    return [list(islice(receipts, len(batch.rows))) for batch in batches]


def _one_by_one(
    write: Write, batches: Sequence[Batch], allowance: admission.Allowance | None
) -> Outcomes:
    first_seq = write.ledger.next_seq
    known = keys.find(write, batches)
    admitted: list[NewRow] = []
    admitted_keys: list[KnownKey] = []
    outcomes: Outcomes = []
    for batch in batches:
        try:
            rows, receipts, new_keys = _without_duplicates(batch, known, write.ledger.next_seq)
        except InvalidEvent as conflict:
            # Its traceback would keep this frame, and so every body in the group, alive.
            outcomes.append(conflict.with_traceback(None))
            continue
        sizes = [row[0] for row in rows] if batch.keys else batch.sizes
        refusal = _refusal(write, sizes, allowance) if sizes else None
        _share_refusals(write, sizes if refusal and refusal.retryable else [])
        if refusal:
            admission.latch(write.settings.limits, write.ledger, refusal)
            outcomes.append(refusal)
            continue
        _add_to_totals(write, sizes)
        write.duplicates += len(receipts) - len(rows)
        known.update(new_keys)
        admitted_keys += new_keys.values()
        admitted += rows
        outcomes.append(receipts)
    _insert(write, first_seq, admitted)
    keys.remember(write, admitted_keys)
    return outcomes


def _refusal(
    write: Write, sizes: list[int], allowance: admission.Allowance | None = None
) -> ReservoirError | None:
    limits, ledger = write.settings.limits, write.ledger
    rows, size = len(sizes), sum(sizes)
    refusal = admission.oversize(limits, sizes) or admission.refusal(
        limits, ledger, write.free_after_admitted(), rows, size
    )
    if refusal and allowance and refusal.reason != "event_too_large":
        return None if allowance.take(limits, ledger, rows, size) else refusal
    return refusal


def _share_refusals(write: Write, refused_sizes: list[int]) -> None:
    """Tell the other handles what has just been refused for want of room, if anything has.

    They report it in their posture. If an earlier refused request would now fit, it is forgotten
    first, before usage can rise again.
    """
    peers, rows, size = write.db.peers, len(refused_sizes), sum(refused_sizes)
    earlier_rows, earlier_size = peers.refused(write.now) or (0, 0)
    if earlier_rows > rows or earlier_size > size:
        limits, free = write.settings.limits, write.free_after_admitted()
        if not admission.refusal(limits, write.ledger, free, earlier_rows, earlier_size):
            peers.forget_refusals()
    if rows:
        peers.note_refusal(write.now, rows, size)


def _add_to_totals(write: Write, sizes: list[int]) -> None:
    rows, size = len(sizes), sum(sizes)
    write.ledger.next_seq += rows
    write.ledger.pending_rows += rows
    write.ledger.pending_bytes += size
    write.accepted += rows
    write.disk_admitted += admission.disk_cost(size)


def _without_duplicates(
    batch: Batch, known: dict[str, KnownKey], next_seq: int
) -> tuple[list[NewRow], list[Receipt], dict[str, KnownKey]]:
    """The rows that are new, a receipt for every row, and the keys to remember."""
    if not batch.keys:
        return batch.rows, list(map(Receipt, count(next_seq), batch.sizes, repeat(False))), {}
    rows: list[NewRow] = []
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


def _insert(write: Write, first_seq: int, rows: list[NewRow]) -> None:
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        part = rows[start : start + _ROWS_PER_STATEMENT]
        shared = (first_seq + start, write.commit_id, write.wall_time, write.now)
        write.db.execute(_insert_sql(len(part)), (*shared, *chain.from_iterable(part)))


@cache
def _insert_sql(rows: int) -> str:
    """Many rows in one statement, since each statement gives up the GIL and must win it back.

    With OR FAIL, SQLite keeps no journal for undoing just this statement.
    """
    values = ",".join(f"(?1+{offset},?2,?3,?4,?,?,?,?,?)" for offset in range(rows))
    return f"""INSERT OR FAIL INTO reservoir_events
        (seq, commit_id, accepted_at, since, size, key, content_type, headers, body)
        VALUES {values}"""
