"""Plain file operations, and the names of a reservoir's files. The ARS adapter uses them too."""

import fcntl
import os
from pathlib import Path
from typing import NamedTuple, Self

_RESTING_FILE_BYTES = 256 * 1024


class Sidecars(NamedTuple):
    """The files that may lie beside a database. The first three are SQLite's."""

    wal: Path
    shm: Path
    journal: Path
    peers: Path
    headroom: Path
    headroom_wal: Path
    headroom_shm: Path
    headroom_probe: Path

    @classmethod
    def of(cls, database: Path) -> Self:
        """Each is named after its field: `headroom_wal` is x.db-headroom-wal."""
        return cls(*(Path(f"{database}-{name.replace('_', '-')}") for name in cls._fields))


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def shrink_headroom(database: Path) -> None:
    """Give back most of the headroom of a closed reservoir that has no backlog to drain.

    What stays lets it open on a full disk and commit a little. Its next start restores the rest.
    """
    files = Sidecars.of(database)
    if files.wal.exists():  # It is open somewhere, or was closed on a full disk.
        return
    if size_of(files.headroom_wal) > _RESTING_FILE_BYTES:
        # Moved aside first: a process that starts just now may link this file as its live WAL.
        aside = files.headroom_wal.rename(files.headroom_probe)
        if aside.stat().st_nlink > 1:
            aside.unlink()
        else:
            os.truncate(aside, _RESTING_FILE_BYTES)
            aside.rename(files.headroom_wal)
    if size_of(files.headroom) > _RESTING_FILE_BYTES:
        os.truncate(files.headroom, _RESTING_FILE_BYTES)


def sync(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full_sync)
    else:
        os.fsync(descriptor)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
