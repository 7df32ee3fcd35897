"""The interface that a directory and a bucket share, and opening either by its location."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol, runtime_checkable
from urllib.parse import unquote, urlsplit

from ars_adapter.objects.directory import DirectoryStore
from reservoir import InvalidRequest


@runtime_checkable
class ObjectStore(Protocol):
    """Every method raises `ObjectsUnreachable` when the store is down, absent or refusing."""

    def read(self, key: str) -> Iterator[bytes]:
        """The object in pieces of bounded size, or `ObjectMissing`."""

    def keys(self, prefix: str, after: str = "") -> Iterator[str]:
        """The keys above `after` under a prefix that ends in "/", in no particular order."""

    def create(self, key: str, data: bytes | IO[bytes]) -> bool:
        """Store durably, unless the key is taken. After False, read back what the key holds."""

    def delete(self, key: str) -> None:
        """Remove the object if it is there."""

    def prepare(self) -> None:
        """Make the directory; a bucket is never made. Only a new account asks for this."""


Location = str | os.PathLike[str] | ObjectStore


def open_objects(location: Location) -> ObjectStore:
    """The store at a path, `file:///path` or `s3://bucket/prefix`. Nothing is contacted yet."""
    if isinstance(location, ObjectStore):
        return location
    # The location is never quoted in an error: someone may have put a secret into it.
    usage = "objects must be a directory, file:///absolute/path or s3://bucket/prefix"
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidRequest(usage)
    if "://" not in text:
        # `Path("s3://bucket")` gives this too. As a directory, it would be a backup on this disk.
        if text.lower().startswith("s3:"):
            raise InvalidRequest(f"{usage}, with two slashes")
        return DirectoryStore(Path(text))
    try:
        url = urlsplit(text)
    except ValueError:
        raise InvalidRequest(usage) from None
    if url.query or url.fragment:
        raise InvalidRequest(f"{usage}, without '?' or '#'")
    if url.scheme == "file" and url.netloc in ("", "localhost") and url.path:
        return DirectoryStore(Path(unquote(url.path)))
    if url.scheme != "s3" or not url.netloc:
        raise InvalidRequest(usage)
    if "@" in url.netloc or ":" in url.netloc:
        raise InvalidRequest(f"{usage}; credentials and the endpoint go in AWS_* variables")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", url.netloc):
        raise InvalidRequest(f"{usage}; a bucket's name has letters, digits, '.', '-' and '_'")
    prefix = url.path.strip("/")
    if prefix and (not prefix.isprintable() or {"", ".", ".."} & set(prefix.split("/"))):
        raise InvalidRequest(f"{usage}; the prefix has '//', '.', '..' or an invisible character")
    try:
        from ars_adapter.objects.s3 import S3Store
    except ImportError as error:
        raise InvalidRequest("s3:// objects need ingress-reservoir's s3 extra") from error
    return S3Store(url.netloc, prefix)
