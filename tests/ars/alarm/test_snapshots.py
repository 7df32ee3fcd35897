"""The daily snapshot, and the collection of what it supersedes.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ResidentWindow
from ars_adapter.model.enforcers import P5
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.model.tables import MIRRORED
from reservoir import ReservoirError
from tests.ars.harness import (
    BY,
    DAY,
    check_in,
    contents,
    count,
    fill_log,
    on_both_backends,
    populate,
    query,
    refused,
)


def manifests(bucket):
    return [key for key in bucket.listed("snapshots/acme/") if key.endswith("/manifest.json")]


def test_the_manifest_comes_last_and_vouches_for_every_table(ars, bucket):
    populate(ars)
    assert ars.alarm().took_snapshot
    key = bucket.written()[-1]
    assert manifests(bucket) == [key]
    manifest = json.loads(bucket.get(key))
    assert (manifest["version"], manifest["kind"], manifest["epoch"]) == (2, "full", 1)
    assert manifest["seq_high"] == ars.status().watermark
    for table in MIRRORED:
        lines = bucket.get(key.replace("manifest.json", f"{table}.jsonl"))
        assert manifest["counts"][table] == lines.count(b"\n") == count(ars, table)
        assert manifest["hashes"][table] == hashlib.sha256(lines).hexdigest()
    recorded = query(ars, "SELECT kind, manifest_sha256 FROM mirror_snapshots")
    assert recorded == [("full", hashlib.sha256(bucket.get(key)).hexdigest())]


def test_a_snapshot_is_taken_daily_or_when_asked_for(ars, clock):
    taken = []
    for seconds in (0, DAY - 1, 1, 1):
        clock.advance(seconds)
        fill_log(ars, 1)
        taken.append(ars.alarm().took_snapshot)
    assert taken == [True, False, True, False]
    assert ars.status().last_full_snapshot_at == clock.time() - 1
    assert ars.alarm(full=True).took_snapshot


def test_the_status_shows_a_snapshot_that_is_overdue(ars, clock):
    fill_log(ars, 1)
    ars.alarm()
    clock.advance(DAY + 60)
    assert ars.status().snapshot_overdue_seconds == 0  # Nothing has changed.
    fill_log(ars, 1)
    assert ars.status().snapshot_overdue_seconds == 60


def test_a_snapshot_shows_one_commit_while_writes_go_on(ars, bucket, restored):
    populate(ars)
    at_the_start = contents(ars)

    def write_between_tables(stage, done, total):
        if stage == "read snapshot":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(check_in, ars, f"item-{done}").result()

    ars.alarm(progress=write_between_tables)
    assert count(ars, "sessions") == 2 + len(MIRRORED)
    for key in bucket.listed("changes/acme/"):
        bucket.lose(key)
    assert contents(restored()) == at_the_start


def test_a_snapshot_that_does_not_read_back_is_not_recorded(ars, bucket):
    populate(ars)

    def spoil(operation, key):
        if operation == "create" and key.endswith("/runs.jsonl"):
            bucket.damage(key)

    bucket.after = spoil
    with refused("forbidden", P5):
        ars.alarm()
    assert (manifests(bucket), count(ars, "mirror_snapshots")) == ([], 0)
    assert ars.status().mirror_lag_events == 0
    bucket.after = lambda *_: None
    assert ars.alarm().took_snapshot
    assert ars.verify().problems == []


def test_snapshots_that_keep_failing_are_tried_less_often_and_the_mirror_goes_on(
    ars, bucket, clock
):
    def refuse_manifests(operation, key):
        if key.endswith("manifest.json"):
            raise ObjectsUnreachable(key, "refused")

    bucket.before = refuse_manifests
    for _ in range(8):
        fill_log(ars, 1)
        clock.advance(5)
        with pytest.raises(ReservoirError):
            ars.alarm()
    assert (len(ars._account.objects.snapshots()), ars.status().watermark) == (3, 8)
    bucket.before = lambda *_: None
    clock.advance(60)
    assert ars.alarm().took_snapshot


def test_a_bucket_that_forbids_deletion_is_not_read_through_at_every_pass(ars, bucket, clock):
    def refuse_deletes(operation, key):
        if operation == "delete":
            raise ObjectsUnreachable(key, "AccessDenied")

    fill_log(ars, 1)
    ars.alarm()
    clock.advance(DAY)
    bucket.before = refuse_deletes
    for _ in range(8):
        with refused("storage_io", "AccessDenied"):
            ars.alarm()
    assert sum(operation == "delete" for operation, _ in bucket.calls) == 3
    bucket.before = lambda *_: None
    clock.advance(60)
    assert ars.alarm().collected_objects == 1


def test_a_new_snapshot_heals_a_gap_in_the_tail(ars, bucket, restored):
    for _ in range(3):
        fill_log(ars, 1)
        ars.alarm()
    bucket.lose(bucket.listed("changes/acme/")[1])
    ars.alarm(full=True)
    assert contents(restored()) == contents(ars)


@on_both_backends
def test_collection_waits_out_the_grace_period_and_spares_bodies_and_segments(
    open_store, bucket, clock, restored
):
    ars = open_store(retention=ResidentWindow(max_rows=5))
    run_id = populate(ars, "a")
    ars.alarm()
    clock.advance(1)
    populate(ars, "b")
    ars.alarm(full=True)
    _, newer = manifests(bucket)
    fill_log(ars, 1)
    ars.alarm()
    referred_to = bucket.listed("blobs/acme/"), bucket.listed("log/acme/")
    clock.advance(DAY - 0.5)
    ars.alarm()
    assert len(manifests(bucket)) == 2
    clock.advance(0.5)
    assert ars.alarm().collected_objects > len(MIRRORED)
    assert manifests(bucket)[0] == newer
    objects = ars._account.objects
    assert min(tail.first for tail in objects.tails()) == min(objects.snapshots()).seq_high + 1
    assert set(referred_to[0]) <= set(bucket.listed("blobs/acme/"))
    assert set(referred_to[1]) <= set(bucket.listed("log/acme/"))
    assert ars.verify().problems == []
    again = restored()
    assert contents(again) == contents(ars)
    assert again.runs.result(run_id=run_id)["result"] == {"summary": "result a"}


def test_snapshots_and_tail_objects_level_off(ars, bucket, clock):
    for day in range(6):
        ars.driver_kv.upsert(key="day", value=day, provenance=BY)
        ars.alarm()
        clock.advance(DAY)
    assert (len(manifests(bucket)), len(bucket.listed("changes/acme/"))) == (2, 1)


def test_nothing_is_collected_on_the_word_of_a_damaged_snapshot(ars, bucket, clock):
    fill_log(ars, 3)
    ars.alarm()
    [manifest], tail = manifests(bucket), bucket.listed("changes/acme/")
    bucket.damage(manifest.replace("manifest.json", "log_entries.jsonl"))
    clock.advance(DAY)
    with refused("storage_corrupt", "nothing was collected"):
        ars.alarm()
    assert bucket.listed("changes/acme/") == tail
    assert ars.alarm().took_snapshot
    assert ars.verify().problems == []
