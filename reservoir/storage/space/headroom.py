"""Space that is held back so that a full disk can still be opened and drained.

Every SQLite write needs room in the WAL, and every checkpoint may need room in the database:

    the WAL, kept at 3 MiB          every commit rewrites it in place
    a spare row of 1.25 MiB         deleting it leaves free pages inside the database
    x.db-headroom-wal, 3 MiB        a standby, which becomes the WAL when opening on a full disk
    x.db-headroom-shm, 32 KiB       a standby for the WAL's index, which SQLite empties and refills
    x.db-headroom, 4 MiB            ballast, given back to the filesystem a slice at a time

The first three never pass through the filesystem's free space, so no other program can take them.
"""

import errno
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from reservoir.files import Sidecars, size_of
from reservoir.model.admission import Shortage
from reservoir.model.limits import MIB
from reservoir.storage.sqlite import faults, permissions
from reservoir.storage.sqlite.database import PAGE_BYTES, Database
from reservoir.storage.sqlite.faults import is_from_signal_handler, tolerated

WAL_BYTES = 3 * MIB
SPARE_BYTES = 5 * MIB // 4
SPARE_PAGES = SPARE_BYTES // PAGE_BYTES
BALLAST_BYTES = 4 * MIB

_INDEX_BYTES = 32 * 1024
_SLICE_BYTES = 128 * 1024
_WAL_HEADER_BYTES = 32


class Disk(NamedTuple):
    available: int | None
    total: int | None


class Headroom:
    def __init__(self, path: Path) -> None:
        self._database = path
        self._files = files = Sidecars.of(path)
        self.wal = files.wal
        self._folder = str(path.parent)
        self._sizes = {
            self.wal: WAL_BYTES,
            files.headroom_wal: WAL_BYTES,
            files.headroom_shm: _INDEX_BYTES,
            files.headroom: BALLAST_BYTES,
        }

    def disk(self) -> Disk:
        try:
            usage = os.statvfs(self._folder)
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            return Disk(None, None)
        if not (total := usage.f_blocks * usage.f_frsize):
            return Disk(None, None)  # some network and FUSE filesystems answer with zeros
        return Disk(usage.f_bavail * usage.f_frsize, total)

    def probe(self, size: int) -> Shortage | None:
        """Try to write that much, and say why it fails. Free space does not show a disk quota."""
        if (limit := faults.file_size_limit()) is not None and limit < BALLAST_BYTES:
            return Shortage.FILE_SIZE
        try:
            with ExitStack() as stack:
                # In parts, so that no file passes a limit on its size.
                for start in range(0, size, BALLAST_BYTES):
                    descriptor = permissions.open_like(
                        self._database, self._files.headroom_probe, os.O_WRONLY
                    )
                    stack.callback(os.close, descriptor)
                    self._files.headroom_probe.unlink(missing_ok=True)
                    _write_zeros(descriptor, min(size - start, BALLAST_BYTES))
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            if error.errno == errno.ENOSPC:
                usage = os.statvfs(self._folder)
                return Shortage.INODES if usage.f_files and not usage.f_favail else Shortage.DISK
            # Any other fault is for the write that meets it to report.
            return faults.SHORTAGE_BY_ERRNO.get(error.errno)
        return None

    def match_database(self) -> None:
        """Give the sidecars the database's mode and owner, which may have changed."""
        for path in (*self._sizes, self._files.shm, self._files.peers):
            permissions.match(self._database, path)

    def exists(self) -> bool:
        return self._files.headroom.exists()

    def lacks_standbys(self) -> bool:
        standbys = (self._files.headroom_wal, self._files.headroom_shm)
        return self.exists() and any(size_of(path) < self._sizes[path] for path in standbys)

    def discard(self) -> None:
        for path in (self._files.headroom, self._files.headroom_wal, self._files.headroom_shm):
            path.unlink(missing_ok=True)

    def missing_bytes(self, db: Database) -> int:
        in_files = sum(max(size - size_of(path), 0) for path, size in self._sizes.items())
        return in_files + (0 if has_spare(db) else SPARE_BYTES)

    def restore(self, db: Database) -> None:
        """Call with the write lock held, so that nobody else is writing to the WAL."""
        self._drop_used_standbys()
        for path in self._sizes:
            self.grow(path)
        if not has_spare(db):
            db.execute("INSERT INTO reservoir_spare VALUES (zeroblob(?))", (SPARE_BYTES,))

    def grow(self, path: Path) -> None:
        """Restore one file to its size. As for `restore`, hold the write lock."""
        if (missing := self._sizes[path] - size_of(path)) > 0:
            # SQLite reads the WAL only as far as its checksums hold, so zeros may follow.
            descriptor = permissions.open_like(self._database, path, os.O_WRONLY | os.O_APPEND)
            try:
                _write_zeros(descriptor, missing)
            finally:
                os.close(descriptor)

    def install_standbys(self) -> None:
        """Before connecting on a full disk, make the standby files SQLite's WAL and its index.

        They are linked into place, since a rename would replace a WAL that already exists.
        """
        for standby, name in (
            (self._files.headroom_wal, self.wal),
            (self._files.headroom_shm, self._files.shm),
        ):
            # If this fails, opening goes on to try `release`, and then reports its own failure.
            with tolerated():
                self._drop_used_standbys()
                permissions.match(self._database, standby)
                try:
                    os.link(standby, name)
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT) or is_from_signal_handler(
                        error
                    ):
                        raise
                    # On tmpfs even a link takes an inode, so free one by deleting the standby
                    # index. It is free again after the unlink below, for SQLite to make a new
                    # index.
                    self._files.headroom_shm.unlink()
                    os.link(standby, name)
                standby.unlink()

    def release(self) -> bool:
        """Give some space back to the filesystem. Returns False if none is left to give."""
        if size := size_of(self._files.headroom):
            os.truncate(self._files.headroom, max(size - _SLICE_BYTES, 0))
        elif self._files.headroom_wal.exists():
            self._files.headroom_wal.unlink(missing_ok=True)
        else:
            return False
        return True

    def _drop_used_standbys(self) -> None:
        """Delete a standby that SQLite has used, or its old commits could be replayed one day.

        That happens after a crash between the link and the unlink in `install_standbys`.
        """
        with tolerated(FileNotFoundError):
            if self._files.headroom_shm.stat().st_nlink > 1:  # opening it would drop SQLite's locks
                self._files.headroom_shm.unlink()
        with tolerated(FileNotFoundError), self._files.headroom_wal.open("rb") as file:
            if os.fstat(file.fileno()).st_nlink > 1 or any(file.read(_WAL_HEADER_BYTES)):
                self._files.headroom_wal.unlink()


def has_spare(db: Database) -> bool:
    return bool(db.value("SELECT count(*) FROM reservoir_spare"))


def spend_spare(db: Database) -> None:
    db.execute("DELETE FROM reservoir_spare")


def pages_beyond_file(db: Database) -> int:
    """New pages that are only in the WAL or in memory. The disk still counts their room as free."""
    with faults.as_storage_failures():
        return max(int(db.pragma("page_count")) - size_of(Path(db.filename)) // PAGE_BYTES, 0)


def free_within_file(db: Database, pages: int) -> None:
    """Grow the database until that many pages are free. Call it only if the spare row is gone."""
    db.execute("INSERT INTO reservoir_spare VALUES (zeroblob(?))", (pages * PAGE_BYTES,))
    spend_spare(db)


def _write_zeros(descriptor: int, size: int) -> None:
    while size > 0:
        size -= os.write(descriptor, bytes(min(size, MIB)))
