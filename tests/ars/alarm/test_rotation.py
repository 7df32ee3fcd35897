"""Old rows leave the database, and readers cannot tell.

klappy://canon/constraints/ars-bounded-storage#P3
"""

import hashlib
import json

import pytest

from ars_adapter import ArsSettings, ResidentWindow
from tests.ars.harness import (
    BY,
    DAY,
    KIB,
    check_in,
    count,
    every,
    fill_log,
    finished_run,
    multiply,
    on_both_backends,
    query,
    refused,
    whole_log,
)

SEGMENTS = "SELECT ref, row_count, sha256 FROM archived_log_segments ORDER BY ref"


def assert_archived(ars, bucket, rotated_rows):
    """Each segment is in the bucket and in the index, and together they have every row."""
    archived = 0
    for ref, row_count, digest in query(ars, SEGMENTS):
        data = bucket.get(ref)
        assert (data.count(b"\n"), hashlib.sha256(data).hexdigest()) == (row_count, digest)
        assert query(ars, "SELECT sha256 FROM blob_refs WHERE ref = ?", ref) == [(digest,)]
        archived += row_count
    assert archived == rotated_rows > 0


def test_the_default_window_is_the_policys():
    assert ResidentWindow() == ResidentWindow(
        max_age_seconds=30 * DAY, max_bytes=50_000_000, max_rows=100_000
    )


def test_the_log_rotates_past_thirty_days(ars, bucket, clock):
    fill_log(ars, 10)
    clock.advance(10 * DAY)
    fill_log(ars, 5)
    before = whole_log(ars)
    clock.advance(20 * DAY)
    assert ars.alarm().rotated_rows == 0
    clock.advance(1)
    assert_archived(ars, bucket, ars.alarm().rotated_rows)
    assert count(ars, "log_entries") == 5
    assert whole_log(ars) == before


def test_the_log_rotates_past_fifty_megabytes(ars, bucket):
    fill_log(ars, 840, "x" * 60_000)
    assert ars.status().resident_bytes["log_entries"] > 50_000_000
    assert_archived(ars, bucket, ars.alarm().rotated_rows)
    assert 39_000_000 < ars.status().resident_bytes["log_entries"] <= 40_000_000
    entries = whole_log(ars)
    assert [(one["seq"], len(one["data"])) for one in entries] == [
        (seq, 60_000) for seq in range(1, 841)
    ]


def test_the_log_rotates_past_a_hundred_thousand_rows(ars, bucket):
    fill_log(ars, 1)
    multiply(ars, "log_entries", 100_000)
    assert_archived(ars, bucket, ars.alarm().rotated_rows)
    assert (count(ars, "log_entries"), count(ars, "archived_log_segments")) == (80_000, 1)
    crossing = ars.log.read(after_seq=19_500, limit=1000)["entries"]
    assert [entry["seq"] for entry in crossing] == list(range(19_501, 20_501))


def test_exactly_at_the_bound_nothing_rotates(open_store):
    ars = open_store(retention=ResidentWindow(max_rows=10))
    fill_log(ars, 10)
    assert ars.alarm().rotated_rows == 0
    fill_log(ars, 1)
    assert ars.alarm().rotated_rows == 3
    assert len(whole_log(ars)) == 11  # Rotation logs nothing of its own.


@on_both_backends
def test_a_cursor_from_long_before_the_window_continues_with_no_gap(open_store, bucket):
    ars, expected = open_store(retention=ResidentWindow(max_rows=10)), []
    for round in range(4):
        fill_log(ars, 12, round)
        ars.log.append(type="large", data="x" * 70 * KIB, provenance=BY)
        expected += whole_log(ars, after_seq=len(expected))
        ars.alarm()
    assert len(bucket.listed("log/acme/segments/")) == 4
    for after_seq, limit in ((0, 1000), (2, 1), (2, 3), (5, 13), (17, 7)):
        assert whole_log(ars, after_seq, limit) == expected[after_seq:]


def test_numbering_continues_when_the_whole_log_has_rotated(ars, clock):
    fill_log(ars, 3)
    clock.advance(31 * DAY)
    ars.alarm()
    assert count(ars, "log_entries") == 0
    assert ars.log.append(type="t", data=1, provenance=BY) == {"seq": 4}


def test_the_log_stays_in_order_when_the_clock_was_set_back(ars, clock):
    fill_log(ars, 2)
    clock.jump_wall(-40 * DAY)
    fill_log(ars, 2)
    clock.jump_wall(40 * DAY)
    fill_log(ars, 2)
    assert ars.alarm().rotated_rows == 4
    assert [entry["seq"] for entry in whole_log(ars)] == [1, 2, 3, 4, 5, 6]


def test_a_rotated_run_reads_as_it_did_and_leaves_only_its_segment_behind(ars, bucket, clock):
    run_ids = [finished_run(ars, f"prompt {n}", {"n": n}) for n in range(3)]

    def read():
        records = [(ars.runs.result(run_id=id), ars.runs.seed(run_id=id)) for id in run_ids]
        return records, every(ars.runs.list, limit=2)

    before = read()
    clock.advance(31 * DAY)
    assert_archived(ars, bucket, ars.alarm().rotated_rows)
    assert read() == before
    left = [count(ars, table) for table in ("runs", "seeds", "blob_refs", "archived_log_segments")]
    assert left == [0, 0, 2, 2]
    [line, *_] = bucket.get(*bucket.listed("runs/acme/segments/")).splitlines()
    assert [ref["ref"] for ref in json.loads(line)["blob_refs"]] == [json.loads(line)["result_ref"]]
    with refused("conflict", "already over"):
        ars.runs.complete(run_id=run_ids[0], status="failed", result=1, provenance=BY)


