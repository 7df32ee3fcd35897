"""Builds a `Snapshot` from the ledger, a few index lookups and file sizes, without any scan."""

from collections.abc import Iterable
from typing import Any

from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.files import size_of
from reservoir.model import admission
from reservoir.model.limits import resume_bytes
from reservoir.model.snapshot import Snapshot, StreamSnapshot
from reservoir.model.streams import DEFAULT
from reservoir.model.usage import FIGURES, Usage
from reservoir.storage.context import View
from reservoir.storage.queue import backlog, keys
from reservoir.storage.store import Store

_TOTALS = [name for name in FIGURES if name.endswith(("_rows", "_bytes"))]
_POSTURE = (
    *("admitting", "limiting", "action", "detail", "limiting_since"),
    *("ingress_paused_at", "delivery_paused_at"),
)


def take(view: View, store: Store, posture: Posture, tally: Tally) -> Snapshot:
    ledger, settings = view.ledger, view.settings
    available, total = store.headroom.disk()
    streams = {
        name: take_stream(view, view.books.stream(name), available, posture, tally)
        for name in (DEFAULT, *sorted(view.books.streams.keys() - {DEFAULT}))
    }
    default, each = streams[DEFAULT], streams.values()
    totals: dict[str, Any] = {
        name: sum(getattr(stream, name) for stream in each) for name in _TOTALS
    }
    oldest_seconds = max(_known(stream.oldest_pending_seconds for stream in each), default=None)
    key_windows = _known(stream.keys_shortened_to_seconds for stream in each)
    return Snapshot(
        **{name: getattr(default, name) for name in _POSTURE},
        taken_at=view.wall_time,
        limits=settings.limits,
        retention=settings.retention,
        compression=settings.compression,
        owner=settings.owner,
        streams=streams,
        **totals,
        oldest_pending_at=None if oldest_seconds is None else view.wall_time - oldest_seconds,
        oldest_pending_seconds=oldest_seconds,
        rows_utilization=_share(totals["pending_rows"], settings.limits.max_pending_rows),
        bytes_utilization=_share(totals["pending_bytes"], settings.limits.max_pending_bytes),
        keys_shortened_to_seconds=min(key_windows, default=None),
        database_bytes=size_of(store.path),
        wal_bytes=size_of(store.headroom.wal),
        disk_available_bytes=available,
        disk_total_bytes=total,
        disk_utilization=None if available is None or not total else 1 - available / total,
        disk_evidence="unknown" if available is None else "known",
        disk_to_free_bytes=_to_free(view, store, available),
        headroom_intact=not ledger.headroom_spent,
        ledger_repairs=ledger.repairs,
        lost_events=ledger.lost_events,
        maintenance_age_seconds=store.peers.seconds_since_maintenance(view.now),
        **tally.figures(),
    )


def take_stream(
    view: View, stream: Usage, available: int | None, posture: Posture, tally: Tally
) -> StreamSnapshot:
    terms, refusal = stream.terms, posture.refusal(view, stream, available)
    oldest_seconds = backlog.oldest_pending_seconds(view, stream)
    quota_rows, quota_bytes = _quota(stream, "pending_rows"), _quota(stream, "pending_bytes")
    since = posture.refusing_since.get(terms.own.copy_of or stream.name)
    noticed_at = None if since is None or not refusal else view.wall_time - (view.now - since)
    return StreamSnapshot(
        name=stream.name,
        copy_of=terms.own.copy_of,
        admitting=refusal is None,
        limiting=refusal.reason if refusal else None,
        limiting_stream=refusal.stream if refusal else None,
        drain_to=posture.drain_to(view, stream, refusal),
        action=refusal.action if refusal else None,
        detail=refusal.detail if refusal else None,
        limiting_since=terms.ingress_paused_at or noticed_at,
        ingress_paused_at=terms.ingress_paused_at,
        delivery_paused_at=terms.delivery_paused_at,
        limits=terms.limits,
        retention=terms.retention,
        compression=terms.compression,
        **{name: getattr(stream, name) for name in _TOTALS},
        oldest_pending_at=None if oldest_seconds is None else view.wall_time - oldest_seconds,
        oldest_pending_seconds=oldest_seconds,
        quota_rows=quota_rows,
        quota_bytes=quota_bytes,
        floor_rows=terms.bounds["pending_rows"].floor,
        floor_bytes=terms.bounds["pending_bytes"].floor,
        rows_utilization=_share(stream.pending_rows, quota_rows),
        bytes_utilization=_share(stream.pending_bytes, quota_bytes),
        keys_shortened_to_seconds=keys.shortened_to_seconds(view, stream),
        total_accepted=stream.total_accepted,
        total_acknowledged=stream.total_acknowledged,
        **tally.stream_figures(stream.name),
    )


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]


def _quota(stream: Usage, figure: str) -> int | None:
    quota = stream.quota(figure)
    return None if quota is None else max(quota, 0)


def _share(used: int, limit: int | None) -> float | None:
    if limit is None:
        return None
    return used / limit if limit else 1.0


def _to_free(view: View, store: Store, available: int | None) -> int:
    if available is None:
        return 0
    needed = admission.MARGIN_BYTES + admission.disk_cost(1, 1)
    if view.ledger.disk_latch:
        limits = view.settings.limits
        needed = max(needed, resume_bytes(limits) or 0, (limits.reserve_bytes or 0) + 1)
    if view.ledger.headroom_spent:
        needed += store.headroom.missing_bytes(view.db)
    return max(needed - available, 0)
