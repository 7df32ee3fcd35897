"""What a release stored opens whole."""

import json
import sqlite3
import tarfile
from contextlib import chdir, closing

import pytest

from reservoir import InvalidEvent, ReservoirError
from tests.compat import RELEASES, releases
from tests.compat.stored import (
    ME,
    Clock,
    archive,
    open_buffer,
    open_store,
    read_buffer,
    read_status,
    read_store,
    read_streams,
    restored,
)

# The last is what today's code would record, so that a sample is known to work before it is fixed.
RECORDS = [*releases(), "next"]

each_file = pytest.mark.parametrize("name", ["closed", "killed"])
with_streams = pytest.mark.parametrize(
    "recorded", [name for name in RECORDS if name != "0.1.0"], indirect=True
)


@pytest.fixture(scope="session", params=RECORDS)
def recorded(request, tmp_path_factory):
    if request.param != "next":
        return RELEASES / request.param / "stored.tar.xz"
    with chdir(folder := tmp_path_factory.mktemp("next")):
        (folder / "stored.tar.xz").write_bytes(archive())
    return folder / "stored.tar.xz"


@pytest.fixture
def sample(recorded, tmp_path):
    """Unpacks a sample, and returns its folder and what the release read there."""

    def unpack(name):
        with tarfile.open(recorded) as tar:
            members = (member for member in tar if member.name.startswith(f"./{name}/"))
            tar.extractall(tmp_path, members, filter="data")
        return tmp_path / name, json.loads((tmp_path / name / "read.json").read_text())

    return unpack


