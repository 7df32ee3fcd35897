"""Making, copying to and dropping streams when there is little room or none."""

import asyncio
import json

import pytest

from reservoir import (
    AsyncReservoir,
    Limits,
    NewEvent,
    Reservoir,
    ReservoirError,
    StorageFailed,
    Unfinished,
)
from reservoir.http import Door, HttpSettings, create_app, listen
from reservoir.model.streams import MAX_STREAMS
from reservoir.storage.ledger import streams
from tests.http.client import Client
from tests.storage.space.backlog import FEW, Backlog, assert_reopens, maintain, opened
from tests.storage.space.tmpfs import MIB
from tests.support import noise


def assert_keeps_its_headroom(buffer, disk):
    maintain(buffer)
    assert buffer.snapshot().headroom_intact
    assert disk.file("-headroom").stat().st_size == 4 * MIB


def test_streams_are_made_until_there_is_no_room_and_the_rest_goes_on(disk):
    with FEW.store(opened(disk)) as buffer:
        maintain(buffer)
        disk.fill(leaving=2 * MIB)
        with pytest.raises(StorageFailed, match="storage_full"):
            for number in range(1, MAX_STREAMS):
                buffer.stream(f"s{number}")
        assert len(buffer.snapshot().streams) == number > 1
        assert_keeps_its_headroom(buffer, disk)

        with disk.kept_full():
            with pytest.raises(StorageFailed, match="storage_full"):
                buffer.stream("late")
            changed = buffer.stream("s1", limits=Limits(max_pending_rows=7))
            assert changed.snapshot().limits.max_pending_rows == 7
            assert FEW.drain(buffer) == FEW.seqs
        disk.unfill()
        assert_reopens(buffer)
        buffer.stream("late").append(b"room again")


def test_an_app_with_a_new_door_starts_on_a_full_disk_and_opens_it_once_there_is_room(
    disk, monkeypatch
):
    monkeypatch.setattr("reservoir.http.app._RETRY_SECONDS", 0.01)
    settings = HttpSettings(doors=dict.fromkeys(["old", "new"], Door(sender="none")))
    with FEW.store(opened(disk)) as buffer:
        buffer.stream("old")
        maintain(buffer)
    disk.fill()

    async def serve():
        async with (
            await AsyncReservoir.open(disk.file("")) as buffer,
            listen(create_app(buffer, settings), port=0) as url,
            Client(url) as client,
        ):
            assert (await client.post("/in/new", b"early")).refusal == (503, "storage_full")
            assert len((await client.post("/v1/claims", {})).json["events"]) == 1
            disk.unfill()
            async with asyncio.timeout(30):
                while (await client.post("/in/new", b"late")).status == 503:
                    await asyncio.sleep(0.01)
            return [event.body for event in await (await buffer.stream("new")).events()]

    assert asyncio.run(serve()) == [b"late"]


@pytest.mark.parametrize(
    ("events", "size", "keyed"), [(1, 50_000, False), (10_000, 1, False), (500, 1, True)]
)
def test_appends_with_copies_are_refused_before_they_touch_the_headroom(disk, events, size, keyed):
    with opened(disk) as buffer:
        for number in range(20):
            buffer.stream(f"copy-{number}", copy_of="default")
        disk.fill(leaving=14 * MIB)
        with pytest.raises(StorageFailed, match="the disk has only"):
            for turn in range(1_000):
                buffer.append_many(
                    NewEvent(noise(size), key=f"{turn}-{at}" if keyed else None)
                    for at in range(events)
                )
        assert disk.free_bytes >= MIB
        assert_keeps_its_headroom(buffer, disk)


@pytest.mark.parametrize(
    "backlog", [Backlog(10_000, 400), Backlog(15, 10**6)], ids=["many", "large"]
)
def test_a_stream_is_dropped_on_a_full_disk_and_its_space_comes_back(disk, backlog):
    with opened(disk) as buffer:
        kept = [buffer.append(noise(100, seq)).seq for seq in range(3)]
        unwanted = buffer.stream("unwanted")
        unwanted.append_many(NewEvent(backlog.body(seq), key=f"{seq}") for seq in backlog.seqs)
        unwanted.claim(backlog.count // 2)
        maintain(buffer)
    disk.lose_ballast()
    with opened(disk) as buffer, disk.kept_full():
        buffer.drop_stream("unwanted", discard=True)
        assert (buffer.snapshot().pending_rows, buffer.check()) == (len(kept), [])
    with opened(disk) as buffer, disk.kept_full():  # another process takes over
        maintain(buffer)
        assert buffer.snapshot().database_bytes < 2 * MIB
        assert [event.seq for event in buffer.claim(10)] == kept
        assert buffer.check() == []


def rows_changed_by(buffer, work):
    db = buffer._engine.store.db
    before = db.total_changes()
    work()
    return db.total_changes() - before


def test_no_commit_deletes_much_of_a_dropped_stream_and_a_namesake_gets_none_of_it(path):
    with Reservoir.open(path, auto_maintain=False) as buffer:
        buffer.stream("large").append_many([b"old"] * 5_000)
        assert 0 < rows_changed_by(buffer, lambda: buffer.drop_stream("large", discard=True)) < 1100
        namesake = buffer.stream("large")
        namesake.append(b"new")
        for _ in range(4):
            assert 1_000 <= rows_changed_by(buffer, buffer.maintain) < 1_100
        assert rows_changed_by(buffer, buffer.maintain) < 10
        assert ([event.body for event in namesake.events()], buffer.check()) == ([b"new"], [])


def test_a_dropped_stream_keeps_its_place_until_it_has_been_deleted(path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAMS", 2)
    with Reservoir.open(path, auto_maintain=False) as buffer:
        buffer.stream("old").append_many([b"old"] * 2_000)
        buffer.drop_stream("old", discard=True)
        with pytest.raises(ReservoirError, match=r"conflict.*still deleting"):
            buffer.stream("new")
        maintain(buffer)
        assert buffer.stream("new").events() == []


@pytest.mark.parametrize("state", ["pending", "dead_letter"])
def test_an_import_spares_the_headroom_and_a_full_disk_can_be_paused(disk, state):
    with FEW.store(opened(disk)) as buffer:
        fields = json.loads(next(buffer.export_events()))
        fields.pop("body_base64", None)
        # Neither the error nor the id counts towards an event's size.
        fields |= {"state": state, "body": "", "error": "e" * 9_000}
        lines = (json.dumps(fields | {"id": f"{n:0128}", "key": f"{n}"}) for n in range(9_000))
        maintain(buffer)
        disk.fill(leaving=3 * MIB)
        with pytest.raises(Unfinished, match="storage_full"):
            buffer.import_events(f"{line}\n".encode() for line in lines)
        assert_keeps_its_headroom(buffer, disk)

        with disk.kept_full():
            buffer.pause("delivery")
            assert buffer.claim() == []
            buffer.resume("delivery")
            assert buffer.ack(buffer.claim(5)) == 5
        assert buffer.check() == []
