"""A real, small filesystem, and the programs that fill it."""

import ctypes
import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

MIB = 1024 * 1024

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000

fork = multiprocessing.get_context("fork")


def _unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter_namespace():
    """What `unshare -Urm` does: from here on any user may mount, and nobody else sees it."""
    user, group = os.geteuid(), os.getegid()
    _unshare(_CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


class Disk:
    def __init__(self, folder):
        self.folder = folder
        self.db = folder / "events.db"
        self._filler = folder / "filler"

    def mount(self):
        enter_namespace()
        self.folder.mkdir()
        self._mount("-t", "tmpfs", "-o", f"size={64 * MIB},nr_inodes=256", "tmpfs")

    def make_read_only(self):
        self._mount("-o", "remount,bind,ro")

    @property
    def free_bytes(self):
        return shutil.disk_usage(self.folder).free

    def file(self, suffix):
        return Path(f"{self.db}{suffix}")

    def fill(self, leaving=0):
        if (size := self.free_bytes - leaving) > 0:
            with self._filler.open("ab") as file:
                try:
                    os.posix_fallocate(file.fileno(), file.tell(), size)
                except OSError as error:  # someone else was quicker
                    assert error.errno == errno.ENOSPC

    def use_up_inodes(self):
        with pytest.raises(OSError, match="No space"):
            while True:
                os.close(tempfile.mkstemp(prefix="empty-", dir=self.folder)[0])

    def free_inodes(self):
        for path in self.folder.glob("empty-*"):
            path.unlink()

    def lose_ballast(self):
        os.truncate(self.file("-headroom"), 0)
        self._fill_to_the_brim()

    def unfill(self):
        self._filler.unlink()

    def full(self, rival):
        self._fill_to_the_brim()
        return self.kept_full() if rival else nullcontext()

    @contextmanager
    def kept_full(self):
        """Another process takes each block that is freed, and has won the ballast already."""

        def take_everything():
            while True:
                self.fill()
                time.sleep(0.0002)

        self.lose_ballast()
        rival = fork.Process(target=take_everything)
        rival.start()
        try:
            yield
            assert rival.is_alive()
        finally:
            rival.kill()
            rival.join()

    def _fill_to_the_brim(self):
        # ext4 shows some blocks as free only once its journal has been written.
        subprocess.run(["sync", "--file-system", self.folder], check=True)
        before = None
        while before != (before := self.free_bytes):  # its very last block may fit no file
            self.fill()

    def _mount(self, *arguments):
        subprocess.run(["mount", *arguments, self.folder], check=True)


class Ext4(Disk):
    """An image on a loop device, which only root may mount. It is let go when the process ends."""

    def mount(self):
        _unshare(_CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        self.folder.mkdir()
        image = self.folder.with_suffix(".img")
        # With no blocks reserved for root, who is running this.
        options = ["-q", "-b", "4096", "-m", "0", "-N", "256"]
        subprocess.run(["mkfs.ext4", *options, image, "80M"], check=True, capture_output=True)
        self._mount("-o", "loop", image)
        image.unlink()


on_ext4 = pytest.mark.parametrize("disk", [Ext4], ids=["ext4"], indirect=True)
on_both = pytest.mark.parametrize("disk", [Disk, Ext4], ids=["tmpfs", "ext4"], indirect=True)


def needs_root():
    if os.geteuid():
        pytest.skip("only root may do this")


def run_until_killed(work):
    """Run `work` in another process, which gets SIGKILL while what it returns is still open."""

    def run():
        _still_open = work()
        os.kill(os.getpid(), signal.SIGKILL)

    process = fork.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
