"""Admit events and insert them. The check, the rows and the ledger share one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import count, islice, repeat

from reservoir.model import admission
from reservoir.model.batches import Batch, Key, NewRow
from reservoir.model.errors import InvalidEvent, InvalidRequest, ReservoirError
from reservoir.model.events import Receipt
from reservoir.model.usage import PENDING, Usage
from reservoir.storage.context import Write
from reservoir.storage.ledger.books import no_such_stream
from reservoir.storage.queue import event_rows, keys
from reservoir.storage.queue.keys import KnownKey

Outcomes = list[list[Receipt] | ReservoirError]
Family = list[Usage]
"""The stream that is appended to, and then its copies."""


def append(
    write: Write, batches: Sequence[Batch], allowance: admission.Allowance | None = None
) -> Outcomes:
    """Each batch gets its receipts or its own refusal, as if it had come alone."""
    write.relatch_disk()
    if len(batches) == 1 or len({batch.stream for batch in batches}) == 1:
        return _append_to(write, batches[0].stream, batches, allowance)
    by_stream: defaultdict[str, list[Batch]] = defaultdict(list)
    for batch in batches:
        by_stream[batch.stream].append(batch)
    outcomes = {n: iter(_append_to(write, n, own, allowance)) for n, own in by_stream.items()}
    return [next(outcomes[batch.stream]) for batch in batches]


def latch(write: Write, refusal: ReservoirError) -> None:
    if stream := write.books.streams.get(refusal.stream or ""):
        admission.latch(stream, refusal.reason)


def _append_to(
    write: Write, name: str, batches: Sequence[Batch], allowance: admission.Allowance | None
) -> Outcomes:
    stream = write.books.streams.get(name)
    if stream is None or stream.terms.own.copy_of:
        error = _is_a_copy(stream) if stream else no_such_stream(name)
        return [copy(error) for _ in batches]
    family = write.books.family(stream)
    for member in family:
        admission.relatch(member)
    first_seq = write.ledger.next_seq
    rows: list[NewRow] = []
    sizes: list[int] = []
    new_keys: dict[str, KnownKey] = {}
    repeats_a_key = False
    for batch in batches:
        for at, key in batch.keys.items():
            repeats_a_key |= key.name in new_keys
            new_keys[key.name] = _placed(key, first_seq + len(rows) + at, batch.sizes[at])
        rows += batch.rows
        sizes += batch.sizes
    known = keys.find(write, stream, list(new_keys))
    was_refusing = write.db.peers.refused(stream.number, write.now)  # `_one_by_one` withdraws that
    if known or repeats_a_key or was_refusing or not sizes or _refusal(write, family, sizes):
        return _one_by_one(write, family, batches, known, allowance)
    # The usual case: none is a duplicate. They fit together, so each would have fitted in its turn.
    _add_to_totals(write, family, sizes)
    _store(write, family, rows, list(new_keys.values()))
    if len(rows) == len(batches) == 1:  # a shortcut for one caller with one event
        return [[Receipt(first_seq, sizes[0], False)]]
    receipts = map(Receipt, count(first_seq), sizes, repeat(False))
    return [list(islice(receipts, len(batch.rows))) for batch in batches]


def _one_by_one(
    write: Write,
    family: Family,
    batches: Sequence[Batch],
    known: dict[str, KnownKey],
    allowance: admission.Allowance | None,
) -> Outcomes:
    admitted: list[NewRow] = []
    admitted_keys: list[KnownKey] = []
    outcomes: Outcomes = []
    duplicates = 0
    for batch in batches:
        next_seq = write.ledger.next_seq + len(admitted)
        try:
            rows, receipts, new_keys = _without_duplicates(batch, known, next_seq)
        except InvalidEvent as conflict:
            # Its traceback would keep this frame, and so every body in the group, alive.
            outcomes.append(conflict.with_traceback(None))
            continue
        sizes = [row[0] for row in rows] if batch.keys else batch.sizes
        refusal = _refusal(write, family, sizes, allowance) if sizes else None
        _share_refusals(write, family, sizes if refusal and refusal.retryable else [])
        if refusal:
            latch(write, refusal)
            outcomes.append(refusal)
            continue
        if sizes:
            _add_to_totals(write, family, sizes)
        duplicates += len(receipts) - len(rows)
        known.update(new_keys)
        admitted_keys += new_keys.values()
        admitted += rows
        outcomes.append(receipts)
    if duplicates:
        write.counts.append((family[0].name, "events_duplicate", duplicates))
    if admitted:
        _store(write, family, admitted, admitted_keys)
    return outcomes


def _refusal(
    write: Write, family: Family, sizes: list[int], allowance: admission.Allowance | None = None
) -> ReservoirError | None:
    rows, size = len(sizes), sum(sizes)
    refusal = admission.oversize(family[0].terms, sizes) or admission.refusal(
        family, write.ledger, write.free_after_admitted(), rows, size
    )
    if refusal and allowance and refusal.reason != "event_too_large":
        return None if allowance.take(family, rows, size) else refusal
    return refusal


def _share_refusals(write: Write, family: Family, refused_sizes: list[int]) -> None:
    """Tell the other handles what has just been refused for want of room, if anything has.

    They report it in their posture. If an earlier refused request would now fit, it is forgotten
    first, before usage can rise again.
    """
    peers, number = write.db.peers, family[0].number
    rows, size = len(refused_sizes), sum(refused_sizes)
    earlier_rows, earlier_size = peers.refused(number, write.now) or (0, 0)
    if earlier_rows > rows or earlier_size > size:
        free = write.free_after_admitted()
        if not admission.refusal(family, write.ledger, free, earlier_rows, earlier_size):
            peers.forget_refusals(number)
    if rows:
        peers.note_refusal(number, write.now, rows, size)


def _add_to_totals(write: Write, family: Family, sizes: list[int]) -> None:
    rows, size = len(sizes), sum(sizes)
    for stream in family:
        stream.add(PENDING, rows, size)
    write.disk_admitted += admission.disk_cost(rows, size, len(family))


def _store(write: Write, family: Family, rows: list[NewRow], new_keys: list[KnownKey]) -> None:
    """The stream's own events take the next seqs, as their receipts say. Each copy's follow."""
    write.has_accepted = True
    for at, stream in enumerate(family):
        event_rows.insert(write, stream, write.ledger.next_seq, rows)
        write.ledger.next_seq += len(rows)
        stream.total_accepted += len(rows)
        write.counts.append((stream.name, "events_accepted", len(rows)))
        if new_keys:
            keys.remember(write, stream, new_keys, seqs_later_by=at * len(rows))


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
            if key.digest not in ("", first.digest):  # a door's key has none, and fits any body
                raise InvalidEvent(
                    "idempotency_conflict",
                    f"this key was used for another body, at seq {first.first_seq}",
                )
            receipts += map(Receipt, count(first.first_seq), [first.size, *sizes[1:]], repeat(True))
            continue
        seq = next_seq + len(rows)
        if key:
            new_keys[key.name] = _placed(key, seq, sizes[0])
        rows += batch.rows[covered]
        receipts += map(Receipt, count(seq), sizes, repeat(False))
    return rows, receipts, new_keys


def _placed(key: Key, seq: int, size: int) -> KnownKey:
    """The key as it is remembered, if the first event that it covers has that seq and size."""
    return KnownKey(key.name, key.digest, seq, seq + key.events - 1, size)


def _is_a_copy(stream: Usage) -> ReservoirError:
    original = stream.terms.own.copy_of
    return InvalidRequest(f"{stream.name} is a copy of {original}; append to {original} instead")
