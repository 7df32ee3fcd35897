"""Ending what nobody kept alive. It needs no object, so it goes on while the bucket is down."""

from collections.abc import Callable

from ars_adapter.account import Account
from ars_adapter.nouns import leases, runs, sessions
from ars_adapter.tables import LEASES, RUNS, SESSIONS, Row, Table, select
from ars_adapter.writing import Write

PROVENANCE = {"actor": "ars-alarm"}

_EVENTS_PER_COMMIT = 200
_ITS_SESSION = "(SELECT status FROM sessions WHERE sessions.id = runs.session_id)"

_DUE: tuple[tuple[Table, str, Callable[[Write, Row], None]], ...] = (
    (SESSIONS, "status = 'open' AND deadline_ms <= ?", sessions.lose),
    (LEASES, "status = 'active' AND deadline_ms <= ?", leases.expire),
    (
        RUNS,
        f"""status = 'running' AND ({_ITS_SESSION} = 'lost'
            OR deadline_ms <= ? AND {_ITS_SESSION} IS NOT 'open')""",
        runs.lose,
    ),
)


def watch_admission(account: Account) -> None:
    """Stop the lease clock if writes would be refused, whether or not one has been tried."""
    clock = account.lease_clock
    if account.reservoir.snapshot().admitting:
        clock.admitting_at_ms = account.now_ms()
    else:
        clock.pause(clock.admitting_at_ms)
    account.save_pause()


def resume_if_admitting(account: Account) -> bool:
    """Only for after the mirror has caught up: a nearly full outbox admits, yet refuses most."""
    clock = account.lease_clock
    if clock.refused_since_ms is None or not account.reservoir.snapshot().admitting:
        return False
    with account.write(PROVENANCE, draining=True) as write:
        clock.record_resumption(write)
    clock.resumed(write.now_ms)
    return True


def expire(account: Account) -> int:
    return sum(_end_all(account, *due) for due in _DUE)


def _end_all(account: Account, table: Table, due: str, end: Callable[[Write, Row], None]) -> int:
    clock, chosen, count = account.lease_clock, f"WHERE {due} LIMIT 100", 0
    while True:
        with account.reservoir.read() as db:
            now_ms = account.now_ms()
            if not select(db, table, chosen, now_ms - clock.paused_ms(db, now_ms)):
                return count
        with account.write(PROVENANCE, draining=True) as write:
            # Chosen again, because a heartbeat may have come in between.
            for row in select(write.tx, table, chosen, clock.now_ms(write)):
                end(write, row)
                count += 1
                if len(write.events) >= _EVENTS_PER_COMMIT:
                    break
