"""Building a database from objects, in bounded memory: the part that restore and verify share."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ars_adapter.db import changes
from ars_adapter.db.account import OUTBOX_RETENTION, OWNER
from ars_adapter.db.schema_meta import prepare_database
from ars_adapter.model.errors import ObjectDamaged, local_files
from ars_adapter.model.progress import Progress
from ars_adapter.model.tables import MIRRORED
from ars_adapter.objects.formats import Manifest, decode_rows, stream_verified
from ars_adapter.objects.layout import MANIFEST, Layout
from ars_adapter.recovery.history import History
from ars_adapter.recovery.planning import Plan, Until, make_plan
from reservoir import Limits, Reservoir

_BATCH_BYTES = 2 * 1024 * 1024
_ABANDONED_SECONDS = 60


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A path for a new database on the target's filesystem, gone afterwards whatever happens."""
    prefix = f".{target.name}-rebuild-"
    with local_files(f"cannot build beside {target}"):
        for sibling in target.parent.iterdir():
            if sibling.name.startswith(prefix):
                _remove_if_abandoned(sibling)
        with (
            tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder,
            _locked(Path(folder)),
        ):
            yield Path(folder, "database")


@contextmanager
def rebuilt(
    history: History, until: Until, path: Path, progress: Progress, limits: Limits | None = None
) -> Iterator[tuple[Reservoir, Plan]]:
    # The changes wait in a file, because the database must know the last one's seq from the start.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        plan = make_plan(history, until, spool, progress)
        # Commits are not synced: the file is useless until it is whole, and restore syncs a copy.
        with Reservoir.open(
            path,
            owner=OWNER,
            first_seq=plan.last.last + 1,
            limits=limits,
            retention=OUTBOX_RETENTION,
            durability="process",
        ) as reservoir:
            prepare_database(reservoir, history.objects.account)
            if plan.manifest:
                _load_snapshot(history.objects, plan.manifest, reservoir, path.parent, progress)
            _replay(spool, plan, reservoir, progress)
            spool.truncate(0)
            yield reservoir, plan


def _load_snapshot(
    objects: Layout, manifest: Manifest, reservoir: Reservoir, folder: Path, progress: Progress
) -> None:
    done, total = 0, sum(table.rows for table in manifest.tables.values())
    for name, table in manifest.tables.items():
        # Download to a file first, so that no row is loaded before the hash has been checked.
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                key = objects.table_key(manifest.snapshot, name)
                file.writelines(stream_verified(objects, key, table.sha256))
            except ObjectDamaged as error:
                key = objects.snapshot_key(manifest.snapshot, MANIFEST)
                error.action = (
                    f"Put back a good copy, or move {key} aside to use an older snapshot."
                )
                raise
            file.seek(0)
            while lines := file.readlines(_BATCH_BYTES):
                with reservoir.transaction(draining=True) as tx:
                    changes.put_many(tx, MIRRORED[name], decode_rows(b"".join(lines)))
                done += len(lines)
                progress("load snapshot", done, total)


def _replay(spool: IO[bytes], plan: Plan, reservoir: Reservoir, progress: Progress) -> None:
    done, total = 0, plan.last.last - (plan.manifest.snapshot.seq_high if plan.manifest else 0)
    spool.seek(0)
    while lines := spool.readlines(_BATCH_BYTES):
        with reservoir.transaction(draining=True) as tx:
            changes.replay(tx, map(changes.decode, lines))
        done += len(lines)
        progress("replay changes", done, total)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove_if_abandoned(folder: Path) -> None:
    """A process that was killed leaves its folder behind, but not its lock."""
    with suppress(BlockingIOError, FileNotFoundError):
        if folder.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
            with _locked(folder):
                shutil.rmtree(folder)
