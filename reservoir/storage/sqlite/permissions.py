"""Every file beside the database is as private as the database, and belongs to the same user."""

import os
import stat
from pathlib import Path

from reservoir.storage.sqlite.faults import tolerated


def open_like(database: Path, path: Path, flags: int) -> int:
    """Open or create it. A new file is private until it has the database's mode."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        match(database, path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def match(database: Path, path: Path) -> None:
    """Give `path` the database's mode, group and owner, as far as this user and filesystem may.

    It works by name, since closing a descriptor would drop SQLite's locks on that file. A link is
    left alone: whoever planted it could otherwise have root change any file.
    """
    with tolerated():
        wanted, found = database.stat(), path.lstat()
        if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            return
        owner = wanted.st_uid if os.geteuid() == 0 else found.st_uid
        if (found.st_uid, found.st_gid) != (owner, wanted.st_gid):
            with tolerated():
                os.chown(path, owner, wanted.st_gid, follow_symlinks=False)
        if found.st_mode & 0o777 != wanted.st_mode & 0o777:
            try:
                path.chmod(wanted.st_mode & 0o777, follow_symlinks=False)
            except NotImplementedError:  # a C library from before 2020
                path.chmod(wanted.st_mode & 0o777)
