"""Getting an account back from its objects alone.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ars_adapter.alarm import epochs
from ars_adapter.db import schema_meta
from ars_adapter.db.queries import scalar
from ars_adapter.db.snapshot_index import record
from ars_adapter.model.errors import local_files
from ars_adapter.model.progress import Progress, no_progress
from ars_adapter.model.settings import check_account
from ars_adapter.model.tables import MIRRORED, ROTATING
from ars_adapter.objects import Location, open_objects
from ars_adapter.objects.layout import Layout
from ars_adapter.recovery.history import History, Plan
from ars_adapter.recovery.rebuild import rebuilt, scratch_beside
from reservoir import Limits, ReservoirError
from reservoir.files import Sidecars, sync_path

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    epoch: int
    last_seq: int
    snapshot: str | None
    rows: dict[str, int]
    missing_objects: list[str]  # bodies and segments: only the reads that need one will fail
    warnings: list[str]


def restore(
    path: str | os.PathLike[str],
    *,
    account: str,
    objects: Location,
    limits: Limits | None = None,
    progress: Progress = no_progress,
) -> RestoreReport:
    """Build the account's database at a path that is free, and fence any store that remains.

    It either succeeds whole or leaves nothing behind.
    """
    target = Path(path).absolute()
    layout = Layout(open_objects(objects), check_account(account))
    _require_free(target)
    plan = History(layout).plan()
    epoch = plan.epoch + 1
    with local_files(f"cannot make {target.parent}"):
        target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(target) as scratch:
        with rebuilt(layout, plan, scratch, progress, limits) as reservoir:
            with reservoir.transaction(draining=True) as tx:
                schema_meta.write(tx, epoch=epoch, base_seq=plan.last_seq, watermark=plan.last_seq)
                if plan.manifest:
                    record(tx, plan.manifest)
                    schema_meta.write(tx, collected_seq=plan.manifest.snapshot.seq_high)
            with reservoir.read() as db:
                store_id = schema_meta.read(db)["store_id"]
                rows = {name: scalar(db, f"SELECT count(*) FROM {name}") for name in MIRRORED}
                referenced = {ref for (ref,) in db.execute("SELECT ref FROM blob_refs")}
            # Closing may leave commits in the -wal file. A backup is one file, whole and synced.
            reservoir.backup(whole := scratch.with_name("whole"))
        missing = _absent(layout, referenced, progress)
        _require_free(target)
        _take_over(layout, plan, store_id)
        _clear_sidecars(target, epoch)
        os.link(whole, target)  # Unlike a rename, this never replaces.
        sync_path(target.parent)
    return RestoreReport(
        epoch=epoch,
        last_seq=plan.last_seq,
        snapshot=str(plan.manifest.snapshot) if plan.manifest else None,
        rows=rows,
        missing_objects=missing,
        warnings=plan.warnings,
    )


def _require_free(target: Path) -> None:
    if os.path.lexists(target):
        detail = f"{target} exists, and a restore never overwrites; move it aside first"
        raise ReservoirError("conflict", detail)


def _absent(objects: Layout, referenced: set[str], progress: Progress) -> list[str]:
    """Find missing objects by listing, which takes a call for each thousand and fetches none."""
    total = len(referenced)
    for prefix in (objects.blob_key(""), *map(objects.segment_prefix, ROTATING)):
        if referenced:
            referenced.difference_update(objects.store.keys(prefix))
            progress("find bodies", total - len(referenced), total)
    return sorted(referenced)


def _take_over(objects: Layout, plan: Plan, store_id: str) -> None:
    """Claim the next epoch. This comes last, so that a restore that fails fences no store."""
    latest = History(objects).plan()
    if (latest.epoch, latest.last_seq) != (plan.epoch, plan.last_seq):
        detail = "another store wrote to the account during the restore; stop it and try again"
        raise ReservoirError("conflict", detail)
    if not epochs.claim(objects, plan.epoch + 1, store_id, plan.last_seq):
        raise ReservoirError("conflict", "another restore of the account finished first")


def _clear_sidecars(target: Path, epoch: int) -> None:
    """SQLite would replay an old -wal into the new database, and so corrupt it."""
    wal, *others = Sidecars.of(target)
    aside = Path(f"{wal}-before-epoch-{epoch}")
    if wal.exists():
        # If the old database was moved without its -wal, this is the only copy of its last commits.
        wal.rename(aside)
        log.warning("the old database's %s was still there, and is now %s", wal.name, aside.name)
    for path in others:
        path.unlink(missing_ok=True)
    sync_path(target.parent)
