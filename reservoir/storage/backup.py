"""Copying the file from one unchanging view, while writes go on."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import apsw

from reservoir.files import Sidecars, sync_path
from reservoir.model.errors import ReservoirError
from reservoir.storage.sqlite import permissions
from reservoir.storage.sqlite.faults import as_storage_failures
from reservoir.storage.store import Store


def backup(store: Store, path: str | os.PathLike[str]) -> None:
    """The copy appears whole and synced, or not at all.

    A failure is not counted or shown in the posture, since it may be the destination's disk.
    """
    with store.read() as view, as_storage_failures():
        destination = Path(path).absolute()
        if not destination.parent.is_dir():
            raise ReservoirError("not_found", f"the folder {destination.parent} does not exist")
        _require_free(destination)
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)  # private until it is whole; writable even if the database is not
            with closing(apsw.Connection(str(draft))) as copy:
                copy.execute("PRAGMA journal_mode = OFF; PRAGMA fullfsync = ON").fetchall()
                with copy.backup("main", view.db, "main") as progress:
                    progress.step()
            permissions.match(store.path, draft)
            sync_path(draft)
            _require_free(destination)
            draft.rename(destination)
        sync_path(destination.parent)


def _require_free(destination: Path) -> None:
    # SQLite would replay another database's WAL into the copy.
    for path in (destination, Sidecars.of(destination).wal):
        if os.path.lexists(path):
            raise ReservoirError("conflict", f"{path} exists, and a backup never overwrites")
