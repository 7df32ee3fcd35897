"""Reading an account's objects, and noting each one that is missing or damaged."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from ars_adapter.db.queries import select
from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.progress import Progress
from ars_adapter.model.tables import BLOB_REFS, SEGMENTS, Row
from ars_adapter.objects import formats
from ars_adapter.objects.layout import MANIFEST, Layout, SnapshotId
from ars_adapter.objects.parallel import in_parallel
from ars_adapter.recovery.history import History
from reservoir import Reservoir

_MAX_PROBLEMS = 1000
_PAGE_ROWS = 1000

Check = Callable[[], object]


class Audit:
    """Collects damage as problems. An unreachable object store raises, since it proves nothing."""

    def __init__(self, objects: Layout, progress: Progress) -> None:
        self._objects = objects
        self.progress = progress
        self.problems: dict[str, None] = {}
        self.checked = 0

    def report(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems[problem] = None

    def check_epochs(self, newest: int) -> None:
        read = partial(formats.read_epoch, self._objects)
        self._run("check epochs", [partial(read, epoch) for epoch in range(1, newest + 1)])

    def check_snapshots(self, manifest_hashes: Mapping[SnapshotId, str | None]) -> None:
        self._run("check snapshots", self._snapshot_files(manifest_hashes))

    def check_changes(self, history: History, epoch: int, seq: int, at_least: int = 0) -> None:
        try:
            for done, found in enumerate(history.walk(epoch, seq, at_least), 1):
                self._count("check changes", done, found)
        except ObjectDamaged as error:  # an epoch's object, without which nothing can be followed
            self.report(error.detail)

    def check_contents(self, database: Reservoir) -> None:
        """Check the bodies and segments that a database points to."""
        # Rows in the database come first, so that one that rotates meanwhile is met in its segment.
        self._run("check bodies", self._resident_bodies(database))
        self._run("check segments", self._segments(database))

    def _run(self, stage: str, checks: Iterable[Check]) -> None:
        for done, error in enumerate(in_parallel(_damage, checks, width=4), 1):
            self._count(stage, done, error)

    def _count(self, stage: str, done: int, outcome: object) -> None:
        self.checked += 1
        self.progress(stage, done, None)
        if isinstance(outcome, ObjectDamaged):
            self.report(outcome.detail)

    def _snapshot_files(self, snapshots: Mapping[SnapshotId, str | None]) -> Iterator[Check]:
        for snapshot, manifest_sha256 in snapshots.items():
            self.checked += 1
            try:
                manifest = formats.read_manifest(self._objects, snapshot)
                if manifest_sha256 not in (None, manifest.sha256):
                    raise ObjectDamaged(self._objects.snapshot_key(snapshot, MANIFEST))
            except ObjectDamaged as error:
                self.report(error.detail)
                continue
            for name, table in manifest.tables.items():
                key = self._objects.table_key(snapshot, name)
                yield partial(formats.check_object, self._objects, key, table.sha256)

    def _resident_bodies(self, database: Reservoir) -> Iterator[Check]:
        # A body that is still in the outbox was written after the verify began, so it is skipped.
        clauses = f"""WHERE id > ? AND owner_table != '{SEGMENTS.name}'
            AND sha256 NOT IN (SELECT sha256 FROM staged_bodies) ORDER BY id LIMIT {_PAGE_ROWS}"""
        after = ""
        while True:
            with database.read() as db:
                refs = select(db, BLOB_REFS, clauses, after)
            if not refs:
                return
            yield from self._bodies(refs)
            after = refs[-1]["id"]

    def _segments(self, database: Reservoir) -> Iterator[Check]:
        with database.read() as db:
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


def _damage(check: Check) -> ObjectDamaged | None:
    try:
        check()
    except ObjectDamaged as error:
        return error
    return None
