"""Proof that a restore would work: read every object, then compare a trial with the live store.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ars_adapter.alarm.passes import Alarm
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.queries import dump
from ars_adapter.db.snapshot_index import recorded
from ars_adapter.model.enforcers import Digest
from ars_adapter.model.errors import Fenced, ObjectDamaged
from ars_adapter.model.progress import Progress, no_progress
from ars_adapter.model.settings import check_account
from ars_adapter.model.tables import MIRRORED
from ars_adapter.objects import Location, formats, open_objects
from ars_adapter.objects.layout import MANIFEST, Layout
from ars_adapter.recovery.audit import Audit
from ars_adapter.recovery.history import History
from ars_adapter.recovery.planning import Until, make_plan
from ars_adapter.recovery.rebuild import rebuilt, scratch_beside
from reservoir import Reader, ReservoirError


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    problems: list[str]  # each names its object or table; at most 1,000
    objects_checked: int
    last_seq: int
    rows: dict[str, int]
    compared: bool = True  # False if only the objects were checked, with no database to match

    @property
    def ok(self) -> bool:
        return not self.problems


def digests(db: Reader) -> dict[str, Digest]:
    return {name: formats.digest(dump(db, table)) for name, table in MIRRORED.items()}


def verify(*, account: str, objects: Location, progress: Progress = no_progress) -> VerifyReport:
    """Check every object of an account, and try a restore in the system's temporary folder.

    It needs no database, and writes no object. It cannot see changes that were never mirrored.
    """
    layout = Layout(open_objects(objects), check_account(account))
    with tempfile.TemporaryDirectory() as folder:
        return _verify_objects(layout, Path(folder, account), progress)


def verify_store(account: Account, alarm: Alarm, progress: Progress) -> VerifyReport:
    known = account.meta()
    if "role" in known and known["epoch"]:  # The objects may have moved on without this store.
        report = _verify_objects(account.objects, account.path, progress)
    else:
        report = _verify_owner(account, alarm, progress)
    if report.ok:
        account.note(verify_succeeded_at_ms=account.now_ms())
    return report


def can_be_restored(account: Account, progress: Progress) -> bool:
    """Whether the objects that a restore must read are sound, and go as far as the watermark."""
    audit = Audit(account.objects, progress)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            plan = make_plan(History(account.objects), Until(), nowhere, progress)
    except ObjectDamaged:
        return False
    if plan.manifest:
        audit.check_snapshots({plan.manifest.snapshot: None})
    return not (audit.problems or plan.warnings) and plan.last.last == account.meta()["watermark"]


def _verify_objects(objects: Layout, beside: Path, progress: Progress) -> VerifyReport:
    history, audit = History(objects), Audit(objects, progress)
    audit.check_epochs(history.newest_epoch)
    last_seq, restored = 0, {}
    try:
        kept = [one for one, files in history.snapshots.items() if MANIFEST in files]
        kept = list(filter(history.counts, kept))
        audit.check_snapshots(dict.fromkeys(kept))
        audit.check_changes(history, *(kept[0][:2] if kept else (1, 0)))
        with (
            scratch_beside(beside) as scratch,
            rebuilt(history, Until(), scratch, progress) as (trial, plan),
        ):
            audit.check_contents(trial)
            with trial.read() as db:
                last_seq, restored = plan.last.last, digests(db)
        for warning in plan.warnings:
            audit.report(warning)
    except ObjectDamaged as error:
        audit.report(f"a restore would fail: {error.detail}. {error.action}")
    if audit.problems and not history.snapshots.keys() <= objects.snapshots().keys():
        # The owner collected garbage meanwhile, and may have removed what seemed to be missing.
        return _verify_objects(objects, beside, progress)
    return _report(audit, last_seq, restored, compared=False)


def _verify_owner(account: Account, alarm: Alarm, progress: Progress) -> VerifyReport:
    with account.reservoir.read() as db:
        last_seq, live = db.last_seq, digests(db)
    audit = Audit(account.objects, progress)
    # Epochs are checked first, because the mirror would repair this store's and hide the damage.
    audit.check_epochs(account.meta()["epoch"])
    try:
        alarm.mirror(progress)
    except Fenced as error:
        audit.report(error.detail)
    else:
        if account.meta()["epoch"]:
            _check_history(account, audit, last_seq)
            audit.check_contents(account.reservoir)
            _compare_trial(account, audit, last_seq, live)
    return _report(audit, last_seq, live, compared=True)


def _check_history(account: Account, audit: Audit, last_seq: int) -> None:
    with account.reservoir.read() as db:
        snapshots, collected_seq = recorded(db), schema_meta.read(db)["collected_seq"]
    earlier = dict(audit.problems)
    audit.check_snapshots(snapshots)
    audit.check_changes(History(account.objects), 1, collected_seq, last_seq)
    if audit.problems != earlier and account.meta()["collected_seq"] != collected_seq:
        # Garbage collection ran meanwhile, and may have removed what seemed to be missing.
        audit.problems = earlier
        _check_history(account, audit, last_seq)


def _compare_trial(account: Account, audit: Audit, last_seq: int, live: dict[str, Digest]) -> None:
    history, until = History(account.objects), Until(seq=last_seq) if last_seq else Until()
    try:
        with (
            scratch_beside(account.path) as scratch,
            rebuilt(history, until, scratch, audit.progress) as (trial, _),
            trial.read() as db,
        ):
            restored = digests(db)
    except ReservoirError as error:
        if not isinstance(error, ObjectDamaged) and error.reason not in ("conflict", "not_found"):
            raise
        audit.report(f"a restore would fail until the next alarm's snapshot: {error.detail}")
        # An idle store takes no snapshot unless asked, and so could never be restored.
        account.note(snapshot_wanted=1)
        return
    for name, digest in live.items():
        if restored[name] != digest:
            counts = f"{restored[name].rows} rows restored, {digest.rows} live"
            audit.report(f"table {name} differs after a trial restore ({counts})")


def _report(
    audit: Audit, last_seq: int, tables: dict[str, Digest], *, compared: bool
) -> VerifyReport:
    return VerifyReport(
        problems=list(audit.problems),
        objects_checked=audit.checked,
        last_seq=last_seq,
        rows={name: digest.rows for name, digest in tables.items()},
        compared=compared,
    )
