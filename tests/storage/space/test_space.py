"""Space goes back to the filesystem, and nothing grows without a bound."""

from contextlib import closing

import apsw
import psutil
import pytest

from reservoir import CapacityRefused, Limits, NewEvent, Reservoir, Retention, StorageFailed
from tests.storage.space.backlog import FEW, Backlog, assert_reopens, maintain, opened, refusal
from tests.storage.space.tmpfs import MIB
from tests.support import FakeClock, free_port, noise
from tests.support.server import Server


def on_disk(buffer):
    snapshot = buffer.snapshot()
    return snapshot.database_bytes + snapshot.wal_bytes


def test_the_headroom_is_within_sixteen_mebibytes(disk):
    before = disk.free_bytes
    with opened(disk):
        assert 8 * MIB < before - disk.free_bytes < 16 * MIB


def test_fifty_megabytes_drained_and_pruned_go_back_without_a_restart(path):
    backlog, clock = Backlog(5_000, 10_000), FakeClock()
    with backlog.store(Reservoir.open(path, clock=clock, auto_maintain=False)) as buffer:
        assert backlog.drain(buffer) == backlog.seqs
        assert on_disk(buffer) > 50_000_000
        clock.advance(3_600)
        assert buffer.maintain()  # one short step, of many
        assert on_disk(buffer) > 25_000_000
        maintain(buffer)
        assert on_disk(buffer) < 5_000_000


def test_a_reserve_tripped_by_the_backlog_clears_once_that_is_drained(disk):
    with opened(disk, Limits(reserve_bytes=24 * MIB)) as buffer:
        with pytest.raises(CapacityRefused):
            while True:
                buffer.append_many([noise(5_000)] * 100)
        assert refusal(buffer) == "disk_reserve"
        while events := buffer.claim(500):
            buffer.ack(events)
        assert_reopens(buffer)


def test_a_long_reader_delays_no_append_and_the_wal_shrinks_after_it(path):
    with Reservoir.open(path, auto_maintain=False) as buffer:
        with closing(apsw.Connection(str(path))) as other, other:
            other.execute("SELECT count(*) FROM reservoir_events").fetchall()
            Backlog(3_000, 5_000).store(buffer)  # waiting for the reader would be storage_busy
            buffer.maintain()
            assert buffer.snapshot().wal_bytes > 15_000_000
        buffer.maintain()
        assert buffer.snapshot().wal_bytes <= 3 * MIB


def test_endless_flow_levels_off(path):
    retention = Retention(max_delivered_bytes=MIB, max_keys=2_000)
    with Reservoir.open(path, retention=retention, auto_maintain=False) as buffer:
        sizes = []
        for turn in range(60):
            buffer.append_many(NewEvent(noise(500), key=f"{turn}-{n}") for n in range(500))
            buffer.ack(buffer.claim(500))
            maintain(buffer)
            sizes.append(on_disk(buffer))
        snapshot = buffer.snapshot()
    assert max(sizes[30:]) < 1.05 * max(sizes[:15])
    assert (snapshot.key_rows, snapshot.delivered_bytes <= MIB) == (2_000, True)


def test_endless_refusals_grow_nothing(path):
    refused = Backlog(5_000, 50_000)
    with Reservoir.open(path, limits=Limits(max_pending_rows=1), auto_maintain=False) as buffer:
        buffer.append(b"the only one")
        before = on_disk(buffer), psutil.Process().memory_info().rss
        for seq in refused.seqs:
            with pytest.raises(CapacityRefused):
                buffer.append(refused.body(seq), key=str(seq))
        assert (on_disk(buffer), buffer.snapshot().key_rows) == (before[0], 0)
        assert psutil.Process().memory_info().rss - before[1] < 25 * MIB  # a tenth of the bodies


def test_sqlites_own_page_limit_refuses_and_still_drains(path):
    with FEW.store(Reservoir.open(path, auto_maintain=False)) as buffer:
        with buffer.transaction() as tx:
            tx.execute("PRAGMA max_page_count = 1")  # raised to the pages that it has
        with pytest.raises(StorageFailed, match="storage_full"):
            buffer.append(noise(100_000))
        assert buffer.snapshot().pending_rows == FEW.count
        assert FEW.drain(buffer) == FEW.seqs
        assert buffer.check() == []


def test_a_server_starts_on_a_million_pending_events_in_the_memory_of_an_empty_one(path):
    def memory_once_started():
        with Server(path, "--forward-to", f"http://127.0.0.1:{free_port()}") as server:
            server.wait_for_log("is failing")
            return psutil.Process(server.process.pid).memory_info().rss

    with Reservoir.open(path, durability="process") as buffer:
        buffer.append(b"something to forward")
        empty = memory_once_started()
        for _ in range(111):
            buffer.append_many([b"12345678"] * 9_009)
        assert buffer.snapshot().pending_rows == 1_000_000
    assert memory_once_started() < empty + 15 * MIB
