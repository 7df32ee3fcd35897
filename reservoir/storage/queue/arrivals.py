"""Stores events that have been accepted once already: those that are replayed or imported.

Unlike an append, an arrival goes to its own stream alone, even if that is a copy or has copies. Its
key never makes it a duplicate, and a pause does not keep it out. The quotas and the disk do.
"""

from collections.abc import Sequence
from typing import NamedTuple

from reservoir.model import admission, batches
from reservoir.model.batches import Key, NewRow
from reservoir.model.errors import ReservoirError
from reservoir.model.usage import DEAD_LETTER, DELIVERED, PENDING, Usage
from reservoir.storage.context import Write
from reservoir.storage.ledger.books import no_such_stream
from reservoir.storage.queue import event_rows, keys, retention, search
from reservoir.storage.queue.keys import KnownKey
from reservoir.storage.space.headroom import pages_beyond_file
from reservoir.storage.sqlite.database import PAGE_BYTES
from reservoir.storage.sqlite.schema import on

_GIVE_STATE = f"""INSERT INTO reservoir_states
    (seq, state, size, since, due_at, attempts, lapses, held, error)
VALUES (?1, ?2, ?3, ?4, iif(?2 = {PENDING}, 0, NULL), ?5, 0, 0, ?6)"""


class Past(NamedTuple):
    """What an imported event keeps from the file that it was in."""

    id: str
    accepted_at: float
    state: int
    attempts: int
    error: str | None


class Arrival(NamedTuple):
    stream: str
    row: NewRow
    key: Key | None
    past: Past | None  # None if it is replayed, and so starts anew


def admit(write: Write, arrivals: Sequence[Arrival]) -> tuple[list[bool], ReservoirError | None]:
    """Stores them in order, until one is refused.

    Says of each before that one whether it was stored, or had an id that its stream knows.
    """
    write.relatch_disk()
    # Earlier steps may still be in the WAL alone, and the file has yet to grow by their pages.
    write.disk_admitted += pages_beyond_file(write.db) * PAGE_BYTES
    stored: list[bool] = []
    for arrival in arrivals:
        if not (stream := write.books.streams.get(arrival.stream)):
            return stored, no_such_stream(arrival.stream)
        past = arrival.past
        if past and _knows(write, stream, past.id):
            stored.append(False)
        elif refusal := _refusal(write, stream, past, arrival.row[0]):
            return stored, refusal
        else:
            _store(write, stream, arrival)
            stored.append(True)
    return stored, None


def _knows(write: Write, stream: Usage, id: str) -> bool:
    return bool(keys.imported_as(write, stream, id) or search.with_id(write, stream, id))


def _refusal(write: Write, stream: Usage, past: Past | None, size: int) -> ReservoirError | None:
    if too_large := admission.oversize(stream.terms, [size]):
        return too_large
    state, free = past.state if past else PENDING, write.free_after_admitted()
    if state == PENDING:
        admission.relatch(stream)
        refusal = admission.refusal([stream], write.ledger, free, 1, size, heeds_pause=False)
        return refusal or (None if past else admission.crowds_out_senders(stream, size))
    if state == DEAD_LETTER and (full := admission.past_dead_letters(stream, 1, size)):
        return full
    return admission.disk_refusal(
        stream.terms.limits, write.ledger, free, admission.disk_cost(1, size)
    )


def _store(write: Write, stream: Usage, arrival: Arrival) -> None:
    _, row, key, past = arrival
    state, size, first_seq = past.state if past else PENDING, row[0], write.ledger.next_seq
    # An imported id is remembered as a key is, and no two keys can begin at one seq. So an event
    # that has both leaves a seq unused, at which its id begins.
    seq = first_seq + bool(past and key)
    write.ledger.next_seq = seq + 1
    event_rows.insert(write, stream, seq, [row], past.accepted_at if past else None)
    if past and (state != PENDING or past.attempts or past.error):
        values = (seq, state, size, write.now, past.attempts, past.error)
        write.db.execute(on(stream, _GIVE_STATE), values)
    stream.add(state, 1, size)
    write.disk_admitted += admission.disk_cost(1, size)

    known = [KnownKey(batches.id_name(past.id), "", first_seq, seq, size)] if past else []
    if key:
        # An imported key goes on catching its sender's retries, unless another event has it.
        is_first = past and not keys.find(write, stream, [key.name])
        name = key.name if is_first else keys.further(key.name, seq)
        known.append(KnownKey(name, key.digest, seq, seq, size))
    if known:
        keys.remember(write, stream, known, seqs_later_by=0)

    if state == DELIVERED:
        retention.prune_after_ack(write, stream, 1)
    else:
        stream.total_accepted += 1
        write.counts.append((stream.name, "events_accepted", 1))
