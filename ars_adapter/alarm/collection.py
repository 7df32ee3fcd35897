"""Garbage collection of the snapshots and tail objects that a later snapshot has replaced.

Bodies and segments are never removed. A body is shared by every row with the same content, and
an older snapshot or a restore elsewhere may refer to one that this store no longer does.
"""

from ars_adapter.alarm import epochs
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.snapshot_index import recorded
from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.progress import Progress
from ars_adapter.objects.formats import check_object, read_manifest
from ars_adapter.objects.layout import MANIFEST, SnapshotId
from ars_adapter.objects.parallel import in_parallel


def collect(account: Account, progress: Progress) -> int:
    """Remove what came before the newest snapshot that is past the grace period."""
    settled_ms = account.now_ms() - account.settings.collection_grace_seconds * 1000
    with account.reservoir.read() as db:
        kept = max((one for one in recorded(db) if one.taken_at_ms <= settled_ms), default=None)
        if kept is None or str(kept) == schema_meta.read(db).get("collected_before"):
            return 0
    _check_sound(account, kept)
    objects = account.objects
    older = {one: files for one, files in objects.snapshots().items() if one < kept}
    tails = [tail for tail in objects.tails() if (tail.epoch, tail.reaches) <= kept[:2]]
    epochs.confirm(account)
    with account.reservoir.transaction(draining=True) as tx:
        tx.execute("DELETE FROM mirror_snapshots WHERE id < ?", (str(kept),))
        schema_meta.write(tx, collected_seq=kept.seq_high)
    # Manifests are deleted first, so that a snapshot that still has one is always whole.
    manifests = [objects.snapshot_key(one, MANIFEST) for one in older if MANIFEST in older[one]]
    rest = [objects.snapshot_key(one, file) for one in older for file in older[one] - {MANIFEST}]
    rest += [objects.tail_key(tail) for tail in tails]
    done = 0
    for keys in (manifests, rest):
        for _ in in_parallel(objects.store.delete, keys):
            done += 1
            progress("collect", done, len(manifests) + len(rest))
    account.note(collected_before=str(kept))
    return done


def _check_sound(account: Account, snapshot: SnapshotId) -> None:
    """Read the kept snapshot back. If it is damaged, a restore needs the older objects."""
    try:
        manifest = read_manifest(account.objects, snapshot)
        for name, table in manifest.tables.items():
            check_object(account.objects, account.objects.table_key(snapshot, name), table.sha256)
    except ObjectDamaged as error:
        with account.reservoir.transaction(draining=True) as tx:
            tx.execute("DELETE FROM mirror_snapshots WHERE id = ?", (str(snapshot),))
            schema_meta.write(tx, snapshot_wanted=1)
        error.concerning("nothing was collected, and the next pass takes a new snapshot")
        raise
