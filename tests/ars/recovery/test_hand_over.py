"""Moving an account on purpose loses nothing, and moving it by force says what it may lose."""

import pytest

from ars_adapter import ArsSettings, restore
from ars_adapter.model.errors import ObjectsUnreachable
from tests.ars.harness import (
    BY,
    DAY,
    check_in,
    contents,
    every,
    everything,
    fill_log,
    on_both_backends,
    populate,
    refused,
)


@pytest.fixture
def owner(ars):
    """A store with mirrored changes, and others that are not."""
    populate(ars, "a")
    ars.alarm()
    populate(ars, "b")
    return ars


@pytest.fixture
def attempt(tmp_path, bucket):
    return lambda: restore(tmp_path / "new.db", account="acme", objects=bucket)


def at_the_end_mark(bucket, ars, hook, act):
    def watch(operation, key):
        status = ars.status()
        if operation == "create" and status.fenced and not status.mirror_lag_events:
            setattr(bucket, hook, lambda *_: None)
            act(key)

    setattr(bucket, hook, watch)


@on_both_backends
def test_a_hand_over_beside_the_owner_stops_it_and_brings_every_write(
    owner, open_store, attempt, tmp_path, caplog
):
    def keep_writing(stage, done, total):
        if not owner.status().fenced:
            fill_log(owner, 1, "late")

    last_seq = open_store().hand_over(progress=keep_writing)
    with refused("conflict", "handed over"):
        fill_log(owner, 1)
    report = attempt()
    assert (report.handed_over, report.last_seq, caplog.messages) == (True, last_seq, [])
    assert contents(tmp_path / "new.db") == contents(owner)
    assert everything(owner)[2][-1]["data"] == "late"


def test_a_store_that_has_handed_over_rests_and_says_how_things_stand(
    owner, bucket, clock, restored
):
    assert owner.hand_over() == owner.hand_over()
    fill_log(new := restored(), 1)
    new.alarm()
    clock.advance(2 * DAY)
    bucket.calls.clear()
    assert not any(vars(owner.alarm()).values())
    assert bucket.calls == []
    with refused("conflict", "restored elsewhere already"):
        owner.hand_over()
    assert owner.status().snapshot_overdue_seconds == 0
    assert owner.verify().ok


def test_writes_go_on_if_the_hand_over_cannot_reach_the_objects(owner, bucket):
    bucket.down = True
    with refused("storage_io"):
        owner.hand_over()
    assert owner.status().fenced is None


@pytest.mark.parametrize("hook", ["before", "after"])
def test_the_next_alarm_finishes_an_interrupted_hand_over(owner, bucket, open_store, attempt, hook):
    def fail(key):
        raise ObjectsUnreachable(key, "timed out")

    at_the_end_mark(bucket, owner, hook, fail)
    with refused("storage_io"):
        owner.hand_over()
    owner.close()
    (restarted := open_store()).alarm()
    assert "handed over" in restarted.status().fenced
    assert attempt().handed_over


@pytest.mark.parametrize("jump_seconds", [0, 3600])
def test_the_time_between_two_owners_costs_no_lease(open_store, restored, clock, jump_seconds):
    settings = ArsSettings(session_timeout_seconds=100, lease_ttl_seconds=100)
    old = open_store(settings=settings)
    check_in(old, "login")
    clock.advance(60)
    clock.jump_wall(jump_seconds)
    last_seq = old.hand_over()
    clock.advance(DAY)
    new = restored(last_seq, settings=settings)
    assert new.alarm().expired_records == 0
    clock.advance(39)
    assert new.alarm().expired_records == 0
    clock.advance(1)
    assert new.alarm().expired_records == 1


def test_the_end_mark_shows_a_missing_last_change_and_the_old_store_mends_it(
    owner, bucket, attempt, tmp_path
):
    owner.hand_over()
    bucket.lose(key := bucket.listed("changes/acme/")[-2])
    with refused("storage_corrupt", key):
        attempt()
    assert owner.alarm(full=True).took_snapshot
    assert attempt().handed_over
    assert contents(tmp_path / "new.db") == contents(owner)


@pytest.mark.parametrize("kind", ["changes", "snapshots"])
def test_a_hand_over_mends_the_objects_that_the_restore_would_fail_on(
    owner, bucket, restored, kind
):
    owner.alarm()
    bucket.lose(bucket.listed(f"{kind}/")[-1])
    owner.hand_over()
    assert contents(restored()) == contents(owner)


def test_objects_that_are_lost_after_a_hand_over_can_be_started_afresh(owner, bucket, attempt):
    owner.hand_over()
    for key in bucket.listed("changes/") + bucket.listed("snapshots/") + bucket.listed("epochs/"):
        bucket.lose(key)
    with refused("storage_io", "not here"):
        owner.hand_over()
    owner.alarm(afresh=True)
    assert attempt().handed_over


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_restore_that_fails_at_its_last_step_leaves_the_owner_in_charge(
    owner, bucket, attempt, restored, is_idle
):
    def fail_the_claim(operation, key):
        if operation == "create" and key.startswith("epochs/"):
            bucket.before = lambda *_: None
            raise ObjectsUnreachable(key, "down")

    if is_idle:
        owner.alarm()
    bucket.before = fail_the_claim
    with refused("storage_io"):
        attempt()
    with refused("storage_io", "left unfinished"):
        owner.alarm()
    fill_log(owner, 1)
    owner.alarm()
    assert contents(restored()) == contents(owner)


def test_a_restore_without_a_hand_over_warns_and_the_old_store_exports_the_rest(
    owner, attempt, caplog, clock
):
    report = attempt()
    assert (report.handed_over, report.warnings) == (False, [])
    assert report.last_change_at == clock.time()
    assert f"accepted after change {report.last_seq} " in caplog.messages[-1]
    with refused("conflict", "restored elsewhere"):
        owner.hand_over()
    changes = list(owner.unmirrored())
    assert changes[-1]["seq"] == report.last_seq + owner.status().mirror_lag_events
    rows = {change["table"]: change["row"] for change in changes if change["op"] == "put"}
    assert (rows["board_items"]["notes"], rows["seeds"]["prompt"]) == ("b" * 70_000, "prompt b")


def test_what_a_restore_overtakes_never_counts_as_mirrored(owner, bucket, restored):
    def restore_just_before_the_upload(operation, key):
        if operation == "create" and key.startswith("changes/"):
            bucket.before = lambda *_: None
            restored()

    lag = owner.status().mirror_lag_events
    bucket.before = restore_just_before_the_upload
    with refused("conflict", "restored elsewhere"):
        owner.alarm()
    assert owner.status().mirror_lag_events == lag


def test_a_copy_writes_no_object_takes_no_write_and_fences_nobody(owner, bucket, restored, clock):
    owner.alarm()
    bucket.calls.clear()
    copy = restored(copy=True)
    assert everything(copy) == everything(owner)
    clock.advance(40 * DAY)
    copy.alarm()
    assert copy.verify().ok
    for attempt in (
        lambda: copy.members.remove(id="member-a", provenance=BY),
        lambda: copy.alarm(full=True),
        copy.hand_over,
    ):
        with refused("conflict", "read-only copy"):
            attempt()
    assert (bucket.written(), len(every(copy.leases.list, status="expired"))) == ([], 0)
    assert owner.verify().ok
