"""Getting an account back from its objects alone.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import logging
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ars_adapter.alarm import epochs
from ars_adapter.db import schema_meta
from ars_adapter.db.queries import scalar
from ars_adapter.db.snapshot_index import record
from ars_adapter.model.errors import local_files
from ars_adapter.model.progress import Progress, no_progress
from ars_adapter.model.settings import check_account
from ars_adapter.model.tables import MIRRORED, ROTATING
from ars_adapter.objects import Location, formats, open_objects
from ars_adapter.objects.layout import Layout, Tail
from ars_adapter.objects.tails import End
from ars_adapter.recovery.history import History
from ars_adapter.recovery.planning import Plan, Until, time_text
from ars_adapter.recovery.rebuild import rebuilt, scratch_beside
from reservoir import Limits, ReservoirError, Transaction
from reservoir.files import Sidecars, sync_path

log = logging.getLogger(__name__)

_GIVEN_UP = "account %s went back to change %d, and gave up the later ones, through at least %d"
_NOT_HANDED_OVER = (
    "account %s was not handed over, so any write that its last owner accepted after change %d "
    "(%s) is not in this store. If that database still exists, `ars export-unmirrored` saves them"
)


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    epoch: int
    last_seq: int
    snapshot: str | None
    rows: dict[str, int]
    missing_objects: list[str]  # bodies and segments: only the reads that need one will fail
    warnings: list[str]
    # True if the last owner mirrored everything and stopped. Otherwise it may have taken more.
    handed_over: bool = False
    last_change_at: float | None = None  # Unix time; that of the snapshot if no change follows it


def restore(
    path: str | os.PathLike[str],
    *,
    account: str,
    objects: Location,
    until: int | datetime | None = None,
    copy: bool = False,
    limits: Limits | None = None,
    progress: Progress = no_progress,
) -> RestoreReport:
    """Build the account's database at a path that is free, and fence any store that remains.

    It either succeeds whole or leaves nothing behind. `until` is the last change to restore, by
    its number or its time. A `copy` is read-only: it writes no object, and fences nobody.
    """
    target, bound = Path(path).absolute(), Until.of(until)
    layout = Layout(open_objects(objects), check_account(account))
    _require_free(target)
    history = History(layout)
    epoch = history.newest_epoch + (0 if copy else 1)
    with local_files(f"cannot make {target.parent}"):
        target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(target) as scratch:
        with rebuilt(history, bound, scratch, progress, limits) as (reservoir, plan):
            with reservoir.transaction(draining=True) as tx:
                _begin_epoch(tx, epoch, plan)
                if copy:
                    schema_meta.write(tx, fenced=epochs.COPY, role="copy")
            with reservoir.read() as db:
                store_id = schema_meta.read(db)["store_id"]
                rows = {name: scalar(db, f"SELECT count(*) FROM {name}") for name in MIRRORED}
                referenced = {ref for (ref,) in db.execute("SELECT ref FROM blob_refs")}
            # Closing may leave commits in the -wal file. A backup is one file, whole and synced.
            reservoir.backup(whole := scratch.with_name("whole"))
        missing = _absent(layout, referenced, progress)
        given_up = history.summary().last if plan.is_cut and not copy else None
        _require_free(target)
        if not copy:
            # This comes last, so that a restore that fails fences no store.
            if not plan.is_cut:
                _end_epoch(history, plan)
            if not epochs.claim(layout, epoch, store_id, plan.last.last):
                raise ReservoirError(
                    "conflict", "another restore, or the owner, took the account first"
                )
        _clear_sidecars(target, epoch)
        os.link(whole, target)  # Unlike a rename, this never replaces.
        sync_path(target.parent)
    report = RestoreReport(
        epoch=epoch,
        last_seq=plan.last.last,
        snapshot=str(plan.manifest.snapshot) if plan.manifest else None,
        rows=rows,
        missing_objects=missing,
        warnings=plan.warnings,
        handed_over=plan.end is not None and plan.end.by == "owner",
        last_change_at=plan.last.at_ms / 1000 or None,
    )
    if given_up:
        log.warning(_GIVEN_UP, account, plan.last.last, max(given_up.last, plan.last.last + 1))
    elif not (report.handed_over or copy):
        log.warning(_NOT_HANDED_OVER, account, report.last_seq, time_text(plan.last.at_ms))
    return report


def _begin_epoch(tx: Transaction, epoch: int, plan: Plan) -> None:
    schema_meta.write(tx, epoch=epoch, base_seq=plan.last.last, watermark=plan.last.last)
    schema_meta.write(tx, objects_version=formats.VERSION)
    if plan.manifest:
        record(tx, plan.manifest)
        schema_meta.write(tx, collected_seq=plan.manifest.snapshot.seq_high)
    if plan.end and plan.end.by == "owner":
        # No heartbeat could be taken since the hand-over, so that time must cost no lease.
        schema_meta.write(tx, refused_since_ms=plan.end.at_ms)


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


def _end_epoch(history: History, plan: Plan) -> None:
    """Mark the end, so that no owner can go on to count as mirrored what this restore lacks."""
    objects, epoch, seq = history.objects, history.newest_epoch, plan.last.last
    # An owner of version 1 would not meet the mark, since it names its objects otherwise.
    is_overtaken = any(tail.last > seq for tail in objects.tails(Tail(epoch, seq + 1)))
    if is_overtaken or not epochs.mark_end(objects, epoch, seq, End("restore", 0)):
        detail = (
            "another store wrote to the account during the restore; "
            "run `ars hand-over` beside it, or stop it and try again"
        )
        raise ReservoirError("conflict", detail)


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
