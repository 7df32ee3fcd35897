"""One store at a time writes an account's objects."""

import shutil

import pytest

from ars_adapter import ResidentWindow, restore
from ars_adapter.model.errors import ObjectsUnreachable
from tests.ars.harness import (
    BY,
    DAY,
    Bucket,
    contents,
    fill_log,
    on_both_backends,
    populate,
    refused,
    whole_log,
)


@pytest.fixture
def old(open_store):
    ars = open_store(retention=ResidentWindow(max_rows=20))
    populate(ars)
    ars.alarm()
    return ars


@on_both_backends
def test_the_old_machine_stops_writing_and_says_so(old, bucket, restored, open_store):
    new = restored()
    fill_log(old, 1, "stale")
    bucket.calls.clear()
    with refused("conflict", "restored elsewhere"):
        old.alarm()
    assert bucket.written() == []
    old.close()
    old = open_store()
    assert "restored elsewhere" in old.status().fenced
    with refused("conflict", "restored elsewhere"):
        old.log.append(type="t", data=1, provenance=BY)
    assert whole_log(old)[-1]["data"] == "stale"  # It can still be read.
    assert "restored elsewhere" in old.verify().problems[0]
    assert (new.status().epoch, new.verify().problems) == (2, [])


@on_both_backends
def test_nothing_that_a_stale_store_writes_late_can_damage_a_restore(old, bucket, restored, clock):
    successors = []

    def restore_just_after_its_check(operation, key):
        if operation == "create":
            bucket.before = lambda *_: None
            # Going back leaves no end mark, so nothing stops the upload that is under way.
            successors.append(restored(until, retention=ResidentWindow(max_rows=20)))

    until = old.status().watermark
    fill_log(old, 1, "given up")
    old.alarm()
    fill_log(old, 20, "stale")
    bucket.before = restore_just_after_its_check
    with_a_snapshot = old.alarm(full=True)
    assert with_a_snapshot.rotated_rows and with_a_snapshot.took_snapshot
    [new] = successors
    between = restored(retention=ResidentWindow(max_rows=20))
    assert contents(between) == contents(new)
    fill_log(between, 20, "fresh")  # Its segment wants the name that the stale one took.
    between.alarm()
    assert between.verify().problems == []
    last = restored()
    assert contents(last) == contents(between)
    assert [entry["data"] for entry in whole_log(last)[-20:]] == ["fresh"] * 20


def test_a_stale_store_collects_nothing(old, bucket, restored, clock):
    def restore_as_collection_begins(operation, key):
        if operation == "read" and key.endswith("manifest.json"):
            bucket.before = lambda *_: None
            restored()

    old.alarm()
    clock.advance(DAY)
    bucket.before = restore_as_collection_begins
    with refused("conflict", "restored elsewhere"):
        old.alarm()
    assert "delete" not in {operation for operation, _ in bucket.calls}


@on_both_backends
def test_a_new_store_refuses_an_account_that_has_objects(old, open_store, tmp_path):
    with refused("conflict", "ars restore"):
        open_store("new")
    assert list(tmp_path.glob("data/new*")) == []
    assert open_store("other", account="acme-2").status().fenced is None


def test_a_new_account_takes_writes_once_the_objects_have_shown_that_it_is_new(bucket, open_store):
    bucket.down = True
    first, second = open_store("first"), open_store("second", account="second")
    with refused("storage_io", "until the objects show that it is new"):
        fill_log(first, 1)
    bucket.down = False
    first.alarm()
    fill_log(first, 1)
    second.close()
    fill_log(open_store("second", account="second"), 1)


def test_an_empty_disk_during_an_outage_acknowledges_no_write(old, bucket, open_store):
    bucket.down = True
    open_store("new").close()
    new = open_store("new")
    with refused("storage_io"):
        fill_log(new, 1)
    bucket.down = False
    bucket.calls.clear()
    with refused("conflict", "ars restore"):
        new.alarm()
    assert bucket.written() == []
    assert old.verify().problems == []


def test_of_two_new_stores_that_race_one_gets_the_account(open_store, bucket):
    slow, quick = open_store("slow"), open_store("quick")
    fill_log(slow, 1, "slow")
    fill_log(quick, 1, "quick")

    def overtake(operation, key):
        if operation == "create":
            bucket.before = lambda *_: None
            quick.alarm()

    bucket.before = overtake
    with refused("conflict", "already has objects"):
        slow.alarm()
    assert quick.verify().problems == []


def test_of_two_restores_that_race_one_gets_the_account(old, bucket, restored, tmp_path):
    def overtake(operation, key):
        if operation == "create":
            bucket.before = lambda *_: None
            restored()

    bucket.before = overtake
    with refused("conflict", "another restore"):
        restore(tmp_path / "slow/acme.db", account="acme", objects=bucket)
    assert list((tmp_path / "slow").iterdir()) == []


def test_a_restore_does_not_cut_off_what_was_mirrored_while_it_ran(old, bucket, tmp_path):
    def keep_working(stage, done, total):
        fill_log(old, 1)
        old.alarm()

    with refused("conflict", "stop it and try again"):
        restore(tmp_path / "new.db", account="acme", objects=bucket, progress=keep_working)
    assert old.verify().problems == []


@pytest.mark.parametrize("own_entries", [0, 1, 2, 3])
def test_a_database_put_back_from_an_old_copy_is_fenced(old, open_store, tmp_path, own_entries):
    old.close()
    shutil.copy(tmp_path / "data/acme.db", tmp_path / "data/copy.db")
    original = open_store()
    fill_log(original, 2, "original")
    original.alarm()
    copy = open_store("copy")
    fill_log(copy, own_entries, "copy")
    with refused("conflict", "old copy"):
        copy.alarm()
    assert original.verify().problems == []


@pytest.mark.parametrize("full", [False, True])
def test_a_store_pointed_at_the_wrong_place_does_not_split_its_history(
    old, open_store, tmp_path, full
):
    (tmp_path / "elsewhere").mkdir()
    astray = open_store(objects=tmp_path / "elsewhere")
    fill_log(astray, 1)
    with refused("storage_io", "this store's objects are not here"):
        astray.alarm(full=full)
    assert list((tmp_path / "elsewhere").iterdir()) == []
    assert old.alarm().mirrored_events == 1


def test_a_store_fenced_by_anothers_objects_recovers_at_its_own(old, open_store, tmp_path):
    other = open_store("other", objects=tmp_path / "elsewhere")
    fill_log(other, 1)
    other.alarm()
    with refused("conflict", "another store"):
        open_store(objects=tmp_path / "elsewhere").alarm()
    old.alarm()
    assert old.log.append(type="t", data=1, provenance=BY)


def test_a_directory_that_vanished_is_not_made_again(old, location):
    shutil.rmtree(location)
    with pytest.raises(ObjectsUnreachable):
        old.alarm()
    assert not location.exists()


def test_objects_that_are_lost_for_good_can_be_started_afresh(old, location, tmp_path):
    shutil.rmtree(location)
    location.mkdir()
    fill_log(old, 1)
    old.alarm(afresh=True)
    report = restore(tmp_path / "new.db", account="acme", objects=Bucket(location))
    assert contents(tmp_path / "new.db") == contents(old)
    assert len(report.missing_objects) == 3
