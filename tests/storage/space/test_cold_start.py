"""Starting on a disk that is already full."""

import os
import signal
from base64 import b64decode
from functools import partial

import pytest

from reservoir import StorageFailed
from tests.compat.stored import Clock
from tests.faults.contents import drain, found_at
from tests.faults.format_1 import add_backlog, released_file
from tests.storage.space.backlog import FEW, MANY, PAGE_SIZED, assert_reopens, opened, refusal
from tests.storage.space.tmpfs import MIB, on_both, run_until_killed
from tests.support import free_port
from tests.support.server import Server, run, wait_for


def stopped(disk, backlog=FEW):
    backlog.store(opened(disk)).close()
    assert not disk.file("-wal").exists()


def killed(disk, backlog=FEW):
    run_until_killed(lambda: backlog.store(opened(disk)))
    assert disk.file("-wal").exists()


after_a_stop_or_a_kill = pytest.mark.parametrize("end", [stopped, killed])


@on_both
@after_a_stop_or_a_kill
@pytest.mark.parametrize("rival", [False, True], ids=["alone", "rival"])
def test_it_starts_refuses_drains_and_reopens(disk, end, rival):
    end(disk, PAGE_SIZED)
    disk.fill()
    # The rival comes second: SQLite refills the WAL's index as it starts, and could lose that race.
    with opened(disk) as buffer, disk.full(rival):
        assert refusal(buffer) == "storage_full"
        assert PAGE_SIZED.drain(buffer) == PAGE_SIZED.seqs
    disk.unfill()
    with opened(disk) as buffer:
        assert_reopens(buffer)


@after_a_stop_or_a_kill
def test_many_streams_and_copies_start_and_drain(disk, end):
    end(disk, backlog := FEW.across(MANY))
    disk.lose_ballast()
    with opened(disk) as buffer, disk.kept_full():
        assert backlog.drain(buffer) == backlog.seqs
        assert buffer.check() == []


@pytest.mark.parametrize("sample", ["closed", "killed"])
def test_a_file_of_format_1_is_migrated_and_drained(disk, sample):
    add_backlog(released_file(disk.folder, sample), FEW.count, FEW.size)
    disk.lose_ballast()
    clock = Clock(3_600)  # every lease and delay has ended
    held = found_at(disk.db, clock)
    waiting = [(seq, body) for seq, state, *_, body in held if state in ("pending", "replaying")]
    disk.fill()
    with opened(disk, clock=clock) as buffer, disk.kept_full():
        assert sorted((event.seq, event.body) for event in drain(buffer)) == waiting
        assert refusal(buffer) == "storage_full"
    disk.unfill()
    with opened(disk, clock=clock) as buffer:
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


@after_a_stop_or_a_kill
def test_looking_at_a_full_disk_does_not_cost_the_next_start_its_room(disk, end):
    end(disk)
    disk.lose_ballast()
    for command in ("status", "check"):
        assert run(command, "--db", disk.db).returncode == 0
        disk.fill()
    with opened(disk) as buffer:
        assert FEW.drain(buffer) == FEW.seqs


def test_a_full_disk_can_be_started_on_again_and_again(disk):
    stopped(disk)
    drained = []
    for _ in range(12):
        disk.fill()
        with opened(disk) as buffer:
            buffer.ack(events := buffer.claim(100))
            drained += (event.seq for event in events)
    with opened(disk) as buffer:
        assert drained + FEW.drain(buffer) == FEW.seqs


def test_a_start_with_room_for_only_part_of_the_headroom_drains_when_that_is_taken_too(disk):
    stopped(disk)
    os.truncate(disk.file("-headroom"), 0)
    disk.fill(leaving=7 * MIB)
    with opened(disk) as buffer:
        assert disk.file("-wal").stat().st_size >= 3 * MIB
        with disk.kept_full():
            assert FEW.drain(buffer) == FEW.seqs


def test_a_new_file_on_a_full_disk_is_refused_and_can_be_made_later(disk):
    disk.fill()
    with pytest.raises(StorageFailed, match="storage_full"):
        opened(disk)
    disk.unfill()
    with opened(disk) as buffer:
        assert_reopens(buffer)


def test_a_read_only_filesystem_is_named(disk):
    stopped(disk)
    disk.make_read_only()
    with pytest.raises(StorageFailed, match="storage_read_only"):
        opened(disk)


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_restarted_on_a_full_disk_refuses_drains_and_reopens_unasked(disk, end):
    stopped(disk, PAGE_SIZED)
    with Server(disk.db, "--reserve-bytes", "8MiB") as server:
        disk.fill()
        server.stop(end)
    disk.fill()

    with Server(disk.db) as server:
        refused = server.post("/v1/events", b"one more")
        assert (refused.status, refused.json()["reason"]) == (503, "disk_reserve")
        assert (server.get("/readyz").status, server.get("/healthz").status) == (503, 200)
        seqs = []
        while (claim := server.post("/v1/claims", {"limit": 1000}).json())["events"]:
            for event in claim["events"]:
                assert b64decode(event["body_base64"]) == PAGE_SIZED.body(event["seq"])
            assert server.post(f"/v1/claims/{claim['token']}/ack").status == 200
            seqs += (event["seq"] for event in claim["events"])
        assert seqs == PAGE_SIZED.seqs

        disk.unfill()
        wait_for(lambda: server.get("/readyz").status == 200, "admission to reopen")
        assert server.post("/v1/events", b"room again").status == 202


def test_a_server_with_no_room_for_a_new_stream_starts_and_makes_it_later(disk):
    stopped(disk)
    disk.fill()
    env = {
        "RESERVOIR_STREAMS__NEW__MAX_KEYS": "9",
        "RESERVOIR_STREAMS__DEFAULT__MAX_KEYS": "8",
        "RESERVOIR_STREAMS__NEW__FORWARD_TO": f"http://127.0.0.1:{free_port()}/",
    }
    with Server(disk.db, env=env) as server:
        assert server.post("/v1/streams/new/events", 1).json()["reason"] == "storage_full"
        assert server.get("/v1/streams/default/capacity").json()["retention"]["max_keys"] == 8
        assert server.post("/v1/claims").json()["events"]
        disk.unfill()
        wait_for(lambda: server.post("/v1/streams/new/events", 1).status == 202, "the stream")
        server.wait_for_log("stream new: forwarding to .* is failing")


def test_a_reload_on_a_full_disk_rotates_a_token_and_makes_its_new_stream_later(disk, tmp_path):
    stopped(disk)
    (config := tmp_path / "reservoir.toml").write_text('ingest_token = "old"')
    with Server(disk.db, "--config", config) as server:
        disk.fill()
        config.write_text('ingest_token = "new"\nmax_keys = 8\n[streams.new]')
        assert server.reload() is None
        post = partial(server.post, "/v1/streams/new/events", 1, {"Authorization": "Bearer new"})
        assert post().json()["reason"] == "storage_full"
        assert server.get("/v1/capacity").json()["retention"]["max_keys"] == 8
        disk.unfill()
        wait_for(lambda: post().status == 202, "the stream")


def test_a_peers_file_that_was_copied_as_a_hole_does_not_kill_the_start(disk):
    stopped(disk)
    with disk.file("-peers").open("wb") as peers:
        peers.truncate(4096)
    disk.fill()
    for command in ("status", "check"):
        assert run(command, "--db", disk.db).returncode == 0
    with opened(disk) as buffer:
        assert FEW.drain(buffer) == FEW.seqs
