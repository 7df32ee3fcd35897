"""Moving space between the filesystem, the WAL, the database and the headroom."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from reservoir import admission
from reservoir.errors import StorageFailed
from reservoir.limits import MIB
from reservoir.storage import ledger
from reservoir.storage.database import PAGE_BYTES, Database
from reservoir.storage.faults import translated
from reservoir.storage.headroom import (
    SPARE_PAGES,
    WAL_BYTES,
    Headroom,
    has_spare,
    size_of,
    spend_spare,
)
from reservoir.storage.work import Write

_TIGHT_BYTES = 16 * MIB
_STEP_PAGES = 1_024
_STEP_PAGES_WHEN_FULL = 128  # what a step moves has to fit in the WAL
_STEP_SECONDS = 0.005


def make_room(db: Database, headroom: Headroom, path: Path) -> None:
    """Before draining on a full disk: free pages in the database, and an empty WAL."""
    while True:
        _fits(lambda: db.checkpoint(restart=True))
        _fits(lambda: _free_pages(db, path))
        if _fits(lambda: db.checkpoint(restart=True)) or not headroom.release():
            return


def largest_database(path: Path, available: int | None) -> int | None:
    """How large a commit may leave it, if the disk is tight.

    Pages that the file cannot take would stay in the WAL, which could then never start over.
    """
    if available is None or available > _TIGHT_BYTES:
        return None
    return size_of(path) + max(available - admission.MARGIN_BYTES, 0)


def give_way(db: Database, headroom: Headroom, path: Path) -> bool:
    had_spare = has_spare(db)
    make_room(db, headroom, path)
    return (had_spare and not has_spare(db)) or headroom.release()


def checkpoint(db: Database, headroom: Headroom, path: Path) -> None:
    if not _fits(lambda: db.checkpoint(restart=size_of(headroom.wal) > WAL_BYTES)):
        make_room(db, headroom, path)


def trim_wal(db: Database, headroom: Headroom) -> None:
    """Only now and then: cutting it after every large commit would make each sync much dearer."""
    if size_of(headroom.wal) <= WAL_BYTES or not db.checkpoint():
        return
    db.pragma("journal_size_limit", WAL_BYTES)
    try:
        db.touch()  # the limit is applied by the commit that starts the WAL over
    finally:
        db.pragma("journal_size_limit", -1)


def restore_headroom(db: Database, headroom: Headroom) -> None:
    """Make it whole if there is room, and record in the ledger whether it is."""
    if _is_recorded_rightly(db, headroom):
        return
    with db.transaction():
        if _has_room_to_restore(db, headroom):
            _fits(lambda: headroom.restore(db))
        if not db.in_transaction:  # SQLite gave up on the spare row
            db.begin()
        _record_spent(db, headroom.missing_bytes(db) > 0)
    db.checkpoint()


def reclaim(write: Write) -> bool:
    """Give free pages back to the filesystem. Returns whether more could go."""
    db = write.db
    if write.ledger.headroom_spent:
        keep = SPARE_PAGES  # draining lives on these
    else:
        keep = 0 if write.under_pressure() else db.pragma("page_count") // 16
    if (surplus := db.pragma("freelist_count") - keep) <= 0:
        return False
    step = min(surplus, _STEP_PAGES_WHEN_FULL if write.under_pressure() else _STEP_PAGES)
    deadline = time.monotonic() + _STEP_SECONDS
    with closing(db.execute(f"PRAGMA incremental_vacuum({step})")) as pages:
        for _ in pages:
            if time.monotonic() > deadline:
                break
    write.changed = True
    # Not the surplus: a file whose auto_vacuum was switched off would have one for ever.
    return bool(keep < db.pragma("freelist_count") < keep + surplus)


def _free_pages(db: Database, path: Path) -> None:
    """Spend the spare row, and move what lies beyond the end of the file into its place."""
    with db.transaction():
        if has_spare(db):
            spend_spare(db)
            _record_spent(db, True)
        if (beyond := db.pragma("page_count") - size_of(path) // PAGE_BYTES) > 0:
            db.execute(f"PRAGMA incremental_vacuum({beyond})").fetchall()


def _is_recorded_rightly(db: Database, headroom: Headroom) -> bool:
    spent = ledger.load(db).headroom_spent
    if not headroom.missing_bytes(db):
        return not spent
    return bool(spent) and not _has_room_to_restore(db, headroom)


def _has_room_to_restore(db: Database, headroom: Headroom) -> bool:
    available = headroom.disk().available
    return available is None or available >= headroom.missing_bytes(db) + admission.MARGIN_BYTES


def _record_spent(db: Database, spent: bool) -> None:
    db.execute(
        "UPDATE reservoir_ledger SET headroom_spent = ?1 WHERE headroom_spent != ?1", (spent,)
    )


def _fits(attempt: Callable[[], object]) -> bool:
    """Whether it ran without meeting a full disk. Any other failure is raised."""
    try:
        with translated():
            attempt()
    except StorageFailed as error:
        if error.reason != "storage_full":
            raise
        return False
    return True
