"""The adapter's own errors. They reuse the core's reason codes, and so its HTTP statuses."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reservoir import ReservoirError, StorageFailed


class ObjectsFailed(ReservoirError):
    """An object could not be read or written. `context` has facts that a reply should carry."""

    def __init__(self, reason: str, detail: str, action: str, key: str) -> None:
        super().__init__(reason, detail)
        self.action = action
        self.key = key
        self.context: dict[str, Any] = {}

    def concerning(self, subject: str, **context: Any) -> None:
        """Say what the object was needed for."""
        self.detail = f"{subject}: {self.detail}"
        self.args = (f"{self.reason}: {self.detail}",)
        self.context.update(context)


class ObjectsUnreachable(ObjectsFailed):
    """The directory or bucket is down, absent or refusing. Trying later may help."""

    def __init__(self, key: str, cause: str) -> None:
        action = "Check the directory or bucket and its credentials, then retry."
        super().__init__("storage_io", f"cannot reach {key}: {cause}", action, key)


class ObjectDamaged(ObjectsFailed):
    """The directory or bucket answered, but the object is not what was written."""

    def __init__(self, key: str, problem: str = "is damaged: its hash does not match") -> None:
        action = "Put back a good copy of the object; `ars verify` lists all that are affected."
        super().__init__("storage_corrupt", f"object {key} {problem}", action, key)


class ObjectMissing(ObjectDamaged):
    def __init__(self, key: str) -> None:
        super().__init__(key, "is missing")


class Fenced(ReservoirError):
    """Another store owns the account's objects, so this one may be read but not written."""

    def __init__(self, detail: str) -> None:
        super().__init__("conflict", detail)
        self.action = (
            "Use the store that owns the account. `ars export-unmirrored` saves what only this one "
            "has; then move its database aside, and run `ars restore` if it is to be the owner."
        )


class FormatTooNew(ReservoirError):
    def __init__(self, subject: str, found: int, known: int) -> None:
        detail = f"{subject} has version {found}, and this release reads up to version {known}"
        super().__init__("conflict", detail)
        self.action = "Upgrade ingress-reservoir."


class PolicyViolation(ReservoirError):
    """A runtime enforcer stopped something that a storage policy forbids."""

    def __init__(self, policy: str, detail: str) -> None:
        super().__init__("forbidden", f"{detail} ({policy})")
        self.action = "Change the code or the data so that the cited policy holds."
        self.policy = policy


@contextmanager
def local_files(what_failed: str) -> Iterator[None]:
    """Turn an OSError from the local disk into the `StorageFailed` that the core would raise."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        reason = "storage_full" if is_full else "storage_io"
        raise StorageFailed(reason, f"{what_failed}: {error.strerror}") from error
