"""Removes or expires events past their age or cap, in steps. Each returns whether more is due.

Busy consumers could add delivered events and dead letters faster than maintenance removes them. So
a call that adds some also removes at least as many, if that many are due.
"""

import math

from reservoir.model.limits import MIB, lifetime
from reservoir.storage.context import STEP_ROWS, Write
from reservoir.storage.queue import backlog, transitions
from reservoir.storage.queue.ledger import DEAD_LETTER, DELIVERED, PENDING
from reservoir.storage.queue.transitions import Transition

STEP_BYTES = 8 * MIB
# Up to this many rows are left for maintenance, which spares a quiet reservoir's callers the work.
FEW_ROWS = 128

_EXPIRED = "expired: it was pending for longer than the retention allows"


def keeps_delivered(write: Write) -> bool:
    retention = write.settings.retention
    return (
        0 not in (retention.delivered, retention.max_delivered_bytes) and not write.under_pressure()
    )


def prune_delivered(write: Write) -> bool:
    age = lifetime(write.settings.retention.delivered) if keeps_delivered(write) else 0
    seqs, more = _oldest(write, DELIVERED, write.now - age, _excess_delivered(write))
    transitions.apply(write, transitions.PRUNE, seqs)
    return more


def prune_after_ack(write: Write, acknowledged: int) -> None:
    """Keep delivered events within their age and their cap, at a cost in step with the ack's."""
    if not acknowledged or not keeps_delivered(write):
        return
    cutoff = write.now - lifetime(write.settings.retention.delivered)
    if write.ledger.delivered_rows > FEW_ROWS and write.bookmarks.delivered_since <= cutoff:
        since = _remove_old(write, DELIVERED, transitions.PRUNE, cutoff, acknowledged)
        write.bookmarks.delivered_since = since
    budget = acknowledged + STEP_ROWS
    while budget > 0 and any(excess := _excess_delivered(write)):
        # Removing about as many as were just acknowledged is usually enough, so try that first.
        limit = min(budget, acknowledged + 1 if budget > STEP_ROWS else STEP_ROWS)
        seqs, _ = _oldest(write, DELIVERED, -math.inf, excess, limit)
        budget -= transitions.apply(write, transitions.PRUNE, seqs) or budget
    if any(_excess_delivered(write)):
        # Making room for one large event could mean deleting a million tiny ones. Delete the events
        # that were just acknowledged instead.
        newest = "SELECT seq FROM reservoir_states WHERE state = +? ORDER BY since DESC LIMIT +?"
        rows = write.db.table("seq", newest, (DELIVERED, acknowledged))
        transitions.apply(write, transitions.PRUNE, [seq for (seq,) in rows])


def purge_before_setting_aside(write: Write, arriving: int) -> None:
    cutoff = write.now - lifetime(write.settings.retention.dead_letter)
    is_due = cutoff > -math.inf and write.bookmarks.dead_letter_since <= cutoff
    if is_due and write.ledger.dead_letter_rows > FEW_ROWS and not write.disk_is_full:
        since = _remove_old(write, DEAD_LETTER, transitions.PURGE, cutoff, arriving)
        write.bookmarks.dead_letter_since = since


def purge_old_dead_letters(write: Write) -> bool:
    if (age := write.settings.retention.dead_letter) is None:
        return False
    seqs, more = _oldest(write, DEAD_LETTER, write.now - lifetime(age))
    transitions.apply(write, transitions.PURGE, seqs)
    return more


def expire_pending(write: Write) -> bool:
    # On a full disk, expiry would use up the pages that draining needs, and free none.
    if (age := write.settings.retention.pending) is None or write.disk_is_full:
        return False
    cutoff = write.now - lifetime(age)
    fresh = [seq for seq, since in backlog.oldest_fresh(write, write.step_rows) if since <= cutoff]
    transitions.touch_oldest(write, fresh)
    seqs, more = _oldest(write, PENDING, cutoff)
    transitions.apply(write, transitions.EXPIRE, seqs, error=_EXPIRED)
    return more


def _excess_delivered(write: Write) -> tuple[int, int]:
    """The bytes and rows over `max_delivered_bytes`. It caps rows too, or empty events pile up."""
    ledger, cap = write.ledger, write.settings.retention.max_delivered_bytes
    if cap is None:
        return 0, 0
    return max(ledger.delivered_bytes - cap, 0), max(ledger.delivered_rows - cap, 0)


def _remove_old(write: Write, state: int, removal: Transition, cutoff: float, added: int) -> float:
    """Remove up to twice as many as were added, to catch up. Returns the oldest `since` left."""
    budget, more = 2 * added, True
    while budget > 0 and more:
        seqs, more = _oldest(write, state, cutoff, limit=budget)
        budget -= transitions.apply(write, removal, seqs)
    oldest = "SELECT coalesce(min(since), ?) FROM reservoir_states WHERE state = ?"
    return float(write.db.value(oldest, (write.now, state)))


def _oldest(
    write: Write,
    state: int,
    cutoff: float,
    excess: tuple[int, int] = (0, 0),
    limit: int = STEP_ROWS,
) -> tuple[list[int], bool]:
    """The oldest seqs in a state that should go in this step, and whether more should.

    An event should go if it is as old as the cutoff, or while the excess is not yet made up.
    """
    limit = min(limit, write.step_rows)
    excess_bytes, excess_rows = excess
    oldest = write.db.table(
        "seq, size, since <= ?4",
        """SELECT seq, size, since FROM reservoir_states
        WHERE state = +?1 AND since <= +?2 ORDER BY since LIMIT +?3""",
        (state, math.inf if any(excess) else cutoff, limit, cutoff),
    )
    seqs: list[int] = []
    taken_bytes = 0
    for seq, size, is_old in oldest:
        if not is_old and taken_bytes >= excess_bytes and len(seqs) >= excess_rows:
            return seqs, False
        if taken_bytes >= STEP_BYTES:
            return seqs, True
        seqs.append(seq)
        taken_bytes += size
    return seqs, len(seqs) == limit
