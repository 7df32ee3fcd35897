"""The daily full snapshot: every table at one commit, read back before it counts.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import errno
import tempfile
from contextlib import ExitStack
from typing import IO

from ars_adapter import meta
from ars_adapter.account import Account
from ars_adapter.alarm.mirror import Mirror
from ars_adapter.alarm.uploads import insist
from ars_adapter.objects import formats
from ars_adapter.objects.layout import MANIFEST, SnapshotId
from ars_adapter.objects.parallel import in_parallel
from ars_adapter.policy import Digest, assert_snapshot_manifest
from ars_adapter.progress import Progress
from ars_adapter.snapshot_index import record
from ars_adapter.tables import MIRRORED, Table, dump
from reservoir import Reader, StorageFailed


def take(account: Account, mirror: Mirror, progress: Progress) -> None:
    objects = account.objects
    with ExitStack() as stack:
        snapshot, files, listed = _spool(account, stack, progress)
        # Then the snapshot's bodies are there, and the tail alone could stand in for it.
        mirror.catch_up(snapshot.seq_high, progress)

        def upload(name: str) -> Digest:
            key = objects.table_key(snapshot, name)
            if not objects.store.create(key, files[name]) and read_back(key) != listed[name]:
                files[name].seek(0)
                insist(objects, key, files[name].read())
            return read_back(key)

        def read_back(key: str) -> Digest:
            return formats.digest(objects.store.read(key))

        stored = {}
        for name, digest in zip(files, in_parallel(upload, files, width=4), strict=True):
            stored[name] = digest
            progress("upload snapshot", len(stored), len(files))
    # Before the manifest exists, since a restore trusts any snapshot that has one.
    assert_snapshot_manifest(listed, stored)
    document = formats.manifest_object(objects, snapshot, listed)
    insist(objects, objects.snapshot_key(snapshot, MANIFEST), document)
    manifest = formats.read_manifest(objects, snapshot)
    assert_snapshot_manifest(manifest.tables, stored)
    with account.reservoir.transaction(draining=True) as tx:
        record(tx, manifest)
        meta.write(tx, snapshot_wanted=None)


def _spool(
    account: Account, stack: ExitStack, progress: Progress
) -> tuple[SnapshotId, dict[str, IO[bytes]], dict[str, Digest]]:
    """Copy one view to nameless local files, so that no transaction waits for the bucket."""
    files: dict[str, IO[bytes]] = {}
    listed = {}
    try:
        with account.reservoir.read() as db:
            snapshot = SnapshotId(meta.read(db)["epoch"], db.last_seq, account.now_ms())
            for name, table in MIRRORED.items():
                # Beside the database: the system's temporary folder may be memory.
                files[name] = stack.enter_context(tempfile.TemporaryFile(dir=account.path.parent))
                listed[name] = _copy(db, table, files[name])
                progress("read snapshot", len(listed), len(MIRRORED))
    except OSError as error:
        reason = "storage_full" if error.errno == errno.ENOSPC else "storage_io"
        raise StorageFailed(reason, f"cannot spool a snapshot: {error.strerror}") from error
    return snapshot, files, listed


def _copy(db: Reader, table: Table, file: IO[bytes]) -> Digest:
    def written(page: bytes) -> bytes:
        file.write(page)
        return page

    digest = formats.digest(map(written, dump(db, table)))
    file.seek(0)
    return digest