def differences(released, today, where="read"):
    """A line for each value that has changed or gone. Today's records may have more fields."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from differences(value, today[key], f"{where}.{key}")
            else:
                yield f"{where}.{key} is gone"
    elif isinstance(released, list) and isinstance(today, list):
        if len(released) != len(today):
            yield f"{where} had {len(released)} items, and has {len(today)}"
        else:
            for index, pair in enumerate(zip(released, today, strict=True)):
                yield from differences(*pair, f"{where}[{index}]")
    elif released != today or isinstance(released, bool) != isinstance(today, bool):
        yield f"{where} was {released!r:.80}, and is {today!r:.80}"


def assert_same(released, today):
    lines = list(differences(released, today))
    assert not lines, "\n".join(lines)


@each_file
@pytest.mark.parametrize("read_only", [False, True], ids=["to_write", "to_look"])
def test_a_file_reads_as_it_did(sample, name, read_only):
    folder, read = sample(name)
    for _ in range(2):  # the first opening may migrate it
        with open_buffer(folder, create=False, read_only=read_only) as buffer:
            assert_same(read["database"], read_buffer(buffer))
            assert buffer.check() == []


@each_file
def test_a_files_keys_still_deduplicate(sample, name):
    folder, read = sample(name)
    assert read["keyed"]
    with open_buffer(folder) as buffer:

        def repeat(call, bodies):
            if len(bodies) == 1:
                return [buffer.append(bodies[0], key=call["key"], **call["fields"])]
            return buffer.append_many(bodies, key=call["key"], **call["fields"])

        for call in read["keyed"]:
            bodies = [bytes.fromhex(body) for body in call["bodies"]]
            receipts = repeat(call, bodies)
            assert [[each.seq, each.size] for each in receipts] == call["receipts"]
            assert all(each.duplicate for each in receipts)
            with pytest.raises(InvalidEvent, match="idempotency_conflict"):
                repeat(call, [b"0"] * len(bodies))
        assert_same(read["database"], read_buffer(buffer))


@each_file
def test_a_files_backlog_drains_and_writing_goes_on(sample, name):
    folder, read = sample(name)
    events = read["database"]["events"]
    waiting = {each["seq"]: each["body"] for each in events if each["state"] != "delivered"}
    # Dead letters, and those that are leased or delayed.
    held = {each["seq"] for each in events if each["attempts"]}
    with open_buffer(folder, clock := Clock()) as buffer:
        with buffer.transaction() as tx:
            tx.execute("INSERT INTO orders (note) VALUES ('new')")
            seq = tx.append(b"new", key="new").seq
        assert seq == read["database"]["last_seq"] + 1
        waiting[seq] = b"new".hex()

        buffer.ack(first := buffer.claim(1000))
        assert {event.seq for event in first} == waiting.keys() - held
        clock.seconds += 3600
        assert buffer.redrive(all=True) == read["database"]["snapshot"]["dead_letter_rows"]
        buffer.ack(rest := buffer.claim(1000))
        assert {event.seq: event.body.hex() for event in first + rest} == waiting

    with open_buffer(folder, clock) as buffer:
        snapshot = buffer.snapshot()
        assert (snapshot.pending_rows, snapshot.pending_bytes, snapshot.ledger_repairs) == (0, 0, 0)
        assert buffer.check() == []


@with_streams
def test_streams_read_as_they_did_and_go_on(sample):
    folder, read = sample("streams")
    for read_only in (True, False):
        with open_buffer(folder, read_only=read_only) as buffer:
            assert_same(read["database"], read_streams(buffer))
            assert buffer.check() == []

    with open_buffer(folder, Clock(3600)) as buffer:
        while buffer.maintain():
            pass
        (call,) = read["keyed"]
        original = buffer.stream(call["stream"])
        receipt = original.append(bytes.fromhex(call["body"]), key=call["key"])
        assert (receipt.seq, receipt.duplicate) == (call["seq"], True)
        original.append(b"new")
        for name, held in read["database"].items():
            waiting = [each["body"] for each in held["events"] if each["state"] != "delivered"]
            if original.name in (name, held["snapshot"]["copy_of"]):
                waiting.append(b"new".hex())
            stream = buffer.stream(name)
            buffer.resume("delivery", stream=name)
            stream.redrive(all=True)
            stream.ack(events := stream.claim(1000))
            assert [event.body.hex() for event in events] == waiting
        assert (buffer.snapshot().pending_rows, buffer.check()) == (0, [])


@with_streams
def test_the_samples_hold_what_came_with_streams(sample):
    folder, read = sample("streams")
    streams = read["database"]
    [signed], [unproved] = streams["github"]["events"], streams["open"]["events"]
    assert (signed["key"], signed["origin"]["proof"]) == ("delivery-1", "github")
    assert (unproved["origin"]["path"], unproved["origin"]["encoding"]) == ("/below", "gzip")
    assert streams["audit"]["snapshot"]["copy_of"] == "orders"
    assert streams["paused"]["snapshot"]["delivery_paused_at"]
    # Six events have this body of 2,000 phrases, and only that in `plain` is stored as it is.
    assert 1_000 < (folder / "events.db").read_bytes().count(b"this compresses well") < 2_100


def test_an_ars_database_reads_as_it_did(sample):
    folder, read = sample("ars")
    with open_store(folder / "acme.db", folder / "bucket", create=False) as store:
        assert_same(read["status"], read_status(store))
        assert_same(read["database"], read_store(store))
        assert store.verify().problems == []


def test_a_bucket_alone_restores(sample):
    folder, read = sample("ars")
    for file in folder.glob("acme.db*"):
        file.unlink()
    with restored(folder) as store:
        assert_same(read["bucket"], read_store(store))
        assert_keys_deduplicate(store, [call for call in read["keyed"] if "mirrored" in call])
        assert_writing_goes_on(store, read["bucket"])


def test_an_ars_database_mirrors_its_backlog_and_writing_goes_on(sample):
    folder, read = sample("ars")
    assert read["status"]["mirror_lag_events"] > 0
    with open_store(folder / "acme.db", folder / "bucket", create=False) as store:
        assert_keys_deduplicate(store, read["keyed"])
        assert_same(read["database"], read_store(store))
        assert_writing_goes_on(store, read["database"])
        latest = read_store(store)
    with restored(folder) as store:
        assert read_store(store) == latest


def assert_keys_deduplicate(store, calls):
    assert calls
    for call in calls:
        assert_same(call["reply"], store.call(call["tool"], call["arguments"]))
        with pytest.raises(ReservoirError, match="idempotency_conflict"):
            store.call(call["tool"], call["arguments"] | {"provenance": {"actor": "another"}})


def assert_writing_goes_on(store, read):
    assert store.log.append(type="new", data=1, provenance=ME)["seq"] == read["log"][-1]["seq"] + 1
    [lease] = (lease for lease in read["ars_lease_list"] if lease["status"] == "active")
    closed = store.sessions.checkout(session_id=lease["session_id"], provenance=ME)
    assert closed["lease_ids"] == [lease["lease_id"]]
    store.alarm()
    assert store.status().mirror_lag_events == 0
    assert store.verify().problems == []


# The rest plant a loss, to show that the checks above would notice it.


def test_commits_lost_with_the_wal_are_noticed(sample):
    folder, read = sample("killed")
    (folder / "events.db-wal").unlink()
    with open_buffer(folder) as buffer, pytest.raises(AssertionError, match=r"read\.orders had"):
        assert_same(read["database"], read_buffer(buffer))


def test_a_changed_row_is_noticed(sample):
    folder, read = sample("ars")
    with closing(sqlite3.connect(folder / "acme.db")) as db, db:
        db.execute("UPDATE members SET name = 'Bob'")
    with open_store(folder / "acme.db", folder / "bucket") as store:
        lines = list(differences(read["database"], read_store(store)))
    assert "read.member_get[0].name was 'Ada', and is 'Bob'" in lines


def test_a_tail_that_is_not_replayed_is_noticed(sample):
    folder, read = sample("ars")
    for tail in folder.glob("bucket/changes/**/*.jsonl"):
        tail.unlink()
    with restored(folder) as store, pytest.raises(AssertionError, match=r"read\.log had"):
        assert_same(read["bucket"], read_store(store))


def test_a_new_field_is_no_difference_and_a_lost_one_is():
    assert list(differences({"a": [{"b": 1}]}, {"a": [{"b": 1, "stream": "default"}]})) == []
    assert list(differences({"a": [{"b": 1}]}, {"a": [{"c": 1}]})) == ["read.a[0].b is gone"]
