"""Restore and verify: everything comes back from the objects, or the fault is named.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import shutil
import tracemalloc

import pytest

from ars_adapter import ResidentWindow, restore
from ars_adapter.model.errors import ObjectsUnreachable
from tests.ars.harness import (
    BY,
    DAY,
    check_in,
    contents,
    everything,
    fill_log,
    on_both_backends,
    populate,
    query,
    refused,
)

FAULTS = ["lose", "damage"]


@pytest.fixture
def busy(open_store, clock):
    """A store with segments, bodies, a snapshot, and several tail objects after it."""
    ars = open_store(retention=ResidentWindow(max_rows=10))
    for tag in "abc":
        populate(ars, tag)
        ars.alarm()
        clock.advance(1)
    return ars


@pytest.fixture
def attempt(tmp_path, bucket):
    """Restores into `new/acme.db`."""
    return lambda **more: restore(
        tmp_path / "new/acme.db", **{"account": "acme", "objects": bucket, **more}
    )


def named(bucket, kind):
    prefix, suffix, place = {
        "table": ("snapshots", "/board_items.jsonl", 0),
        "manifest": ("snapshots", "/manifest.json", 0),
        "tail": ("changes", "", -2),
        "last tail": ("changes", "", -1),
        "body": ("blobs", "", 0),
        "segment": ("log", "", 0),
        "epoch": ("epochs", "", 0),
    }[kind]
    return [key for key in bucket.listed(f"{prefix}/acme/") if key.endswith(suffix)][place]


@on_both_backends
def test_a_deleted_database_comes_back_whole_and_carries_on(busy, bucket, open_store, tmp_path):
    tables, shown, watermark = contents(busy), everything(busy), busy.status().watermark
    busy.close()
    shutil.rmtree(tmp_path / "data")
    report = restore(tmp_path / "data/acme.db", account="acme", objects=bucket)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["acme.db"]
    assert (report.epoch, report.last_seq) == (2, watermark)
    assert report.rows == {table: rows for table, (rows, _) in tables.items()}
    assert report.missing_objects == report.warnings == []
    ars = open_store()
    assert (contents(ars), everything(ars)) == (tables, shown)
    assert ars.log.append(type="t", data=1, provenance=BY)["seq"] == len(shown[2]) + 1
    with refused("conflict", "is held by"):
        check_in(ars, "item-a")
    ars.alarm()
    assert ars.status().watermark == watermark + 1
    assert ars.verify().problems == []


def test_a_lost_machine_loses_only_what_came_after_the_last_alarm(busy, restored):
    mirrored = contents(busy)
    populate(busy, "z")
    assert contents(restored()) == mirrored


def test_a_restored_store_can_be_lost_and_restored_again_and_again(busy, restored, clock):
    ars = busy
    for tag, seconds in (("d", 1), ("e", 2 * DAY), ("f", 2 * DAY)):
        ars = restored()
        populate(ars, tag)
        clock.advance(seconds)
        ars.alarm()
        assert ars.verify().problems == []
    assert everything(restored()) == everything(ars)


def test_the_tail_alone_is_enough_before_the_first_snapshot(ars, bucket, restored):
    def no_snapshots(operation, key):
        if operation == "create" and key.startswith("snapshots/"):
            raise ObjectsUnreachable(key, "down")

    populate(ars)
    bucket.before = no_snapshots
    with refused("storage_io"):
        ars.alarm()
    assert contents(restored()) == contents(ars)


@on_both_backends
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["table", "tail"])
def test_a_restore_that_needs_a_bad_object_names_it_and_leaves_nothing(
    busy, bucket, attempt, tmp_path, kind, fault
):
    key = named(bucket, kind)
    getattr(bucket, fault)(key)
    with refused("storage_corrupt", key):
        attempt()
    assert list(tmp_path.glob("new/*")) == list(tmp_path.glob("new/.*")) == []
    assert any(key in problem for problem in busy.verify().problems)
    assert busy.status().fenced is None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["manifest", "last tail", "body", "segment", "epoch"])
def test_verify_names_any_bad_object(busy, bucket, kind, fault):
    key = named(bucket, kind)
    getattr(bucket, fault)(key)
    report = busy.verify()
    assert not report.ok
    assert any(key in problem for problem in report.problems), report.problems
    assert busy.status().last_verify_success_at is None


def test_the_alarm_mends_what_verify_found_to_stand_in_the_way_of_a_restore(busy, bucket, restored):
    bucket.damage(named(bucket, "table"))
    assert not busy.alarm().took_snapshot
    assert "a restore would fail" in busy.verify().problems[-1]
    assert busy.alarm().took_snapshot
    assert contents(restored()) == contents(busy)


def test_verify_reaches_the_bodies_of_rotated_runs(ars, bucket, clock):
    populate(ars)
    [(key,)] = query(ars, "SELECT result_ref FROM runs")
    clock.advance(31 * DAY)
    ars.alarm()
    bucket.lose(key)
    assert ars.verify().problems == [f"object {key} is missing"]


def test_verify_notices_a_row_that_was_changed_behind_the_mirror(busy):
    query(busy, "UPDATE members SET name = 'Mallory' WHERE id = 'member-a'")
    [problem] = busy.verify().problems
    assert "table members differs" in problem


def test_a_clean_verify_is_recorded_and_fences_nobody(busy, bucket, clock, tmp_path):
    populate(busy, "pending")
    before = {path.name for path in (tmp_path / "data").iterdir()}
    report = busy.verify()
    assert report.ok
    assert report.objects_checked >= len(bucket.listed("blobs/") + bucket.listed("changes/"))
    assert busy.status().last_verify_success_at == clock.time()
    assert {path.name for path in (tmp_path / "data").iterdir()} == before
    busy.alarm()
    assert busy.status().epoch == 1


def test_verify_is_not_misled_by_writes_and_alarms_beside_it(busy, clock):
    stages = set()

    def work(stage, done, total):
        if stage.startswith("check") and stage not in stages:
            stages.add(stage)
            populate(busy, str(len(stages)))
            busy.alarm(full=True)

    assert busy.verify(progress=work).problems == []
    assert len(stages) == 5


def test_verify_does_not_take_an_outage_for_a_verdict(busy, bucket):
    bucket.down = True
    with refused("storage_io"):
        busy.verify()


def test_a_missing_body_is_reported_and_blocks_nothing_else(busy, bucket, attempt, open_store):
    [(key,)] = query(busy, "SELECT notes_ref FROM board_items WHERE id = 'item-a'")
    bucket.lose(key)
    bucket.calls.clear()
    assert attempt().missing_objects == [key]
    assert not any(op == "read" and key.startswith("blobs/") for op, key in bucket.calls)
    ars = open_store("../new/acme")
    assert ars.board.get(id="item-b")["notes"] == "b" * 70_000
    with refused("storage_corrupt", key):
        ars.board.get(id="item-a")


def test_a_damaged_manifest_gives_way_to_an_older_one(busy, bucket, attempt, tmp_path):
    busy.alarm(full=True)
    newest = bucket.written()[-1]
    bucket.damage(newest)
    [warning] = attempt().warnings
    assert newest in warning
    assert contents(tmp_path / "new/acme.db") == contents(busy)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_manifest_fails_the_restore_when_nothing_can_stand_in(
    ars, bucket, clock, attempt, fault
):
    fill_log(ars, 3)
    for _ in range(2):
        ars.alarm()
        clock.advance(DAY)
    assert bucket.listed("changes/acme/") == []
    key = named(bucket, "manifest")
    getattr(bucket, fault)(key)
    with refused("storage_corrupt", key):
        attempt()


def test_a_restore_of_nothing_at_all_says_so(ars, bucket, attempt):
    fill_log(ars, 1)
    ars.alarm()
    for key in bucket.listed("changes/") + bucket.listed("snapshots/"):
        bucket.lose(key)
    [warning] = attempt().warnings
    assert "the store is empty" in warning


def test_an_absent_bucket_or_account_is_an_error(busy, attempt, tmp_path):
    with refused("storage_io", "no such directory"):
        attempt(objects=tmp_path / "typo")
    with refused("not_found", "account other"):
        attempt(account="other")
    assert not (tmp_path / "typo").exists()
    assert not (tmp_path / "new").exists()


def test_a_restore_never_overwrites(busy, bucket, tmp_path):
    before = contents(busy)
    with refused("conflict", "never overwrites"):
        restore(tmp_path / "data/acme.db", account="acme", objects=bucket)
    assert (contents(busy), len(bucket.listed("epochs/acme/"))) == (before, 1)


def test_the_log_of_a_deleted_database_is_not_replayed_into_the_new_one(
    busy, attempt, tmp_path, caplog
):
    mirrored = contents(busy)
    populate(busy, "z")
    (tmp_path / "new").mkdir()
    old = (tmp_path / "data/acme.db-wal").read_bytes()
    (tmp_path / "new/acme.db-wal").write_bytes(old)
    assert attempt().warnings == []
    assert contents(tmp_path / "new/acme.db") == mirrored
    assert (tmp_path / "new" / caplog.messages[0].split()[-1]).read_bytes() == old


def test_the_restored_file_is_whole_without_a_wal_and_has_no_litter(
    busy, attempt, tmp_path, monkeypatch
):
    # As on a nearly full disk, where closing leaves the last commits in the -wal file.
    monkeypatch.setattr("reservoir.storage.space.headroom.Headroom.lacks_standbys", lambda _: True)
    attempt()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["acme.db"]
    assert contents(tmp_path / "new/acme.db") == contents(busy)


def test_an_interrupted_restore_leaves_nothing_and_can_be_repeated(busy, attempt, tmp_path):
    def interrupt(stage, done, total):
        if stage == "replay changes":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt(progress=interrupt)
    assert list((tmp_path / "new").iterdir()) == []
    assert attempt().epoch == 2


def test_a_restore_streams(ars, attempt, monkeypatch):
    monkeypatch.setattr("ars_adapter.alarm.mirror._BATCH_BYTES", 500_000)
    for _ in ("snapshot", "tail"):
        for _ in range(40):
            fill_log(ars, 8, "x" * 60_000)
        ars.alarm()
    tracemalloc.start()
    try:
        assert attempt().rows["log_entries"] == 640
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 320 * 60_000 * 0.75  # Less than either half of the history.
