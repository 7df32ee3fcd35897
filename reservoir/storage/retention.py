"""What age and the caps remove, in bounded steps. Each step returns whether more is due."""

import math

from reservoir.limits import MIB, lifetime
from reservoir.storage import backlog, transitions
from reservoir.storage.ledger import DEAD_LETTER, DELIVERED, PENDING
from reservoir.storage.work import STEP_ROWS, Write

STEP_BYTES = 8 * MIB

_EXPIRED = "expired: it was pending for longer than the retention allows"


def keeps_delivered(write: Write) -> bool:
    retention = write.settings.retention
    return (
        0 not in (retention.delivered, retention.max_delivered_bytes) and not write.under_pressure()
    )


def prune_delivered(write: Write) -> bool:
    age = lifetime(write.settings.retention.delivered) if keeps_delivered(write) else 0
    seqs, more = _oldest(write, DELIVERED, write.now - age, _excess_delivered_bytes(write))
    transitions.apply(write, transitions.PRUNE, seqs)
    return more


def enforce_delivered_cap(write: Write, acknowledged: int) -> None:
    """Acks pay for their own pruning, so that no consumer can outrun maintenance."""
    while acknowledged > 0 and (excess := _excess_delivered_bytes(write)):
        seqs, _ = _oldest(write, DELIVERED, -math.inf, excess, acknowledged + 1)
        acknowledged -= transitions.apply(write, transitions.PRUNE, seqs) or acknowledged


def purge_old_dead_letters(write: Write) -> bool:
    if (age := write.settings.retention.dead_letter) is None:
        return False
    seqs, more = _oldest(write, DEAD_LETTER, write.now - lifetime(age))
    transitions.apply(write, transitions.PURGE, seqs)
    return more


def expire_pending(write: Write) -> bool:
    # On a full disk, expiry would use up the pages that draining needs, and free none.
    if (age := write.settings.retention.pending) is None or write.is_short:
        return False
    cutoff = write.now - lifetime(age)
    fresh = [seq for seq, since in backlog.oldest_fresh(write, write.step_rows) if since <= cutoff]
    if fresh:
        transitions.touch(write, fresh)
        write.ledger.fresh_seq = fresh[-1] + 1
    seqs, more = _oldest(write, PENDING, cutoff)
    transitions.apply(write, transitions.EXPIRE, seqs, error=_EXPIRED)
    return more


def _excess_delivered_bytes(write: Write) -> int:
    cap = write.settings.retention.max_delivered_bytes
    return 0 if cap is None else max(write.ledger.delivered_bytes - cap, 0)


def _oldest(
    write: Write, state: int, cutoff: float, excess_bytes: int = 0, limit: int = STEP_ROWS
) -> tuple[list[int], bool]:
    """One step's worth of those as old as the cutoff, and of as many as make up the excess."""
    limit = min(limit, write.step_rows)
    oldest = write.db.table(
        "seq, size, since <= ?4",
        """SELECT seq, size, since FROM reservoir_states
        WHERE state = +?1 AND since <= +?2 ORDER BY since LIMIT +?3""",
        (state, math.inf if excess_bytes else cutoff, limit, cutoff),
    )
    seqs: list[int] = []
    taken_bytes = 0
    for seq, size, is_old in oldest:
        if not is_old and taken_bytes >= excess_bytes:
            return seqs, False
        if taken_bytes >= STEP_BYTES:
            return seqs, True
        seqs.append(seq)
        taken_bytes += size
    return seqs, len(seqs) == limit
