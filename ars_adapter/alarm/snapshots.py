"""The daily full snapshot: every table as of one commit, uploaded and then read back.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from ars_adapter.alarm import epochs
from ars_adapter.alarm.mirror import Mirror
from ars_adapter.alarm.uploads import create_or_replace
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.queries import dump
from ars_adapter.db.snapshot_index import record
from ars_adapter.model.enforcers import Digest, assert_snapshot_manifest
from ars_adapter.model.errors import local_files
from ars_adapter.model.progress import Progress
from ars_adapter.model.tables import MIRRORED, Table
from ars_adapter.objects import formats
from ars_adapter.objects.layout import MANIFEST, SnapshotId
from ars_adapter.objects.parallel import in_parallel
from reservoir import Reader


def take(account: Account, mirror: Mirror, progress: Progress) -> None:
    objects = account.objects
    epochs.prepare_upload(account)
    with _spooled(account, progress) as (snapshot, files, listed):
        # Mirror first, so that the snapshot's bodies exist and the tail reaches as far as it does.
        mirror.catch_up(snapshot.seq_high, progress)

        def upload(name: str) -> Digest:
            key = objects.table_key(snapshot, name)
            if not objects.store.create(key, files[name]) and read_back(key) != listed[name]:
                files[name].seek(0)
                create_or_replace(objects, key, files[name].read())
            return read_back(key)

        def read_back(key: str) -> Digest:
            return formats.digest(objects.store.read(key))

        stored = {}
        for name, digest in zip(files, in_parallel(upload, files, width=4), strict=True):
            stored[name] = digest
            progress("upload snapshot", len(stored), len(files))
    # Check before writing the manifest, since a restore trusts any snapshot that has one.
    assert_snapshot_manifest(listed, stored)
    document = formats.manifest_object(objects, snapshot, listed)
    create_or_replace(objects, objects.snapshot_key(snapshot, MANIFEST), document)
    manifest = formats.read_manifest(objects, snapshot)
    assert_snapshot_manifest(manifest.tables, stored)
    with account.reservoir.transaction(draining=True) as tx:
        record(tx, manifest)
        schema_meta.write(tx, snapshot_wanted=None)


@contextmanager
def _spooled(
    account: Account, progress: Progress
) -> Iterator[tuple[SnapshotId, dict[str, IO[bytes]], dict[str, Digest]]]:
    """Copy the tables to temporary files, so that no transaction waits for the bucket."""
    folder = account.path.parent  # The system's temporary folder may be memory.
    files: dict[str, IO[bytes]] = {}
    listed = {}
    # `local_files` is outermost, because closing a file that met a full disk raises again.
    with local_files("cannot spool a snapshot"), ExitStack() as stack:
        with account.reservoir.read() as db:
            snapshot = SnapshotId(schema_meta.read(db)["epoch"], db.last_seq, account.now_ms())
            for name, table in MIRRORED.items():
                files[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                listed[name] = _copy(db, table, files[name])
                progress("read snapshot", len(listed), len(MIRRORED))
        yield snapshot, files, listed


def _copy(db: Reader, table: Table, file: IO[bytes]) -> Digest:
    def written(page: bytes) -> bytes:
        file.write(page)
        return page

    digest = formats.digest(map(written, dump(db, table)))
    file.seek(0)
    return digest
