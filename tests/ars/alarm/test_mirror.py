"""The mirror runs beside the writes and never in their way.

klappy://canon/constraints/ars-bounded-storage#P4
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ArsSettings, ResidentWindow
from ars_adapter.db import schema_meta
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.objects.tails import read_tail
from reservoir import CapacityRefused, Limits
from tests.ars.harness import (
    BY,
    DAY,
    check_in,
    contents,
    count,
    every,
    fill_log,
    on_both_backends,
    populate,
    refused,
    whole_log,
)


def write_until_refused(ars):
    for written in range(1000):
        try:
            ars.board.upsert(id=f"item-{written}", title="T", provenance=BY)
        except CapacityRefused:
            return written
    pytest.fail("the quota was never reached")


def fail_to_mirror(ars):
    with pytest.raises(ObjectsUnreachable):
        ars.alarm()


def test_writes_finish_while_the_alarm_is_stuck_in_the_bucket(ars, bucket, restored):
    populate(ars, "a")
    stuck, release = threading.Event(), threading.Event()

    def hang(operation, key):
        if operation == "create" and key.startswith("changes/"):
            stuck.set()
            assert release.wait(60)

    bucket.before = hang
    with ThreadPoolExecutor(1) as pool:
        alarm = pool.submit(ars.alarm)
        assert stuck.wait(60)
        calls = len(bucket.calls)
        populate(ars, "b")
        assert len(bucket.calls) == calls
        release.set()
        alarm.result()
    ars.alarm()
    assert contents(restored()) == contents(ars)


def test_the_watermark_follows_what_was_mirrored_and_outlasts_the_process(ars, open_store):
    watermarks = [0]
    for entries in (3, 0, 2):
        fill_log(ars, entries)
        assert ars.status().mirror_lag_events == entries
        assert ars.alarm().mirrored_events == entries
        watermarks.append(ars.status().watermark)
    assert watermarks == [0, 3, 3, 5]
    ars.close()
    assert open_store().status().watermark == 5


def test_the_watermark_and_the_acknowledgement_commit_together(ars, monkeypatch):
    fill_log(ars, 3)
    write = schema_meta.write

    def fail_after_the_watermark(tx, **values):
        write(tx, **values)
        if "watermark" in values:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schema_meta, "write", fail_after_the_watermark)
        ars.alarm()
    assert (ars.status().watermark, ars.status().mirror_lag_events) == (0, 3)
    ars.alarm()
    assert (ars.status().watermark, ars.status().mirror_lag_events) == (3, 0)


def test_a_tail_object_ends_only_where_a_commit_ends(ars, bucket, monkeypatch):
    monkeypatch.setattr("ars_adapter.alarm.mirror._BATCH_EVENTS", 4)
    ends = [3, 6, 15, 16]
    for start, end in zip([0, *ends], ends, strict=False):
        fill_log(ars, end - start)
    ars.alarm()
    objects = ars._account.objects
    lasts = [read_tail(objects, tail).last for tail in objects.tails()]
    assert len(lasts) > 1
    assert {16} <= set(lasts) <= set(ends)


def test_the_tail_refers_to_a_body_without_copying_it(ars, bucket):
    ars.runs.run(prompt="p" * 500_000, provenance=BY)
    ars.alarm()
    assert len(bucket.get(*bucket.listed("changes/acme/"))) < 10_000


def test_an_idle_store_writes_and_lists_nothing(ars, bucket, clock):
    ars.alarm()
    assert bucket.written() == []
    ars.board.upsert(id="a", title="A", provenance=BY)
    ars.alarm()
    clock.advance(2 * DAY)
    ars.alarm()
    bucket.calls.clear()
    for _ in range(3):
        clock.advance(3000)
        ars.alarm()
    assert [operation for operation, _ in bucket.calls] == ["read"] * 9


@on_both_backends
def test_a_long_outage_refuses_writes_at_the_quota_and_mends_itself(
    open_store, bucket, clock, restored
):
    ars = open_store(limits=Limits(max_pending_rows=41), retention=ResidentWindow(max_rows=5))
    bucket.down = True
    assert write_until_refused(ars) == 20
    before = contents(ars)
    with refused("pending_rows") as caught:
        check_in(ars, "login")
    assert (caught.value.status, caught.value.retryable) == (503, True)
    for days in (20, 40):
        clock.advance(20 * DAY)
        fail_to_mirror(ars)
        status = ars.status()
        assert (status.mirror_lag_events, status.mirror_lag_seconds) == (40, days * DAY)
    assert (contents(ars), status.last_alarm_success_at) == (before, None)
    bucket.down = False
    assert ars.alarm().rotated_rows == 20
    assert (ars.status().mirror_lag_events, len(whole_log(ars))) == (0, 20)
    check_in(ars, "login")
    ars.alarm()
    assert contents(restored()) == contents(ars)


def test_what_frees_or_settles_gets_in_while_writes_are_refused(open_store):
    ars = open_store()
    populate(ars)
    first, second = check_in(ars, "one"), check_in(ars, "two")
    ars = open_store(limits=Limits(max_pending_rows=ars.status().mirror_lag_events))
    assert write_until_refused(ars) == 0
    ars.leases.release(lease_id=first["lease_id"], provenance=BY)
    ars.sessions.checkout(session_id=second["session_id"], debrief="bye", provenance=BY)
    ars.members.remove(id="member-a", provenance=BY)
    ars.driver_flights.remove(id="flight-a", provenance=BY)
    ars.driver_kv.remove(key="kept-a", provenance=BY)
    assert [lease["item_id"] for lease in every(ars.leases.list, status="active")] == ["item-a"]
    assert [count(ars, table) for table in ("members", "driver_flights", "driver_kv")] == [0, 0, 0]


def test_an_expiry_or_a_checkout_larger_than_the_whole_quota_still_gets_in(open_store, clock):
    ars = open_store(limits=Limits(max_pending_rows=5))
    leaving, silent = check_in(ars)["session_id"], check_in(ars)["session_id"]
    for n, session_id in enumerate([leaving, silent] * 5):
        ars.alarm()
        ars.leases.claim(session_id=session_id, item_id=str(n), provenance=BY)
    assert len(ars.sessions.checkout(session_id=leaving, provenance=BY)["lease_ids"]) == 5
    ars.alarm()
    clock.advance(DAY)
    assert ars.alarm().expired_records == 1
    assert every(ars.leases.list, status="active") == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("quota", [20, 21], ids=["nearly full", "full"])
def test_time_in_which_writes_were_refused_costs_no_lease(
    open_store, bucket, clock, restarts, quota
):
    options = {
        "limits": Limits(max_pending_rows=quota),
        "settings": ArsSettings(session_timeout_seconds=100, lease_ttl_seconds=100),
    }
    ars = open_store(**options)
    session = check_in(ars, "login")
    bucket.down = True
    clock.advance(60)
    write_until_refused(ars)
    clock.advance(DAY)
    fail_to_mirror(ars)
    if restarts:
        ars.close()
        clock.advance(DAY)
        ars = open_store(**options)
    bucket.down = False
    assert ars.alarm().expired_records == 0
    with refused("conflict", session["session_id"]):
        check_in(ars, "login")
    clock.advance(39)
    assert ars.alarm().expired_records == 0
    clock.advance(1)
    assert ars.alarm().expired_records == 1


def test_leases_still_lapse_while_the_bucket_is_down_and_writes_are_taken(ars, bucket, clock):
    check_in(ars, "login")
    bucket.down = True
    clock.advance(DAY)
    fail_to_mirror(ars)
    assert [lease["status"] for lease in every(ars.leases.list)] == ["expired"]


@on_both_backends
def test_an_upload_that_landed_without_an_answer_does_no_harm(ars, bucket, restored):
    def lose_the_answer(operation, key):
        if operation == "create" and key.startswith("changes/"):
            raise ObjectsUnreachable(key, "timed out")

    fill_log(ars, 1)
    ars.alarm()
    bucket.after = lose_the_answer
    for tag in "ab":
        populate(ars, tag)
        fail_to_mirror(ars)
    bucket.after = lambda *_: None
    fill_log(ars, 1)
    ars.alarm()
    assert len(ars._account.objects.tails()) == 3  # The one that landed was taken as it was.
    assert contents(restored()) == contents(ars)


def test_a_store_that_claims_to_have_what_it_lacks_is_not_believed(ars, bucket, monkeypatch):
    fill_log(ars, 1)
    ars.alarm()
    fill_log(ars, 1)
    monkeypatch.setattr(bucket, "create", lambda key, data: False)
    with refused("storage_io", "neither took the object nor has it"):
        ars.alarm()
    assert ars.status().mirror_lag_events == 1


def test_writers_readers_and_alarms_on_two_handles_lose_nothing(open_store, restored):
    stores = [open_store(retention=ResidentWindow(max_rows=10)) for _ in range(2)]

    def work(n):
        ars = stores[n % 2]
        for step in range(15):
            run_id = ars.runs.run(prompt=f"{n}-{step}", provenance=BY)["run_id"]
            ars.runs.complete(run_id=run_id, status="failed", result=step, provenance=BY)
            if step % 4 == n:
                ars.alarm(full=step > 10)
            assert ars.runs.seed(run_id=run_id)["prompt"] == f"{n}-{step}"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [entry["seq"] for entry in whole_log(stores[0])] == list(range(1, 121))
    assert stores[0].verify().problems == []
    assert contents(restored()) == contents(stores[1])
