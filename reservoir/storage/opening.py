"""From a path to a connection even if the disk is full. Only a writer migrates the file."""

import logging
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from reservoir.files import size_of
from reservoir.model import admission
from reservoir.model.admission import Shortage
from reservoir.model.errors import InvalidRequest, ReservoirError, StorageFailed
from reservoir.model.limits import (
    MAX_INTEGER,
    Compression,
    Limits,
    Retention,
    StoredSettings,
    check_types,
    checked_integer,
)
from reservoir.storage import clock
from reservoir.storage.clock import Clock
from reservoir.storage.ledger import books, stored_settings
from reservoir.storage.space import reclaiming
from reservoir.storage.space.headroom import WAL_BYTES, Headroom
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import BUSY_SECONDS, PAGE_BYTES, Database, Durability
from reservoir.storage.sqlite.faults import as_storage_failures

log = logging.getLogger(__name__)

_MIGRATION_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Options:
    """The keywords of `Reservoir.open`."""

    limits: Limits | None
    retention: Retention | None
    compression: Compression | None
    durability: Durability
    create: bool
    read_only: bool
    owner: str | None
    first_seq: int
    auto_maintain: bool
    clock: Clock

    def __post_init__(self) -> None:
        check_types(self.limits, self.retention, self.compression)
        if self.durability not in ("full", "process"):
            raise InvalidRequest("durability must be full or process")
        if self.owner is not None and not (isinstance(self.owner, str) and self.owner):
            raise InvalidRequest("owner must be a name")
        checked_integer("first_seq", self.first_seq, 1, MAX_INTEGER // 2)

    def new_settings(self) -> StoredSettings:
        return self.over(StoredSettings(Limits(), Retention(), self.owner))

    def over(self, stored: StoredSettings) -> StoredSettings:
        return stored.changed(self.limits, self.retention, self.compression)


class _OpenElsewhere(Exception):
    """The file must be migrated, and another connection has it open."""


def connect(path: Path, headroom: Headroom, options: Options) -> Database:
    may_create = options.create and not options.read_only
    with as_storage_failures():
        _look_before_opening(path, headroom, options, may_create)
        if not options.read_only:
            headroom.match_database()  # in case the database's mode or owner has changed
        if shortage := _no_room_for_a_wal(headroom, options):
            headroom.install_standbys()
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db = _connect(path, headroom, options, may_create)
        except _OpenElsewhere:
            if time.monotonic() >= deadline:
                raise _not_migrated(path) from None
            # It may be another new process, which is also waiting to have the file to itself.
            time.sleep(random.uniform(0, _MIGRATION_RETRY_SECONDS))
        except StorageFailed as error:
            # SQLite does not wait when two processes switch one new file to WAL.
            if error.reason == "storage_busy" and time.monotonic() < deadline:
                time.sleep(0.01)
            elif not _made_room(error, headroom, shortage):
                raise _cannot_open(path, error, shortage) from error
        else:
            if shortage in admission.HIDDEN_SHORTAGES and not options.read_only:
                db.shortage = shortage
            return db


def _look_before_opening(
    path: Path, headroom: Headroom, options: Options, may_create: bool
) -> None:
    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder; name a file in it")
    if not options.read_only and path.parent.is_dir() and not os.access(path.parent, os.W_OK):
        raise StorageFailed("storage_read_only", f"the folder {path.parent} is not writable")
    # Look at the WAL before the database: another process may be creating one after the other.
    had_wal = size_of(headroom.wal) > 0
    if not path.exists():
        if not path.parent.is_dir():
            raise ReservoirError("not_found", f"the folder {path.parent} does not exist")
        if not may_create:
            raise _not_found(path)
        if had_wal:
            raise ReservoirError(
                "conflict",
                f"{path} is gone, but {headroom.wal.name} may hold accepted events. "
                "Put the database back, or delete that file too to start afresh",
            )
        options.new_settings()  # wrong settings must leave no file behind
        headroom.discard()
    # SQLite treats a file of one byte as empty. A -headroom file shows that it once held data.
    elif headroom.exists() and size_of(path) <= 1:
        raise StorageFailed("storage_corrupt", f"{path} held a reservoir, and is now empty")


def _connect(path: Path, headroom: Headroom, options: Options, may_create: bool) -> Database:
    with as_storage_failures():
        found_wal = headroom.wal.exists()
        db = Database(path, create=may_create)
        try:
            found = schema.version(db)
            if found == 0 and not may_create:
                raise _not_found(path)
            if options.read_only:
                db.prepare_to_read()
            else:
                _prepare_to_write(db, headroom, found, options)
        except BaseException:
            if found_wal:
                db.leave_files_on_close()
            db.close()
            raise
        if options.read_only and found_wal:
            db.leave_files_on_close()
        return db


def _prepare_to_write(db: Database, headroom: Headroom, found: int, options: Options) -> None:
    if db.readonly("main"):
        raise StorageFailed("storage_read_only", "the file is not writable")
    db.prepare_to_write(options.durability)
    if found == 0:
        db.execute(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL")
    if db.pragma("journal_mode", "WAL") != "wal":
        raise StorageFailed("storage_io", "its filesystem cannot hold a write-ahead log")
    if found == 0:
        schema.migrate(db, _first_ledger(db, options))
    elif found < len(schema.MIGRATIONS):
        _migrate(db, headroom, options)


def _migrate(db: Database, headroom: Headroom, options: Options) -> None:
    """An older release would not notice a migration, so nobody else may have the file open."""
    while True:
        try:
            with as_storage_failures(), db.alone():
                changed = schema.migrate(db, _first_ledger(db, options))
            if changed:
                log.warning("migrated %s to a format that older releases cannot open", db.filename)
            return
        except StorageFailed as error:
            if error.reason == "storage_busy":
                raise _OpenElsewhere from error
            if error.reason != "storage_full" or not reclaiming.give_way(db, headroom):
                raise


def _first_ledger(db: Database, options: Options) -> Callable[[], None]:
    def fill() -> None:
        first = books.Ledger(options.first_seq, options.first_seq, headroom_spent=1)
        clock.start(options.clock, first)
        books.create(db, first, stored_settings.encode(options.new_settings()))

    return fill


def _no_room_for_a_wal(headroom: Headroom, options: Options) -> Shortage | None:
    available = headroom.disk().available
    if available is not None and available < 2 * WAL_BYTES:
        return Shortage.DISK
    if options.read_only and headroom.wal.exists():
        return None  # opening will create no file, so it needs no room
    return headroom.probe(WAL_BYTES)


def _may_be_full(error: StorageFailed, shortage: Shortage | None) -> bool:
    """When opening fails for lack of room, SQLite often reports only an I/O error."""
    return error.reason == "storage_full" or (error.reason == "storage_io" and bool(shortage))


def _made_room(error: StorageFailed, headroom: Headroom, shortage: Shortage | None) -> bool:
    if shortage is Shortage.FILE_SIZE or not _may_be_full(error, shortage):
        return False
    with as_storage_failures():
        return headroom.release()


def _cannot_open(path: Path, error: StorageFailed, shortage: Shortage | None) -> StorageFailed:
    if shortage and shortage is not Shortage.DISK and _may_be_full(error, shortage):
        return admission.storage_full(shortage, f"cannot open {path}: ")
    return StorageFailed(error.reason, f"cannot open {path}: {error.detail}")


def _not_migrated(path: Path) -> ReservoirError:
    return ReservoirError(
        "conflict",
        f"{path} has an older format, and cannot be migrated while it is open elsewhere: an older "
        "release would go on using it, and misread new events. Stop whatever has it open",
    )


def _not_found(path: Path) -> ReservoirError:
    return ReservoirError("not_found", f"there is no reservoir at {path}")