def test_what_is_live_never_rotates(open_store, clock):
    forever = {
        f"{name}_seconds": 99 * DAY for name in ("session_timeout", "lease_ttl", "run_timeout")
    }
    ars = open_store(retention=ResidentWindow(max_rows=1), settings=ArsSettings(**forever))
    for n in range(3):
        check_in(ars, f"held-{n}")
        ars.runs.run(prompt="p", provenance=BY)
        ars.board.upsert(id=f"held-{n}", title="T", provenance=BY)
        ars.sessions.checkout(session_id=check_in(ars, "other")["session_id"], provenance=BY)
    before = every(ars.sessions.list), every(ars.leases.list)
    clock.advance(60 * DAY)
    ars.alarm()
    for table in ("sessions", "leases", "runs", "seeds", "board_items"):
        assert count(ars, table) == 3
    assert (every(ars.sessions.list, limit=2), every(ars.leases.list, limit=2)) == before


@pytest.mark.parametrize("max_scanned_rows", [1, 1000])
def test_lists_stay_in_order_when_runs_end_out_of_order(open_store, monkeypatch, max_scanned_rows):
    monkeypatch.setattr("ars_adapter.db.reading._MAX_SCANNED_ROWS", max_scanned_rows)
    ars = open_store(retention=ResidentWindow(max_rows=2))
    ids = [ars.runs.run(prompt="p", provenance=BY)["run_id"] for _ in range(12)]
    for n in (9, 1, 5, 0, 11, 6, 3, 10, 2, 8):
        status = "failed" if n % 3 == 0 else "succeeded"
        ars.runs.complete(run_id=ids[n], status=status, result=n, provenance=BY)
        ars.alarm()
    for limit in (1, 2, 5, 100):
        assert [run["run_id"] for run in every(ars.runs.list, limit=limit)] == ids
        failed = every(ars.runs.list, status="failed", limit=limit)
        assert [run["run_id"] for run in failed] == ids[::3]
    assert [ars.runs.result(run_id=ids[n])["result"] for n in (0, 5, 9)] == [0, 5, 9]


def test_a_late_result_that_arrives_during_rotation_is_not_lost(ars, bucket, clock):
    run_id = ars.runs.run(prompt="p", provenance=BY)["run_id"]
    for _ in range(2):
        ars.alarm()
        clock.advance(25 * DAY)
    clock.advance(25 * DAY)

    def finish(operation, key):
        if operation == "create" and key.startswith("runs/"):
            ars.runs.complete(run_id=run_id, status="succeeded", result="late", provenance=BY)

    bucket.after = finish
    ars.alarm()
    assert ars.runs.result(run_id=run_id)["result"] == "late"
    bucket.after = lambda *_: None
    clock.advance(31 * DAY)
    ars.alarm()
    assert (count(ars, "runs"), ars.runs.result(run_id=run_id)["result"]) == (0, "late")


def test_rows_stay_until_their_segment_reads_back_whole(open_store, bucket):
    ars = open_store(retention=ResidentWindow(max_rows=5))
    fill_log(ars, 10)

    def spoil(operation, key):
        if operation == "create" and key.startswith("log/"):
            bucket.damage(key)

    bucket.after = spoil
    with refused("storage_corrupt", "its rows stay resident"):
        ars.alarm()
    assert count(ars, "log_entries") == 10
    bucket.after = lambda *_: None
    assert ars.alarm().rotated_rows == 6
    assert len(whole_log(ars)) == 10


@pytest.mark.parametrize("fault", ["lose", "damage"])
def test_a_bad_segment_is_an_error_and_never_a_gap(open_store, bucket, fault):
    ars = open_store(retention=ResidentWindow(max_rows=5))
    fill_log(ars, 10)
    ars.alarm()
    [key] = bucket.listed("log/acme/segments/")
    getattr(bucket, fault)(key)
    with refused("storage_corrupt", key):
        ars.log.read()
    assert [entry["seq"] for entry in whole_log(ars, after_seq=6)] == [7, 8, 9, 10]


def test_the_resident_figures_equal_a_recount(open_store):
    ars = open_store(retention=ResidentWindow(max_rows=4))
    for n in range(7):
        finished_run(ars, result=n)
        ars.sessions.checkout(session_id=check_in(ars, "a")["session_id"], provenance=BY)
    check_in(ars, "a")
    ars.alarm()
    status = ars.status()
    for table in ("log_entries", "runs", "sessions", "leases"):
        ended = "" if table == "log_entries" else "WHERE ended_at_ms IS NOT NULL"
        recount = query(ars, f"SELECT count(*), sum(row_bytes) FROM {table} {ended}")
        assert recount == [(status.resident_rows[table], status.resident_bytes[table])]
        assert status.resident_rows[table] == 3
