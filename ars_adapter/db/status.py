"""What a store reports about itself."""

from dataclasses import asdict, dataclass
from typing import Any

from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.queries import resident_totals
from ars_adapter.db.snapshot_index import overdue_seconds, recorded
from ars_adapter.model.tables import ROTATING
from reservoir import Snapshot


@dataclass(frozen=True, kw_only=True)
class ArsStatus:
    """A store's figures, read from its file alone at a fixed cost. Times are Unix seconds."""

    account: str
    epoch: int  # 0 until the first pass with something to mirror
    fenced: str | None  # why the store takes no writes
    watermark: int  # the seq of the last change that is in the object store
    mirror_lag_events: int
    mirror_lag_seconds: float
    last_alarm_success_at: float | None
    last_full_snapshot_at: float | None
    snapshot_overdue_seconds: float  # 0 while nothing has changed since the last one
    last_verify_success_at: float | None
    # By table, the rows that count against the resident window: the log, and what has ended.
    resident_rows: dict[str, int]
    resident_bytes: dict[str, int]
    outbox: Snapshot

    def as_dict(self) -> dict[str, Any]:
        """The same figures as plain JSON values."""
        return asdict(self)


def status_of(account: Account, alarm_succeeded_at_ms: int | None) -> ArsStatus:
    with account.reservoir.read() as db:
        known, newest = schema_meta.read(db), max(recorded(db), default=None)
        overdue = overdue_seconds(db, account.now_ms(), account.settings.snapshot_interval_seconds)
        totals = {table.name: resident_totals(db, table) for table in ROTATING}
    outbox = account.reservoir.snapshot()
    alarm_ms = max(alarm_succeeded_at_ms or 0, known.get("alarm_succeeded_at_ms", 0))
    return ArsStatus(
        account=known["account"],
        epoch=known["epoch"],
        fenced=known.get("fenced"),
        watermark=known["watermark"],
        mirror_lag_events=outbox.pending_rows,
        mirror_lag_seconds=outbox.oldest_pending_seconds or 0.0,
        last_alarm_success_at=_seconds(alarm_ms),
        last_full_snapshot_at=_seconds(newest.taken_at_ms if newest else None),
        snapshot_overdue_seconds=overdue or 0.0,
        last_verify_success_at=_seconds(known.get("verify_succeeded_at_ms")),
        resident_rows={name: rows for name, (rows, _) in totals.items()},
        resident_bytes={name: size for name, (_, size) in totals.items()},
        outbox=outbox,
    )


def _seconds(milliseconds: int | None) -> float | None:
    return milliseconds / 1000 if milliseconds else None
