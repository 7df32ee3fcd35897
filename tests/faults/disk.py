"""A disk that fails on demand and knows what has been synced, as SQLite's default VFS.

Real files play the page cache. Beside each, the disk keeps the bytes that have been synced and the
writes that have not, so at any moment it can say what a kill or a power cut would leave.
"""

import itertools
import os
from pathlib import Path

import apsw

SECTOR_BYTES = 512

# Each kind of fault: the call that it strikes, and SQLite's code for it.
_FAULTS = {
    "write": ("write", apsw.SQLITE_IOERR_WRITE),
    "full": ("write", apsw.SQLITE_FULL),
    "sync": ("sync", apsw.SQLITE_IOERR_FSYNC),
}
# What a caller is told of each.
REASONS = {"write": "storage_io", "full": "storage_full", "sync": "outcome_unknown"}


class Content:
    """One file. A change is (offset, data), or (length, None) for a truncation."""

    def __init__(self, synced, unsynced=(), dropped=()):
        self.synced = synced
        self.unsynced = list(unsynced)
        # After a failed sync, Linux marks the pages clean: they can be read, but no later sync
        # writes them. Until then a kill keeps them, and a power cut does not.
        self.cached = bytearray(dropped or _changed(synced, self.unsynced))

    def change(self, offset, data):
        self.unsynced.append((offset, data))
        _change(self.cached, offset, data)

    def sync(self):
        self.synced, self.unsynced = _changed(self.synced, self.unsynced), []

    def copy(self):
        return Content(self.synced, self.unsynced, self.cached)


class Moment:
    """The files at one instant, to be laid out in a new folder as a crash would leave them."""

    def __init__(self, disk, folder):
        self._disk = disk
        self._folder = folder
        self._files = {
            path.name: c.copy() for path, c in disk.files.items() if path.parent == folder
        }
        # The headroom is made outside SQLite, and holds only zeros.
        self._headroom = {path.name: path.stat().st_size for path in folder.glob("*-headroom*")}

    def synced(self):
        """All that `after_power_cut()` would lay out."""
        return {name: content.synced for name, content in self._files.items()}, self._headroom

    def after_kill(self):
        """Everything that was written is there, and what was unsynced is still unsynced."""
        return self._lay_out({name: content.copy() for name, content in self._files.items()})

    def after_power_cut(self, random=None):
        """Unsynced writes are gone or, given `random`, some of their sectors are."""
        files = {}
        for name, content in self._files.items():
            landed = _some_sectors(content.unsynced, random) if random else []
            files[name] = Content(_changed(content.synced, landed))
        return self._lay_out(files)

    def _lay_out(self, files):
        path = self._disk.new_path()
        for name, content in files.items():
            path.with_name(name).write_bytes(content.cached)
            self._disk.files[path.with_name(name)] = content
        for name, size in self._headroom.items():
            path.with_name(name).touch()
            os.truncate(path.with_name(name), size)
        return path


class Disk(apsw.VFS):
    """Holds the files under `root`. While it is entered, every new connection goes through it."""

    def __init__(self, root):
        super().__init__(f"faulty-{id(self)}", base="", makedefault=True)
        self.root = root
        self.files = {}
        self.watcher = None  # called before each write and each sync, which it may fail
        self.last_power_cut = None, None  # a case that `after_crashes` opened, and what it found
        self._folders = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unregister()

    def new_path(self):
        self._folders += 1
        folder = self.root / str(self._folders)
        folder.mkdir()
        return folder / "events.db"

    def discard(self, path):
        for file in path.parent.iterdir():
            self.files.pop(file, None)
            file.unlink()
        path.parent.rmdir()

    def moment(self, path):
        return Moment(self, path.parent)

    def attempt(self, call, path):
        if self.watcher:
            self.watcher(call, path)

    def xOpen(self, name, flags):
        path = Path(name.filename() if isinstance(name, apsw.URIFilename) else name or "")
        if not path.is_relative_to(self.root):
            return super().xOpen(name, flags)
        return _File(self, path, name, flags)

    def xDelete(self, name, syncdir):
        self.files.pop(Path(name), None)
        super().xDelete(name, syncdir)

    def excepthook(self, *_):
        """apsw would print each injected error, besides passing it on."""


class _File(apsw.VFSFile):
    def __init__(self, disk, path, name, flags):
        super().__init__("unix", name, flags)
        self._disk = disk
        self._path = path
        if path not in disk.files:
            size = self.xFileSize()
            disk.files[path] = Content(self.xRead(size, 0) if size else b"")
        self._content = disk.files[path]

    def xWrite(self, data, offset):
        self._disk.attempt("write", self._path)
        super().xWrite(data, offset)
        self._content.change(offset, bytes(data))

    def xTruncate(self, length):
        super().xTruncate(length)
        self._content.change(length, None)

    def xSync(self, flags):
        try:
            self._disk.attempt("sync", self._path)
        except apsw.Error:
            self._content.unsynced = []
            raise
        self._content.sync()

    def excepthook(self, *_):
        """As the disk's."""


class Fault:
    """While it is entered, the nth write or sync fails and, if `lasting`, each one after it."""

    def __init__(self, disk, kind, nth=1, *, lasting=False, only=None):
        self.kind, self.struck = kind, False
        self._disk = disk
        self._call, self._code = _FAULTS[kind]
        self._countdown, self._lasting, self._only = nth, lasting, only

    def __enter__(self):
        self._disk.watcher = self._watch
        return self

    def __exit__(self, *_):
        self._disk.watcher = None

    def _watch(self, call, path):
        if call == self._call and self._only in (None, path):
            self._countdown -= 1
            if self._countdown == 0 or (self._countdown < 0 and self._lasting):
                self.struck = True
                raise apsw.exception_for(self._code)


def fault_points(disk, kind, *, lasting=False):
    """A fault at the first call, the second, and so on, up to one that is never reached."""
    for nth in itertools.count(1):
        yield (fault := Fault(disk, kind, nth, lasting=lasting))
        if not fault.struck:
            assert nth > 1
            return


def _change(content, offset, data):
    content.extend(bytes(max(offset - len(content), 0)))
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


def _changed(content, changes):
    if not changes:
        return content
    changed = bytearray(content)
    for change in changes:
        _change(changed, *change)
    return bytes(changed)


def _some_sectors(changes, random):
    share = random.choice((0.5, 0.95, 1.0))
    sectors = []
    for offset, data in changes:
        if data is None:
            sectors.append((offset, None))
            continue
        for start in range(-(offset % SECTOR_BYTES), len(data), SECTOR_BYTES):
            sectors.append((offset + max(start, 0), data[max(start, 0) : start + SECTOR_BYTES]))
    return [sector for sector in sectors if random.random() < share]
