"""SQLite's and the system's errors, as reasons."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from reservoir.errors import ReservoirError, StorageFailed

FAULTS = (apsw.Error, OSError)

_BY_CLASS: dict[type[Exception], str] = {
    apsw.FullError: "storage_full",
    apsw.ReadOnlyError: "storage_read_only",
    apsw.BusyError: "storage_busy",
    apsw.LockedError: "storage_busy",
    apsw.ProtocolError: "storage_busy",
    apsw.CorruptError: "storage_corrupt",
    apsw.NotADBError: "storage_corrupt",
    # The core's own statements fail in these ways only if its tables were tampered with.
    apsw.SQLError: "storage_corrupt",
    apsw.ConstraintError: "storage_corrupt",
}
_BY_ERRNO: dict[int | None, str] = {
    errno.ENOSPC: "storage_full",
    errno.EDQUOT: "storage_full",
    errno.EROFS: "storage_read_only",
    errno.EACCES: "storage_read_only",
}


def failure(error: Exception) -> StorageFailed:
    if isinstance(error, OSError):
        reason = _BY_ERRNO.get(error.errno, "storage_io")
    elif _code(error) == apsw.SQLITE_IOERR_SHMSIZE:
        reason = "storage_full"
    else:
        reason = _BY_CLASS.get(type(error), "storage_io")
    return StorageFailed(reason, str(error) or type(error).__name__)


def commit_failure(error: apsw.Error) -> ReservoirError:
    """A commit whose frames were all written may be found after a restart, synced or not."""
    if isinstance(error, apsw.ConstraintError):
        return ReservoirError("conflict", str(error))  # a caller's deferred foreign key
    if isinstance(error, apsw.IOError) and _code(error) != apsw.SQLITE_IOERR_WRITE:
        return StorageFailed("outcome_unknown", f"the commit may or may not last: {error}")
    return failure(error)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise failure(error) from error


def _code(error: Exception) -> int | None:
    return getattr(error, "extendedresult", None)
