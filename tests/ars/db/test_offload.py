"""Large values become pointers, and come back whole.

klappy://canon/constraints/ars-bounded-storage#P2
"""

import hashlib
import json

import pytest

from ars_adapter import ArsSettings
from ars_adapter.model.enforcers import MAX_ROW_BYTES
from ars_adapter.model.tables import MIRRORED
from reservoir import Limits
from tests.ars.harness import (
    BY,
    KIB,
    check_in,
    contents,
    count,
    every,
    finished_run,
    largest_row_bytes,
    on_both_backends,
    populate,
    query,
    refused,
    whole_log,
)

LARGE = "é" * (40 * KIB)  # Under the cap in characters, and over it in bytes.


@on_both_backends
def test_a_large_result_lives_in_the_bucket_and_its_row_only_points_to_it(ars, bucket):
    result = {"summary": "Fixed", "diff": "+ a line\n" * 300_000}
    run_id = finished_run(ars, result=result)
    assert ars.runs.result(run_id=run_id)["result"] == result  # Still staged.
    assert bucket.written() == []
    ars.alarm()
    [(ref, size, digest)] = query(ars, "SELECT result_ref, result_bytes, result_sha256 FROM runs")
    body = bucket.get(ref)
    assert json.loads(body) == result
    assert (size, digest) == (len(body), hashlib.sha256(body).hexdigest())
    assert ref == f"blobs/acme/{digest}"
    assert largest_row_bytes(ars) < 2 * KIB
    assert count(ars, "staged_bodies") == 0
    assert ars.runs.result(run_id=run_id)["result"] == result


def test_a_seed_and_its_log_entry_share_one_body(ars, bucket):
    run_id = ars.runs.run(prompt="p" * 300, provenance=BY)["run_id"]
    ars.alarm()
    [(ref, preview)] = query(ars, "SELECT prompt_ref, prompt_preview FROM seeds")
    assert query(ars, "SELECT data, data_ref FROM log_entries") == [(None, ref)]
    assert (bucket.listed("blobs/acme/"), preview) == ([ref], "p" * 200)
    [entry] = whole_log(ars)
    assert entry["type"] == "flight-seeded"
    assert (entry["data"]["run_id"], entry["data"]["prompt"]) == (run_id, "p" * 300)


@pytest.mark.parametrize("data", [{"prompt": "", "n": 1}, {"prompt": 7}, "text", {"a": 1}])
def test_a_callers_own_flight_seeded_entry_is_offloaded_too(ars, data):
    ars.log.append(type="flight-seeded", data=data, provenance=BY)
    ars.alarm()
    assert query(ars, "SELECT data, data_ref IS NOT NULL FROM log_entries") == [(None, 1)]
    assert whole_log(ars)[0]["data"] == data


def test_every_other_field_is_offloaded_past_the_cap_and_comes_back_whole(ars):
    by = {"actor": "test", "trace": LARGE}
    session_id = check_in(ars)["session_id"]
    ars.sessions.heartbeat(session_id=session_id, note=LARGE, provenance=by)
    ars.sessions.checkout(session_id=session_id, debrief=LARGE, provenance=by)
    ars.board.upsert(id="a", title=LARGE, notes=LARGE, provenance=by)
    ars.members.upsert(id="a", data=LARGE, provenance=by)
    ars.driver_flights.upsert(id="a", data=LARGE, provenance=by)
    ars.driver_kv.upsert(key="a", value=LARGE, provenance=by)
    ars.log.append(type="t", data=LARGE, provenance=by)
    for _ in ("staged", "uploaded"):
        [session], item, entry = every(ars.sessions.list), ars.board.get(id="a"), whole_log(ars)[-1]
        values = [session["note"], session["debrief"], item["title"], item["notes"], entry["data"]]
        values += [ars.members.get(id="a")["data"], ars.driver_flights.get(id="a")["data"]]
        assert [*values, ars.driver_kv.get(key="a")["value"]] == [LARGE] * 8
        assert item["provenance"] == entry["provenance"] == by
        assert largest_row_bytes(ars) < 2 * KIB
        ars.alarm()


