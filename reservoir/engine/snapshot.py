"""Builds a `Snapshot` from the ledger, a few index lookups and file sizes, without any scan."""

from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.files import size_of
from reservoir.model import admission
from reservoir.model.limits import resume_bytes
from reservoir.model.snapshot import Snapshot
from reservoir.storage.context import View
from reservoir.storage.queue import backlog, keys
from reservoir.storage.store import Store


def take(view: View, store: Store, posture: Posture, tally: Tally) -> Snapshot:
    ledger, limits = view.ledger, view.settings.limits
    available, total = store.headroom.disk()
    refusal = posture.refusal(view, available)
    oldest_seconds = backlog.oldest_pending_seconds(view)
    return Snapshot(
        admitting=refusal is None,
        limiting=refusal.reason if refusal else None,
        action=refusal.action if refusal else None,
        limits=limits,
        retention=view.settings.retention,
        owner=view.settings.owner,
        pending_rows=ledger.pending_rows,
        pending_bytes=ledger.pending_bytes,
        replaying_rows=ledger.replaying_rows,
        replaying_bytes=ledger.replaying_bytes,
        delivered_rows=ledger.delivered_rows,
        delivered_bytes=ledger.delivered_bytes,
        dead_letter_rows=ledger.dead_letter_rows,
        dead_letter_bytes=ledger.dead_letter_bytes,
        oldest_pending_at=None if oldest_seconds is None else view.wall_time - oldest_seconds,
        oldest_pending_seconds=oldest_seconds,
        rows_utilization=_share(ledger.pending_rows, limits.max_pending_rows),
        bytes_utilization=_share(ledger.pending_bytes, limits.max_pending_bytes),
        key_rows=ledger.key_rows,
        keys_shortened_to_seconds=keys.shortened_to_seconds(view),
        database_bytes=size_of(store.path),
        wal_bytes=size_of(store.headroom.wal),
        disk_available_bytes=available,
        disk_total_bytes=total,
        disk_utilization=None if available is None or not total else 1 - available / total,
        disk_evidence="unknown" if available is None else "known",
        disk_to_free_bytes=_to_free(view, store, available),
        headroom_intact=not ledger.headroom_spent,
        ledger_repairs=ledger.repairs,
        maintenance_age_seconds=store.peers.seconds_since_maintenance(view.now),
        **tally.figures(),
    )


def _share(used: int, limit: int | None) -> float | None:
    if limit is None:
        return None
    return used / limit if limit else 1.0


def _to_free(view: View, store: Store, available: int | None) -> int:
    if available is None:
        return 0
    needed = admission.MARGIN_BYTES + admission.disk_cost(1)
    if view.ledger.disk_latch:
        limits = view.settings.limits
        needed = max(needed, resume_bytes(limits) or 0, (limits.reserve_bytes or 0) + 1)
    if view.ledger.headroom_spent:
        needed += store.headroom.missing_bytes(view.db)
    return max(needed - available, 0)
