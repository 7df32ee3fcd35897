"""Leasing a stream's oldest due events to a consumer."""

import secrets
from collections.abc import Iterable
from functools import partial
from itertools import groupby, islice, takewhile
from operator import itemgetter
from typing import NamedTuple

from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event
from reservoir.model.limits import MAX_INTEGER
from reservoir.model.usage import Usage
from reservoir.storage.context import STEP_ROWS_WHEN_FULL, Write
from reservoir.storage.queue import backlog, damage, event_rows, transitions
from reservoir.storage.queue.event_rows import COMMIT_ID, DUE_AT, SEQ, SIZE, EventRow
from reservoir.storage.space import last_pages
from reservoir.storage.sqlite.schema import on

_ENDED = """SELECT seq FROM reservoir_states WHERE due_at > 0 AND due_at <= +?
ORDER BY due_at LIMIT +?"""


class Wanted(NamedTuple):
    """The arguments of a claim."""

    stream: str
    limit: int
    lease_seconds: float
    max_bytes: int
    ordered: bool
    after: int


def claim(write: Write, wanted: Wanted) -> list[Event]:
    stream = write.books.stream(wanted.stream)
    if wanted.after and (wanted.ordered or write.settings.owner is not None):
        raise InvalidRequest("an ordered claim skips nothing, so it cannot take `after`")
    if stream.terms.delivery_paused_at:
        return []
    token = secrets.randbelow(MAX_INTEGER) + 1
    set_aside = 0
    while stream.pending_rows and wanted.limit and set_aside < write.step_rows:
        rows, with_fresh = _choose(write, stream, wanted)
        events, damaged = event_rows.as_events(write, stream, rows, token)
        if damaged:
            damage.set_aside(write, stream, damaged)
            set_aside += len(damaged)
            continue
        if not rows:
            break
        lease = partial(_lease, write, stream, rows, token, write.now + wanted.lease_seconds)
        if last_pages.claim_if_it_fits(write, stream, events, lease):
            if with_fresh:
                transitions.no_longer_fresh(write, stream, wanted.after, rows[-1][SEQ])
            return events
        wanted = wanted._replace(limit=len(rows) // 2)
    return []


def _lease(write: Write, stream: Usage, rows: list[EventRow], token: int, due_at: float) -> None:
    if transitions.claim(write, stream, rows, token, due_at) != len(rows):
        raise damage.out_of_order(stream)


def _choose(write: Write, stream: Usage, wanted: Wanted) -> tuple[list[EventRow], bool]:
    """The rows to claim, and whether fresh events were among the candidates."""
    _, limit, _, max_bytes, ordered, after = wanted
    is_outbox = write.settings.owner is not None
    only_oldest = last_pages.is_on_last_pages(write)
    query = backlog.UNSETTLED if ordered or is_outbox or only_oldest else backlog.DUE
    if write.disk_is_full:
        limit = min(limit, last_pages.largest_claim(write))
        if query is backlog.DUE and last_pages.fresh_must_wait(write, stream):
            query = backlog.DUE_AGAIN
    release_due(write, stream, limit)
    with backlog.scan(write, stream, query, 0 if only_oldest else after) as found:
        if is_outbox:
            return _whole_commits(write, found, limit, max_bytes), query.with_fresh
        if ordered:
            found = takewhile(lambda row: row[DUE_AT] <= write.now, found)
        elif only_oldest:
            oldest = islice(found, STEP_ROWS_WHEN_FULL)
            found = (row for row in oldest if row[DUE_AT] <= write.now and row[SEQ] > after)
        return backlog.take(found, limit, max_bytes), query.with_fresh


def release_due(write: Write, stream: Usage, at_least: int = 0) -> bool:
    """Make claimable the events whose lease or delay has ended. True if more may be left."""
    if not stream.pending_rows:
        return False
    if last_pages.is_on_last_pages(write):
        return False  # there is no room for the change, so `claim` compares the times itself
    limit = max(at_least, write.step_rows)
    ended = write.db.table("seq", on(stream, _ENDED), (write.now, limit))
    return transitions.apply(write, stream, transitions.FALL_DUE, [s for (s,) in ended]) == limit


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
