"""Starting on a disk that is already full."""

import pytest

from tests.disk.backlog import FEW, PAGE_SIZED, assert_reopens, opened, refusal
from tests.disk.tmpfs import MIB, run_until_killed


def stopped(disk, backlog=FEW):
    backlog.store(opened(disk)).close()
    assert not disk.file("-wal").exists()


def killed(disk, backlog=FEW):
    run_until_killed(lambda: backlog.store(opened(disk)))
    assert disk.file("-wal").exists()


after_a_stop_or_a_kill = pytest.mark.parametrize("end", [stopped, killed])


def assert_refuses_and_drains(disk, backlog=FEW):
    with opened(disk) as buffer:
        assert refusal(buffer) == "storage_full"
        assert backlog.drain(buffer) == backlog.seqs


@after_a_stop_or_a_kill
@pytest.mark.parametrize("rival", [False, True], ids=["alone", "rival"])
def test_it_starts_refuses_drains_and_reopens(disk, end, rival):
    end(disk, PAGE_SIZED)
    with disk.full(rival):
        assert_refuses_and_drains(disk, PAGE_SIZED)
    disk.unfill()
    with opened(disk) as buffer:
        assert_reopens(buffer)


@after_a_stop_or_a_kill
def test_starting_neither_frees_nor_needs_a_block(disk, end):
    end(disk)
    disk.fill()
    index = disk.file("-shm" if end is killed else "-headroom-shm")
    blocks = index.stat().st_ino
    with opened(disk):
        assert disk.file("-shm").stat().st_ino == blocks
        assert disk.file("-headroom").stat().st_size == 4 * MIB
        assert disk.free_bytes == 0
