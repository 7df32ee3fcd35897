"""The `mirror_snapshots` table: the full snapshots that this store has read back intact."""

from ars_adapter.db import schema_meta
from ars_adapter.db.queries import Queryable
from ars_adapter.objects.formats import Manifest
from ars_adapter.objects.layout import SnapshotId
from reservoir import Reader, Transaction


def record(tx: Transaction, manifest: Manifest) -> None:
    tx.execute(
        """INSERT OR REPLACE INTO mirror_snapshots
        (id, kind, epoch, seq_high, taken_at_ms, manifest_sha256) VALUES (?, 'full', ?, ?, ?, ?)""",
        (str(manifest.snapshot), *manifest.snapshot, manifest.sha256),
    )


def recorded(db: Queryable) -> dict[SnapshotId, str]:
    """Each snapshot with the hash of its manifest, oldest first."""
    sql = "SELECT epoch, seq_high, taken_at_ms, manifest_sha256 FROM mirror_snapshots ORDER BY id"
    return {SnapshotId(*row[:3]): row[3] for row in db.execute(sql)}


def overdue_seconds(db: Reader, now_ms: int, interval_seconds: float) -> float | None:
    """For how long a snapshot has been due, or None. An account that is unchanged needs none."""
    known, newest = schema_meta.read(db), max(recorded(db), default=None)
    if "role" in known:  # A copy, or a store that has handed over, takes none.
        return None
    if newest is None:
        return 0.0 if db.last_seq or known["epoch"] else None
    if newest.epoch != known["epoch"] or "snapshot_wanted" in known:
        return 0.0
    # Without abs(), a clock that was set far back would put off the next snapshot as far.
    late_seconds = abs(now_ms - newest.taken_at_ms) / 1000 - interval_seconds
    return late_seconds if late_seconds >= 0 and db.last_seq > newest.seq_high else None
