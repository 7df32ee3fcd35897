"""Translates SQLite's and the system's errors into `StorageFailed`, with the right reason."""

import errno
import resource
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import apsw

from reservoir.model import admission
from reservoir.model.admission import Shortage
from reservoir.model.errors import ReservoirError, StorageFailed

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
    errno.EROFS: "storage_read_only",
    errno.EACCES: "storage_read_only",
}
SHORTAGE_BY_ERRNO: dict[int | None, Shortage] = {
    errno.EDQUOT: Shortage.QUOTA,
    errno.EFBIG: Shortage.FILE_SIZE,
}


def failure(error: Exception, shortage: Shortage | None = None) -> StorageFailed:
    if isinstance(error, OSError):
        shortage = SHORTAGE_BY_ERRNO.get(error.errno)
        reason = _BY_ERRNO.get(error.errno, "storage_io")
    elif _code(error) == apsw.SQLITE_IOERR_SHMSIZE:
        reason = "storage_full"
    else:
        reason = _BY_CLASS.get(type(error), "storage_io")
    if shortage:
        return admission.storage_full(shortage)
    return StorageFailed(reason, str(error) or type(error).__name__)


def commit_failure(error: apsw.Error, shortage: Shortage | None = None) -> ReservoirError:
    """If COMMIT fails after writing all of its pages to the WAL, a restart may still find it."""
    if isinstance(error, apsw.ConstraintError):
        return ReservoirError("conflict", str(error))  # a caller's deferred foreign key
    if isinstance(error, apsw.IOError) and _code(error) != apsw.SQLITE_IOERR_WRITE:
        cause = admission.storage_full(shortage).detail if shortage else error
        return StorageFailed("outcome_unknown", f"the commit may or may not last: {cause}")
    return failure(error, shortage)


def file_size_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


@contextmanager
def as_storage_failures() -> Iterator[None]:
    try:
        yield
    except apsw.Error as error:
        raise failure(error) from error
    except OSError as error:
        if is_from_signal_handler(error):
            raise
        raise failure(error) from error


@contextmanager
def tolerated(kind: type[OSError] = OSError) -> Iterator[None]:
    """Like `suppress`, but an error that a signal handler raised still gets through."""
    try:
        yield
    except kind as error:
        if is_from_signal_handler(error):
            raise


def is_from_signal_handler(error: OSError) -> bool:
    """Whether a signal handler raised it, in the middle of whatever was running here."""
    # The system's own errors have an errno, except where a sandbox forbids a call.
    if error.errno is None and not isinstance(error, PermissionError):
        return True
    # A handler's error may have an errno too. But Python passes a handler the frame that it
    # interrupted, so look in the traceback for a function that holds its caller's frame.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for outer, inner in pairwise(frames):
        for value in inner.f_locals.values():
            if any(item is outer for item in (value if type(value) is tuple else (value,))):
                return True
    return False


def _code(error: Exception) -> int | None:
    return getattr(error, "extendedresult", None)
