"""Checking the file and copying it, each from one view, while writes go on."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import apsw

from reservoir.files import Sidecars, sync_path
from reservoir.model.errors import ReservoirError
from reservoir.storage.context import View
from reservoir.storage.queue import ledger
from reservoir.storage.sqlite import permissions

_STRAY_STATES = """SELECT count(*) FROM reservoir_states AS s
LEFT JOIN reservoir_events AS e USING (seq) WHERE e.size IS NOT s.size"""


def check(view: View) -> list[str]:
    db = view.db
    problems: list[str] = []
    try:
        problems += (f"{row[0]}" for row in db.execute("PRAGMA integrity_check") if row[0] != "ok")
        if stray := db.value(_STRAY_STATES):
            problems.append(f"{stray} rows of state do not match an event")
        if wrong := ledger.mismatch(view.ledger, ledger.recount(db, view.ledger)):
            problems.append(f"the ledger disagrees with a recount, until next opened: {wrong}")
    except (apsw.CorruptError, apsw.SQLError) as error:
        problems.append(f"the file is damaged: {error}")
    return problems


def backup(view: View, destination: Path) -> None:
    """The destination appears whole and synced, or not at all."""
    if not destination.parent.is_dir():
        raise ReservoirError("not_found", f"the folder {destination.parent} does not exist")
    _require_free(destination)
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch(0o600)  # private until it is whole, and writable even if the database is not
        with closing(apsw.Connection(str(draft))) as copy:
            copy.execute("PRAGMA journal_mode = OFF; PRAGMA fullfsync = ON").fetchall()
            with copy.backup("main", view.db, "main") as progress:
                progress.step()
        permissions.match(Path(view.db.filename), draft)
        sync_path(draft)
        _require_free(destination)
        draft.rename(destination)
    sync_path(destination.parent)


def _require_free(destination: Path) -> None:
    # SQLite would replay another database's WAL into the copy.
    for path in (destination, Sidecars.of(destination).wal):
        if os.path.lexists(path):
            raise ReservoirError("conflict", f"{path} exists, and a backup never overwrites")
