"""Leasing events to a consumer, and settling them by its token."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, takewhile
from operator import itemgetter

from reservoir.model.errors import InvalidRequest, LeaseLost, StorageFailed
from reservoir.model.events import Event
from reservoir.model.limits import MAX_INTEGER
from reservoir.storage.context import STEP_ROWS_WHEN_FULL, Write
from reservoir.storage.queue import backlog, retention, transitions
from reservoir.storage.queue.backlog import COMMIT_ID, DUE_AT, SEQ, SIZE, EventRow
from reservoir.storage.queue.transitions import Transition
from reservoir.storage.space import last_pages
from reservoir.storage.sqlite.database import as_json

SeqsByToken = Mapping[int, Sequence[int]]
"""Seqs by the token of their claim."""

_LOST = """
SELECT value AS seq FROM json_each(:seqs) LEFT JOIN reservoir_states AS s ON s.seq = value
WHERE token IS NOT :token
    AND (value >= :next_seq OR EXISTS (SELECT 1 FROM reservoir_events WHERE seq = value))"""


@dataclass(frozen=True)
class LeaseChange:
    """An ack, retry, dead-letter or extend. On a full disk, a large one is done in parts."""

    settle: Callable[[Write, SeqsByToken], int | StorageFailed]
    leases: SeqsByToken

    def __call__(self, write: Write) -> int | StorageFailed:
        return self.settle(write, self.leases)

    def is_large(self) -> bool:
        return _count(self.leases) > STEP_ROWS_WHEN_FULL

    def parts(self) -> Iterator["LeaseChange"]:
        for token, seqs in self.leases.items():
            for start in range(0, len(seqs), STEP_ROWS_WHEN_FULL):
                yield LeaseChange(self.settle, {token: seqs[start : start + STEP_ROWS_WHEN_FULL]})


def claim(
    write: Write, limit: int, lease_seconds: float, max_bytes: int, ordered: bool, after: int
) -> list[Event]:
    is_outbox = write.settings.owner is not None
    if after and (ordered or is_outbox):
        raise InvalidRequest("an ordered claim skips nothing, so it cannot take `after`")
    only_oldest = last_pages.is_on_last_pages(write)
    query = backlog.UNSETTLED if ordered or is_outbox or only_oldest else backlog.DUE
    if write.disk_is_full:
        # Claim no more than there are pages to record it in. Acks then free more.
        limit = min(
            limit,
            max(last_pages.room_for_states(write), last_pages.STATES_PER_PAGE),
            write.step_rows,
        )
        if query is backlog.DUE and last_pages.fresh_must_wait(write):
            query = backlog.DUE_AGAIN
    release_due(write, limit)
    with backlog.scan(write, query, 0 if only_oldest else after) as found:
        if is_outbox:
            rows = _whole_commits(write, found, limit, max_bytes)
        elif ordered:
            due = takewhile(lambda row: row[DUE_AT] <= write.now, found)
            rows = backlog.take(due, limit, max_bytes)
        elif only_oldest:
            oldest = islice(found, STEP_ROWS_WHEN_FULL)
            wanted = (row for row in oldest if row[DUE_AT] <= write.now and row[SEQ] > after)
            rows = backlog.take(wanted, limit, max_bytes)
        else:
            rows = backlog.take(found, limit, max_bytes)
    if not rows:
        return []

    token = secrets.randbelow(MAX_INTEGER) + 1
    fresh_after = after if query.with_fresh else None
    transitions.claim(write, rows, token, write.now + lease_seconds, fresh_after)
    return backlog.as_events(rows, token)


def release_due(write: Write, at_least: int = 0) -> bool:
    """Make claimable the events whose lease or delay has ended. True if more may be left."""
    if last_pages.is_on_last_pages(write):
        return False  # there is no room for the change, so `claim` compares the times itself
    limit = max(at_least, write.step_rows)
    ended = write.db.table(
        "seq",
        """SELECT seq FROM reservoir_states WHERE due_at > 0 AND due_at <= +?
        ORDER BY due_at LIMIT +?""",
        (write.now, limit),
    )
    return transitions.apply(write, transitions.FALL_DUE, [seq for (seq,) in ended]) == limit


def ack(write: Write, leases: SeqsByToken) -> int:
    keep = retention.keeps_delivered(write)
    before = write.ledger.pending_rows

    def account() -> None:
        write.acknowledged += (count := before - write.ledger.pending_rows)
        retention.prune_after_ack(write, count)

    try:
        count = _settle(write, transitions.ACK if keep else transitions.ACK_AND_FORGET, leases)
    except LeaseLost:
        account()  # the others are acknowledged all the same
        raise
    account()
    return count


def retry(write: Write, leases: SeqsByToken, delay_seconds: float, error: str | None) -> int:
    due_at = write.now + delay_seconds if delay_seconds else 0
    error = last_pages.fitted_error(write, error, _count(leases))
    return _settle(write, transitions.RETRY, leases, due_at=due_at, error=error)


def dead_letter(write: Write, leases: SeqsByToken, error: str | None) -> int | StorageFailed:
    """A full disk's refusal is returned. If raised, it would be retried with more headroom."""
    if write.settings.owner is not None:
        raise InvalidRequest("nothing is dead-lettered in an outbox: retry it, or acknowledge it")
    if refusal := last_pages.refuse_dead_letters(write, _count(leases)):
        return refusal
    retention.purge_before_setting_aside(write, _count(leases))
    error = last_pages.fitted_error(write, error, _count(leases))
    return _settle(write, transitions.SET_ASIDE, leases, error=error)


def extend(write: Write, leases: SeqsByToken, lease_seconds: float) -> int:
    return _settle(write, transitions.EXTEND, leases, due_at=write.now + lease_seconds)


def _count(leases: SeqsByToken) -> int:
    return sum(map(len, leases.values()))


def _settle(write: Write, transition: Transition, leases: SeqsByToken, **values: object) -> int:
    """Returns how many changed. Settling an event again under the same token is no error."""
    settled = 0
    lost: set[int] = set()
    for token, seqs in leases.items():
        moved = transitions.apply(write, transition, seqs, token=token, **values)
        if moved < len(seqs):
            params = {"seqs": as_json(seqs), "token": token, "next_seq": write.ledger.next_seq}
            lost.update(seq for (seq,) in write.db.table("seq", _LOST, params))
        settled += moved
    if lost:
        raise LeaseLost(lost)
    return settled


def _whole_commits(
    write: Write, rows: Iterable[EventRow], limit: int, max_bytes: int
) -> list[EventRow]:
    """An outbox is claimed in whole commits, so the last one may go past a limit."""
    taken: list[EventRow] = []
    for _, members in groupby(rows, itemgetter(COMMIT_ID)):
        commit = list(members)
        if any(row[DUE_AT] > write.now for row in commit):
            break
        taken += commit
        max_bytes -= sum(row[SIZE] for row in commit)
        if len(taken) >= limit or max_bytes <= 0:
            break
    return taken
