"""A restore to an earlier change or time, and a verify that has only the objects."""

from datetime import UTC, datetime

import pytest

from ars_adapter import restore
from ars_adapter.recovery.verifying import verify
from tests.ars.harness import BY, DAY, contents, fill_log, populate, refused, whole_log


@pytest.fixture
def states(ars, clock):
    """The seq, time and contents after each of nine writes: a snapshot, and two tail objects."""
    found = []
    for n in range(9):
        clock.advance(10)
        ars.board.upsert(id="item", title=str(n), provenance=BY)
        found.append((ars._account.last_seq(), at(clock.time()), contents(ars)))
        if n % 3 == 2:
            ars.alarm()
    return found


def at(unix_time):
    return datetime.fromtimestamp(unix_time, UTC)


def test_every_write_can_be_reached_by_its_change_and_by_its_time(states, restored):
    for seq, time, expected in states:
        assert contents(restored(seq, copy=True)) == expected
        assert contents(restored(time, copy=True)) == expected


def test_a_change_in_the_middle_of_a_write_gives_the_write_before(states, restored):
    assert states[4][0] + 1 < states[5][0]
    assert contents(restored(states[4][0] + 1, copy=True)) == states[4][2]


def test_going_back_makes_a_history_that_later_restores_follow(states, restored, clock):
    second = restored()
    fill_log(second, 1, "abandoned")
    second.alarm()
    third = restored(states[3][0])  # To before the epoch that it replaces.
    assert contents(third) == contents(restored(copy=True)) == states[3][2]
    with refused("conflict", "restored elsewhere"):
        second.alarm()
    for _ in range(3):
        fill_log(third, 20, "kept")
        clock.advance(DAY)
        third.alarm()
        assert third.verify().problems == []
    assert whole_log(restored()) == whole_log(third)


def test_a_point_that_is_not_in_the_objects_is_refused_with_what_is(
    ars, states, restored, clock, bucket
):
    with refused("not_found", f"end at change {states[-1][0]}"):
        restored(states[-1][0] + 1)
    with refused("not_found", f"first write: change {states[0][0]}"):
        restored(at(1e9))
    clock.advance(DAY)
    ars.alarm()
    for until in states[0][:2]:
        with refused("not_found", f"go back to change {states[2][0]}"):
            restored(until)
    assert len(bucket.listed("epochs/")) == 1


def test_a_restore_says_what_it_gives_up_and_is_a_plain_one_if_that_is_nothing(
    ars, states, restored, caplog
):
    restored(at(4e9))
    assert "was not handed over" in caplog.messages[-1]
    restored(states[3][0])
    assert caplog.messages[-1].endswith(f"through at least {states[-1][0]}")


@pytest.mark.parametrize("until", [0, True, 1.5, "5", datetime(2026, 1, 1)])
def test_an_unclear_point_is_refused(tmp_path, bucket, until):
    with refused("invalid_request", "until must be"):
        restore(tmp_path / "new.db", account="acme", objects=bucket, until=until)


@pytest.mark.parametrize("fault", ["lose", "damage"])
def test_a_bad_tail_object_names_the_change_that_can_still_be_restored(
    ars, states, bucket, restored, fault
):
    fill_log(ars, 1)
    ars.alarm()
    getattr(bucket, fault)(key := bucket.listed("changes/")[2])
    seq, _, expected = states[5]
    with refused("storage_corrupt", key) as caught:
        restored()
    assert f"--until {seq}`" in caught.value.action
    assert f"--until {seq}`" in verify(account="acme", objects=bucket).problems[-1]
    assert contents(restored(seq)) == contents(restored()) == expected


@pytest.mark.parametrize("kind", ["epochs", "snapshots", "changes", "blobs", "log"])
def test_verify_finds_damage_from_the_objects_alone(ars, bucket, clock, kind):
    populate(ars, "a")
    clock.advance(31 * DAY)
    ars.alarm()
    populate(ars, "b")
    ars.alarm()
    bucket.calls.clear()
    report = verify(account="acme", objects=bucket)
    assert (report.ok, report.compared, report.last_seq) == (True, False, ars.status().watermark)
    assert (report.rows["board_items"], bucket.written()) == (2, [])
    bucket.damage(key := bucket.listed(f"{kind}/")[-1 if kind == "changes" else 0])
    assert key in verify(account="acme", objects=bucket).problems[0]


def test_verify_without_a_database_is_not_misled_by_a_collection(ars, states, bucket, clock):
    ars.alarm(full=True)

    def collect(stage, done, total):
        if stage == "check snapshots":
            clock.advance(DAY)
            ars.alarm()

    assert verify(account="acme", objects=bucket, progress=collect).problems == []
    assert bucket.listed("changes/") == []
