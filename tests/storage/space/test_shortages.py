"""No room, though the filesystem has bytes free: a quota, a file size limit, or no inodes."""

import ctypes
import errno
import os
import resource
import signal

import apsw
import pytest

from reservoir import Reservoir, StorageFailed
from reservoir.storage.space.headroom import Disk, Headroom
from tests.storage.space.backlog import FEW, PAGE_SIZED, assert_reopens, maintain, opened
from tests.storage.space.test_cold_start import after_a_stop_or_a_kill, stopped
from tests.storage.space.tmpfs import MIB, on_both
from tests.support import noise

_PWRITE = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64, use_errno=True
)


class Quota:
    """Few kernels let a test set one, so this is a really full disk that speaks like a quota.

    Writes fail with EDQUOT, SQLite's too, while plenty is said to be free.
    """

    named = "quota"

    def __init__(self, disk):
        self._disk = disk

    def impose(self, leaving=0):
        pwrite, write = _PWRITE(("pwrite64", ctypes.CDLL(None))), os.write

        def sqlite_writes(*arguments):
            written = pwrite(*arguments)
            if written < 0 and ctypes.get_errno() == errno.ENOSPC:
                ctypes.set_errno(errno.EDQUOT)
            return written

        def python_writes(*arguments):
            try:
                return write(*arguments)
            except OSError as error:
                assert error.errno == errno.ENOSPC
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)) from None

        # The test has this process to itself, so none of this is undone.
        Quota.hook = _PWRITE(sqlite_writes)
        vfs = apsw.VFS("quota", "unix")
        for call in ("pwrite", "pwrite64"):
            if vfs.xGetSystemCall(call):
                vfs.xSetSystemCall(call, ctypes.cast(Quota.hook, ctypes.c_void_p).value)
        os.write = python_writes
        Headroom.disk = lambda _: Disk(10**10, 10**11)
        self._disk.fill(leaving)

    def lift(self):
        self._disk.unfill()


class FileSize:
    named = "file size limit"

    def __init__(self, disk):
        self._disk = disk

    def impose(self, leaving=0):
        self._set(self._disk.db.stat().st_size + leaving)

    def lift(self):
        self._set(resource.RLIM_INFINITY)

    def _set(self, limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def append_until_refused(buffer, size=3_900):
    """Returns how many were accepted, and the refusal."""
    accepted = 0
    with pytest.raises(StorageFailed) as refused:
        while True:
            accepted += len(buffer.append_many([noise(size)] * 10))
    return accepted, refused.value


def assert_names(cause, disk, buffer, error):
    assert (error.reason, cause in error.detail) == ("storage_full", True), error
    maintain(buffer)
    with Reservoir.open(disk.db, read_only=True) as onlooker:
        for snapshot in (buffer.snapshot(), onlooker.snapshot()):
            assert (snapshot.limiting, cause in snapshot.action) == ("storage_full", True)


def drain(buffer):
    count = 0
    while events := buffer.claim(1_000):
        count += buffer.ack(events)
    return count


@pytest.mark.parametrize("size", [300, 30_000])
@pytest.mark.parametrize("kind", [Quota, FileSize])
def test_a_shortage_met_while_running_is_named_and_drains(disk, kind, size):
    with FEW.store(opened(disk)) as buffer:
        (shortage := kind(disk)).impose(leaving=MIB // 2)
        accepted, error = append_until_refused(buffer, size)
        assert_names(kind.named, disk, buffer, error)
        assert drain(buffer) == FEW.count + accepted
        shortage.lift()
        assert_reopens(buffer)


@after_a_stop_or_a_kill
@pytest.mark.parametrize("kind", [Quota, FileSize])
def test_a_start_in_a_shortage_names_it_drains_and_so_makes_room(disk, kind, end):
    end(disk, PAGE_SIZED)
    kind(disk).impose()
    with opened(disk) as buffer:
        accepted, error = append_until_refused(buffer)
        assert_names(kind.named, disk, buffer, error)
        assert drain(buffer) == PAGE_SIZED.count + accepted
        assert_reopens(buffer)


def test_a_file_size_limit_is_never_passed_so_its_signal_never_comes(disk):
    stopped(disk)
    FileSize(disk).impose(leaving=8 * MIB)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    with opened(disk) as buffer:
        accepted, error = append_until_refused(buffer, 100_000)
        assert FileSize.named in error.detail
        assert drain(buffer) == FEW.count + accepted > FEW.count


def test_a_file_that_is_already_past_the_size_limit_drains(disk):
    stopped(disk, PAGE_SIZED)
    FileSize(disk).impose(leaving=-15 * MIB)
    with opened(disk) as buffer:
        assert_names(FileSize.named, disk, buffer, append_until_refused(buffer)[1])
        assert PAGE_SIZED.drain(buffer) == PAGE_SIZED.seqs
        assert_reopens(buffer)


@on_both
@after_a_stop_or_a_kill
def test_it_starts_and_drains_with_no_inodes_again_and_again(disk, end):
    end(disk)
    drained = []
    for limit in (1, 100, FEW.count):
        disk.use_up_inodes()
        with opened(disk) as buffer:
            if end is stopped:  # or else it has every file that it needs
                assert_names("inodes", disk, buffer, append_until_refused(buffer)[1])
            buffer.ack(events := buffer.claim(limit))
            drained += (event.seq for event in events)
    with opened(disk) as buffer:
        assert drained + FEW.drain(buffer) == FEW.seqs
        disk.free_inodes()
        assert_reopens(buffer)


def test_a_new_file_with_no_inodes_is_refused_by_name(disk):
    disk.use_up_inodes()
    with pytest.raises(StorageFailed, match=r"storage_full.*inodes"):
        opened(disk)
