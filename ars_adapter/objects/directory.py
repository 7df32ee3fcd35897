"""Objects as files. Each is synced, then linked to its name, and then its folder is synced."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ars_adapter.model.enforcers import assert_mirror_off_path
from ars_adapter.model.errors import ObjectMissing, ObjectsUnreachable
from reservoir import files

_PIECE_BYTES = 1024 * 1024
_INCOMING = ".incoming"
_ABANDONED_SECONDS = 86_400


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def read(self, key: str) -> Iterator[bytes]:
        with self._reaching(key):
            try:
                with (self._root / key).open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        yield piece
            except FileNotFoundError:
                self._require_root()
                raise ObjectMissing(key) from None

    def keys(self, prefix: str, after: str = "") -> Iterator[str]:
        with self._reaching(prefix):
            yield from (key for key in self._walk(prefix) if key > after)

    def create(self, key: str, data: bytes | IO[bytes]) -> bool:
        assert_mirror_off_path()
        target = self._root / key
        with self._reaching(key):
            self._make_folder(target.parent)
            self._make_folder(self._root / _INCOMING)
            with tempfile.NamedTemporaryFile(dir=self._root / _INCOMING) as file:
                if isinstance(data, bytes):
                    file.write(data)
                else:
                    shutil.copyfileobj(data, file)
                file.flush()
                files.sync(file.fileno())
                try:
                    os.link(file.name, target)  # Unlike a rename, this never replaces.
                    created = True
                except FileExistsError:
                    created = False
            # Sync even if the file existed, because its maker may have died before doing so.
            files.sync_path(target.parent)
        return created

    def delete(self, key: str) -> None:
        assert_mirror_off_path()
        target = self._root / key
        with self._reaching(key):
            target.unlink(missing_ok=True)
            with suppress(OSError):  # This removes the folder only if it is empty.
                target.parent.rmdir()
            self._sweep_incoming()

    def prepare(self) -> None:
        assert_mirror_off_path()
        try:
            if not self._root.is_dir():
                self._root.mkdir(parents=True, exist_ok=True)
                files.sync_path(self._root.parent)
        except OSError as error:
            raise ObjectsUnreachable(str(self._root), error.strerror or str(error)) from error

    def _walk(self, prefix: str) -> Iterator[str]:
        try:
            entries = os.scandir(self._root / prefix)
        except FileNotFoundError:
            self._require_root()
            return
        with entries:
            for entry in entries:
                if entry.is_dir():
                    yield from self._walk(f"{prefix}{entry.name}/")
                elif not entry.name.startswith("."):
                    yield prefix + entry.name

    def _make_folder(self, folder: Path) -> None:
        # The root is never made here: its absence may mean that a volume is not mounted.
        if folder != self._root and not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            files.sync_path(folder.parent)

    def _sweep_incoming(self) -> None:
        """Remove what a killed process left half written."""
        for path in self._root.glob(f"{_INCOMING}/*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()

    def _require_root(self) -> None:
        if not self._root.is_dir():
            raise OSError(errno.ENOENT, "no such directory")

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            self._require_root()
            yield
        except OSError as error:
            raise ObjectsUnreachable(key, f"{self._root}: {error.strerror or error}") from error
