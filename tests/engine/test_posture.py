"""What the snapshot says agrees with what producers have just been told."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest

from reservoir.engine import turn
from tests.support.checks import refused

KIB = 1024


@pytest.mark.parametrize(
    ("reason", "limit", "batch"),
    [("pending_bytes", 20 * KIB, [bytes(14 * KIB)]), ("pending_rows", 12, [b"x"] * 8)],
)
class TestAfterARefusalThatLeavesSomeRoom:
    @pytest.fixture
    def buffer(self, opened, reason, limit, batch):
        buffer = opened(**{f"max_{reason}": limit})
        buffer.append_many(batch)
        assert buffer.snapshot().admitting
        with refused(reason):
            buffer.append_many(batch)
        return buffer

    def test_every_handle_says_so_and_what_fits_is_still_admitted(self, buffer, opened, reason):
        buffer.append(b"small")
        buffer.maintain()
        for handle in (buffer, opened(), opened(read_only=True)):
            assert handle.snapshot().limiting == reason

    def test_it_ends_for_good_once_the_request_would_fit(self, buffer, opened, batch):
        other = opened()
        other.ack(other.claim(100))
        assert buffer.snapshot().admitting
        other.append_many(batch)
        assert buffer.snapshot().admitting

    def test_it_ends_ten_seconds_after_the_last_one(self, buffer, opened, clock, reason, batch):
        looker = opened(read_only=True)
        for _ in range(3):
            clock.advance(6)
            with refused(reason):
                buffer.append_many(batch)
        buffer.close()
        clock.advance(9.9)
        assert looker.snapshot().limiting == reason
        clock.advance(0.2)
        assert looker.snapshot().admitting

    def test_more_refusals_write_nothing(self, buffer, path, clock, reason, batch):
        files = [path, Path(f"{path}-wal")]
        before = [file.read_bytes() for file in files]
        for _ in range(20):
            clock.advance(1)
            with refused(reason):
                buffer.append_many(batch)
        assert [file.read_bytes() for file in files] == before

    def test_the_log_says_so_once(self, buffer, clock, reason, batch, caplog):
        caplog.set_level(logging.INFO, "reservoir")
        for _ in range(20):
            clock.advance(1)
            buffer.maintain()
            with refused(reason):
                buffer.append_many(batch)
        assert caplog.messages == []
        assert reason in caplog.get_records("setup")[-1].getMessage()


def test_a_transaction_that_is_refused_as_a_whole_shows(opened):
    buffer = opened(max_pending_rows=3)
    buffer.append(b"first")
    for _ in range(2):
        with refused("pending_rows"), buffer.transaction() as tx:
            for _ in range(3):
                tx.append(b"x")
        assert buffer.snapshot().limiting == "pending_rows"
    buffer.ack(buffer.claim())
    assert buffer.snapshot().admitting


def test_an_event_too_large_for_the_free_disk_shows(opened, disk):
    buffer = opened(reserve_bytes=None)
    disk.free = 2048 * KIB
    with refused("storage_full"):
        buffer.append(bytes(900 * KIB))
    assert buffer.snapshot().limiting == "storage_full"
    disk.free *= 2
    assert buffer.snapshot().admitting


def test_a_refusal_that_no_room_would_cure_does_not_show(opened):
    buffer = opened(max_pending_bytes=10)
    with refused("event_too_large"):
        buffer.append(bytes(11))
    assert buffer.snapshot().admitting


def test_giving_up_behind_a_long_transaction_shows_in_every_process(opened, monkeypatch):
    monkeypatch.setattr(turn, "BUSY_SECONDS", 0)
    buffer, looker = opened(), opened(read_only=True)
    with ThreadPoolExecutor() as threads, buffer.transaction() as tx:
        tx.append(b"slow")
        assert threads.submit(buffer.append, b"x").exception().reason == "storage_busy"
        assert buffer.snapshot().limiting == looker.snapshot().limiting == "storage_busy"
    assert buffer.snapshot().admitting and looker.snapshot().admitting


def test_a_slow_drain_does_not_fill_the_log(opened, clock, caplog):
    caplog.set_level(logging.INFO, "reservoir")
    buffer = opened(max_pending_rows=1)
    for _ in range(60):
        buffer.append(b"fits")
        with refused("pending_rows"):
            buffer.append(b"does not")
        buffer.ack(buffer.claim())
        clock.advance(1)
        buffer.maintain()
    assert len(caplog.messages) <= 5
    clock.advance(30)
    buffer.maintain()
    assert caplog.messages[-1] == "admitting new events again"


@pytest.mark.parametrize("content", [b"", b"\xff" * 100, Random(0).randbytes(20_000)], ids=len)
def test_a_damaged_peers_file_does_no_harm(opened, path, content):
    opened().close()
    Path(f"{path}-peers").write_bytes(content)
    assert opened(read_only=True).snapshot().admitting
    assert opened().append(b"a").seq == 1


def test_the_age_of_maintenance_is_the_same_in_every_process(opened, clock):
    buffer, looker = opened(), opened(read_only=True)
    assert looker.snapshot().maintenance_age_seconds is None
    buffer.maintain()
    clock.advance(90)
    assert looker.snapshot().maintenance_age_seconds == pytest.approx(90)


def test_a_failure_in_one_process_ends_with_a_write_in_another(opened, monkeypatch):
    monkeypatch.setattr(turn, "BUSY_SECONDS", 0)
    buffer, other, looker = opened(), opened(), opened(read_only=True)
    with ThreadPoolExecutor() as threads, other.transaction():
        threads.submit(other.append, b"x").exception()
    other.close()
    assert looker.snapshot().limiting == "storage_busy"
    buffer.append(b"x")
    assert looker.snapshot().admitting


def test_a_new_file_does_not_inherit_the_damage_of_the_one_before(opened, path):
    with opened() as old:
        path.unlink()
        with refused("storage_corrupt"):
            old.append(b"x")
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    opened()
    assert opened(read_only=True).snapshot().admitting


def test_processes_agree_again_after_the_peers_file_is_deleted(opened, path):
    buffer, looker = opened(max_pending_rows=12), opened(read_only=True)
    buffer.append_many([b"x"] * 8)
    Path(f"{path}-peers").unlink()
    buffer.maintain()
    with refused("pending_rows"):
        buffer.append_many([b"x"] * 8)
    for handle in (looker, opened(read_only=True)):
        assert handle.snapshot().limiting == "pending_rows"
        assert handle.snapshot().maintenance_age_seconds is not None


def test_a_transaction_larger_than_the_whole_quota_does_not_shut_an_empty_reservoir(opened):
    buffer = opened(max_pending_rows=2)
    with refused("pending_rows"), buffer.transaction() as tx:
        for _ in range(3):
            tx.append(b"x")
    assert buffer.snapshot().admitting
