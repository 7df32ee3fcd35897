"""Proof that a restore would work: read every object, then compare a trial with the live store.

klappy://canon/constraints/ars-bounded-storage#P5
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ars_adapter.alarm.passes import Alarm
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.queries import dump, select
from ars_adapter.db.snapshot_index import recorded
from ars_adapter.model.enforcers import Digest
from ars_adapter.model.errors import Fenced, ObjectDamaged, ObjectMissing
from ars_adapter.model.progress import Progress
from ars_adapter.model.tables import BLOB_REFS, MIRRORED, SEGMENTS, Row
from ars_adapter.objects import formats
from ars_adapter.objects.layout import MANIFEST, SnapshotId
from ars_adapter.objects.parallel import in_parallel
from ars_adapter.recovery.history import History
from ars_adapter.recovery.rebuild import rebuilt, scratch_beside
from reservoir import Reader, ReservoirError

_MAX_PROBLEMS = 1000
_PAGE_ROWS = 1000

Check = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    problems: list[str]  # each names its object or table; at most 1,000
    objects_checked: int
    last_seq: int
    rows: dict[str, int]

    @property
    def ok(self) -> bool:
        return not self.problems


def digests(db: Reader) -> dict[str, Digest]:
    return {name: formats.digest(dump(db, table)) for name, table in MIRRORED.items()}


def verify(account: Account, alarm: Alarm, progress: Progress) -> VerifyReport:
    with account.reservoir.read() as db:
        last_seq, live = db.last_seq, digests(db)
    audit = _Audit(account, progress)
    # Epochs are checked first, because the mirror would repair this store's and hide the damage.
    epochs = range(1, account.meta()["epoch"] + 1)
    audit.run("check epochs", [partial(formats.read_epoch, account.objects, n) for n in epochs])
    try:
        alarm.mirror(progress)
    except Fenced as error:
        audit.report(error.detail)
    else:
        if account.meta()["epoch"]:
            audit.check_all(last_seq, live)
    if not audit.problems:
        account.note(verify_succeeded_at_ms=account.now_ms())
    return VerifyReport(
        problems=list(audit.problems),
        objects_checked=audit.checked,
        last_seq=last_seq,
        rows={name: digest.rows for name, digest in live.items()},
    )


class _Audit:
    """Collects damage as problems. An unreachable object store raises, since it proves nothing."""

    def __init__(self, account: Account, progress: Progress) -> None:
        self._account = account
        self._objects = account.objects
        self._progress = progress
        self.problems: dict[str, None] = {}
        self.checked = 0

    def report(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems[problem] = None

    def run(self, stage: str, checks: Iterable[Check]) -> None:
        for done, error in enumerate(in_parallel(_damage, checks, width=4), 1):
            self.checked += 1
            self._progress(stage, done, None)
            if error:
                self.report(error.detail)

    def check_all(self, last_seq: int, live: dict[str, Digest]) -> None:
        self._check_history(last_seq)
        # Rows in the database come first, so that one that rotates meanwhile is met in its segment.
        self.run("check bodies", self._resident_bodies())
        self.run("check segments", self._segments())
        try:
            self._compare_trial(last_seq, live)
        except ReservoirError as error:
            if not isinstance(error, ObjectDamaged) and error.reason != "conflict":
                raise
            self.report(f"a restore would fail until the next alarm's snapshot: {error.detail}")
            # An idle store takes no snapshot unless asked, and so could never be restored.
            self._account.note(snapshot_wanted=1)

    def _check_history(self, last_seq: int) -> None:
        with self._account.reservoir.read() as db:
            snapshots, collected_seq = recorded(db), schema_meta.read(db)["collected_seq"]
        earlier = dict(self.problems)
        self.run("check snapshots", self._snapshot_files(snapshots))
        history = History(self._objects, last_seq)
        tails = [partial(formats.read_tail, self._objects, tail) for tail in history.tails]
        self.run("check changes", tails)
        try:
            for step in history.trace(1, collected_seq):
                if isinstance(step, ObjectMissing):
                    self.report(step.detail)
        except ObjectDamaged as error:
            self.report(error.detail)
        if self.problems != earlier and self._account.meta()["collected_seq"] != collected_seq:
            # Garbage collection ran meanwhile, and may have removed what seemed to be missing.
            self.problems = earlier
            self._check_history(last_seq)

    def _snapshot_files(self, snapshots: dict[SnapshotId, str]) -> Iterator[Check]:
        for snapshot, manifest_sha256 in snapshots.items():
            self.checked += 1
            try:
                manifest = formats.read_manifest(self._objects, snapshot)
                if manifest.sha256 != manifest_sha256:
                    raise ObjectDamaged(self._objects.snapshot_key(snapshot, MANIFEST))
            except ObjectDamaged as error:
                self.report(error.detail)
                continue
            for name, table in manifest.tables.items():
                key = self._objects.table_key(snapshot, name)
                yield partial(formats.check_object, self._objects, key, table.sha256)

    def _resident_bodies(self) -> Iterator[Check]:
        # A body that is still in the outbox was written after the verify began, so it is skipped.
        clauses = f"""WHERE id > ? AND owner_table != '{SEGMENTS.name}'
            AND sha256 NOT IN (SELECT sha256 FROM staged_bodies) ORDER BY id LIMIT {_PAGE_ROWS}"""
        after = ""
        while True:
            with self._account.reservoir.read() as db:
                refs = select(db, BLOB_REFS, clauses, after)
            if not refs:
                return
            yield from self._bodies(refs)
            after = refs[-1]["id"]

    def _segments(self) -> Iterator[Check]:
        with self._account.reservoir.read() as db:
            segments = select(db, SEGMENTS, "ORDER BY ref")
            staged = {digest for (digest,) in db.execute("SELECT sha256 FROM staged_bodies")}
        for segment in segments:
            self.checked += 1
            try:
                pointer = segment["ref"], segment["sha256"], segment["version"]
                rows = formats.read_segment(self._objects, *pointer)
            except ObjectDamaged as error:
                self.report(error.detail)
                continue
            owners = [*rows, *(row["seed"] for row in rows if "seed" in row)]
            refs = [ref for owner in owners for ref in owner.get("blob_refs", ())]
            del rows, owners
            yield from self._bodies([ref for ref in refs if ref["sha256"] not in staged])

    def _bodies(self, refs: list[Row]) -> Iterator[Check]:
        for key, expected in {ref["ref"]: ref["sha256"] for ref in refs}.items():
            yield partial(formats.check_object, self._objects, key, expected)

    def _compare_trial(self, last_seq: int, live: dict[str, Digest]) -> None:
        plan = History(self._objects, last_seq).plan()
        with (
            scratch_beside(self._account.path) as scratch,
            rebuilt(self._objects, plan, scratch, self._progress) as trial,
            trial.read() as db,
        ):
            restored = digests(db)
        for name, digest in live.items():
            if restored[name] != digest:
                counts = f"{restored[name].rows} rows restored, {digest.rows} live"
                self.report(f"table {name} differs after a trial restore ({counts})")


def _damage(check: Check) -> ObjectDamaged | None:
    try:
        check()
    except ObjectDamaged as error:
        return error
    return None