def test_no_row_passes_the_cap_at_any_size_near_it(ars):
    for size in range(MAX_ROW_BYTES - 300, MAX_ROW_BYTES + 100, 20):
        ars.board.upsert(id=str(size), title="t" * 100, notes="n" * size, provenance=BY)
    assert 0 < count(ars, "blob_refs") < count(ars, "board_items")
    assert MAX_ROW_BYTES - 400 < largest_row_bytes(ars) <= MAX_ROW_BYTES
    assert all(len(item["notes"]) == int(item["id"]) for item in every(ars.board.list))


def test_fields_that_only_together_pass_the_cap_lose_the_largest(ars):
    ars.board.upsert(id="a", title="t" * 30 * KIB, notes="n" * 40 * KIB, provenance=BY)
    assert query(ars, "SELECT length(title), notes FROM board_items") == [(30 * KIB, None)]


def test_the_index_has_a_row_for_every_pointer_and_no_other(ars):
    populate(ars)
    ars.driver_kv.upsert(key="replaced", value=LARGE, provenance=BY)
    ars.driver_kv.upsert(key="replaced", value="small", provenance=BY)
    ars.driver_kv.upsert(key="removed", value=LARGE, provenance=BY)
    ars.driver_kv.remove(key="removed", provenance=BY)
    pointers = [
        (table.name, *row)
        for table in MIRRORED.values()
        for name in table.bodies
        for row in query(
            ars,
            f"SELECT {table.key}, {name}_ref, {name}_bytes, {name}_sha256 FROM {table.name} "
            f"WHERE {name}_ref IS NOT NULL",
        )
    ]
    indexed = query(ars, "SELECT owner_table, owner_id, ref, bytes, sha256 FROM blob_refs")
    assert len(pointers) == 4
    assert sorted(indexed) == sorted(pointers)


def test_a_write_never_fetches_a_large_field_for_its_reply(ars, bucket):
    ars.board.upsert(id="a", title="A", notes=LARGE, provenance=BY)
    ars.alarm()
    bucket.calls.clear()
    reply = ars.board.upsert(id="a", title="B", provenance=BY)
    assert (bucket.calls, list(reply["omitted"])) == ([], ["notes"])
    assert ars.board.get(id="a")["notes"] == LARGE


def test_a_damaged_body_is_never_returned_and_hides_no_other_record(ars, bucket):
    ars.members.upsert(id="a", data=LARGE, provenance=BY)
    ars.members.upsert(id="b", data="small", provenance=BY)
    ars.alarm()
    [key] = bucket.listed("blobs/acme/")
    bucket.damage(key)
    with refused("storage_corrupt", key):
        ars.members.get(id="a")
    damaged, sound = every(ars.members.list)
    assert "data" not in damaged
    assert key in damaged["omitted"]["data"]
    assert sound["data"] == "small"


def test_writing_a_damaged_body_again_mends_it(ars, bucket):
    ars.members.upsert(id="a", data=LARGE, provenance=BY)
    ars.alarm()
    bucket.damage(*bucket.listed("blobs/acme/"))
    ars.members.upsert(id="b", data=LARGE, provenance=BY)
    ars.alarm()
    assert ars.members.get(id="a")["data"] == LARGE


def test_a_body_at_the_default_limit_is_taken_and_one_byte_more_is_not(ars):
    prompt = "p" * ArsSettings().max_body_bytes
    before = contents(ars)
    with refused("event_too_large", "prompt: ") as caught:
        ars.runs.run(prompt=prompt + "p", provenance=BY)
    assert (caught.value.status, contents(ars)) == (413, before)
    run_id = ars.runs.run(prompt=prompt, provenance=BY)["run_id"]
    for _ in ("staged", "uploaded"):
        assert ars.runs.seed(run_id=run_id)["prompt"] == prompt
        ars.alarm()


def test_a_write_that_could_never_fit_the_quota_is_not_told_to_retry(open_store):
    ars = open_store(limits=Limits(max_pending_bytes=200 * KIB))
    with refused("batch_too_large"):
        ars.board.upsert(id="a", title="t" * 150 * KIB, notes="n" * 150 * KIB, provenance=BY)
    assert ars.status().mirror_lag_events == 0


def test_a_page_of_large_values_is_cut_short_and_loses_none(ars, monkeypatch):
    monkeypatch.setattr("ars_adapter.db.reading.MAX_PAGE_BYTES", 200 * KIB)
    for n in range(5):
        ars.log.append(type="t", data=LARGE + str(n), provenance=BY)
    assert len(ars.log.read()["entries"]) == 2
    assert [entry["data"][-1] for entry in whole_log(ars)] == list("01234")
