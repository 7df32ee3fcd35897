"""Ending sessions, leases and runs that are past their deadlines, even while the bucket is down."""

from collections.abc import Callable
from functools import partial

from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.queries import scalar, select
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.tables import LEASES, RUNS, SESSIONS, Row, Table
from ars_adapter.nouns import leases, runs, sessions
from ars_adapter.nouns.noun import milliseconds

PROVENANCE = {"actor": "ars-alarm"}

_EVENTS_PER_COMMIT = 200
_CLOCK_SLACK_MS = 5_000
_ITS_SESSION = "(SELECT status FROM sessions WHERE sessions.id = runs.session_id)"

_DUE: tuple[tuple[Table, str, Callable[[RowWrite, Row], None]], ...] = (
    (SESSIONS, "status = 'open' AND deadline_ms <= ?", sessions.lose),
    (LEASES, "status = 'active' AND deadline_ms <= ?", leases.expire),
    (
        RUNS,
        f"""status = 'running' AND ({_ITS_SESSION} = 'lost'
            OR deadline_ms <= ? AND {_ITS_SESSION} IS NOT 'open')""",
        runs.lose,
    ),
)
_NEXT_DEADLINE = f"""SELECT min(deadline_ms) FROM (
    SELECT deadline_ms FROM sessions WHERE status = 'open'
    UNION ALL SELECT deadline_ms FROM leases WHERE status = 'active'
    UNION ALL SELECT iif({_ITS_SESSION} = 'lost', 0, deadline_ms) FROM runs
        WHERE status = 'running' AND {_ITS_SESSION} IS NOT 'open')"""
_WHILE_PAUSED_SECONDS = 1.0


def next_due_seconds(account: Account) -> float | None:
    """How long until `expire` can have work: 0 if it has some now, None if nothing can expire.

    A write may bring that time forward, so ask again after one.
    """
    clock = account.lease_clock
    with account.reservoir.read() as db:
        if "fenced" in schema_meta.read(db) or (deadline_ms := scalar(db, _NEXT_DEADLINE)) is None:
            return None
        seconds: float = (deadline_ms - clock.now_ms(db)) / 1000
    if seconds > 0 and clock.is_paused:
        # The clock stands still, so a caller would otherwise spin on a deadline that is very near.
        return max(seconds, _WHILE_PAUSED_SECONDS)
    return max(seconds, 0.0)


def watch_admission(account: Account) -> None:
    """Stop the lease clock if writes would be refused, whether or not one has been tried."""
    clock = account.lease_clock
    if account.reservoir.snapshot().admitting:
        clock.saw_admission()
    else:
        clock.pause(since_last_admission=True)
    account.save_pause()


def resume_if_admitting(account: Account) -> bool:
    """Restart the lease clock if writes are admitted again.

    Call it after mirroring: a nearly full outbox counts as admitting, yet refuses most writes.
    """
    if not account.lease_clock.is_paused or not account.reservoir.snapshot().admitting:
        return False
    _record_clock(account, admitted=True)
    return True


def expire(account: Account) -> int:
    with account.reservoir.read() as db:
        if scalar(db, _NEXT_DEADLINE) is None:
            return 0
        has_jumped = account.lease_clock.has_unrecorded_jump(db)
    if has_jumped:  # A reboot or a restore would otherwise take the jump for time that has passed.
        _record_clock(account, admitted=False)
    _pull_in_deadlines(account)
    return sum(_apply(account, *due) for due in _DUE)


def _record_clock(account: Account, *, admitted: bool) -> None:
    with account.write(PROVENANCE, draining=True) as write:
        committed = account.lease_clock.record(write, admitted=admitted)
    committed()


def _pull_in_deadlines(account: Account) -> None:
    """After a restore on a machine that is a day behind, nothing may last a day longer."""
    timeout_ms = milliseconds(account.settings.session_timeout_seconds)

    def restart(table: Table, write: RowWrite, row: Row) -> None:
        deadline_ms = account.lease_clock.now_ms(write) + row.get("ttl_ms", timeout_ms)
        write.put(table, {"deadline_ms": deadline_ms}, over=row)

    for table, status, term in ((SESSIONS, "open", timeout_ms), (LEASES, "active", "ttl_ms")):
        too_far = f"status = '{status}' AND deadline_ms > ? + {term} + {_CLOCK_SLACK_MS}"
        _apply(account, table, too_far, partial(restart, table))


def _apply(
    account: Account, table: Table, due: str, change: Callable[[RowWrite, Row], None]
) -> int:
    """Change each row that is due, in small commits. The `?` in `due` is the lease clock's time."""
    clock, chosen, count = account.lease_clock, f"WHERE {due} LIMIT 100", 0
    while True:
        with account.reservoir.read() as db:
            if not select(db, table, chosen, clock.now_ms(db)):
                return count
        with account.write(PROVENANCE, draining=True) as write:
            # The rows are selected again, because a heartbeat may have come in between.
            for row in select(write.tx, table, chosen, clock.now_ms(write)):
                change(write, row)
                count += 1
                if len(write.events) >= _EVENTS_PER_COMMIT:
                    break
