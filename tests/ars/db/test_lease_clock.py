"""Setting the wall clock ends no session, lease or run, and prolongs none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ArsSettings
from ars_adapter.alarm.expiry import next_due_seconds
from reservoir import Limits
from tests.ars.harness import BY, DAY, check_in, every, fill_log, refused, whole_log

TIMEOUT = ArsSettings().session_timeout_seconds


def assert_lasts(ars, clock, seconds):
    [session] = every(ars.sessions.list)
    assert session["expires_at"] == clock.time() + seconds
    assert next_due_seconds(ars._account) == seconds
    clock.advance(seconds - 1)
    assert ars.alarm().expired_records == 0
    clock.advance(1)
    assert ars.alarm().expired_records == 1


@pytest.mark.parametrize("jump", [3600, 30 * DAY, -50, -DAY])
def test_a_jump_changes_nobodys_time(ars, clock, jump):
    lease_id = check_in(ars, "login")["lease_id"]
    clock.advance(100)
    clock.jump_wall(jump)
    with refused("conflict", "is held by"):
        check_in(ars, "login")
    ars.runs.run(prompt="p", lease_id=lease_id, provenance=BY)
    assert_lasts(ars, clock, TIMEOUT - 100)


def test_a_jump_while_the_store_is_closed_ends_nothing(ars, open_store, clock):
    check_in(ars)
    ars.close()
    clock.advance(100)
    clock.jump_wall(DAY)
    assert_lasts(open_store(), clock, TIMEOUT - 100)


def test_a_reboot_counts_for_as_long_as_it_took(ars, open_store, clock):
    check_in(ars)
    clock.jump_wall(DAY)
    ars.alarm()
    ars.close()
    clock.reboot(100)
    assert_lasts(open_store(), clock, TIMEOUT - 100)


def test_a_restore_knows_of_a_jump(ars, clock, restored):
    check_in(ars)
    clock.jump_wall(DAY)
    ars.alarm()
    clock.advance(100)
    assert_lasts(restored(), clock, TIMEOUT - 100)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("jump", [DAY, -DAY])
def test_a_refusal_may_end_while_the_clock_is_wrong(open_store, clock, jump, restarts):
    ars = open_store(limits=Limits(max_pending_rows=4))
    check_in(ars)
    clock.advance(100)
    with refused("pending_rows"):
        fill_log(ars, 3)
    clock.advance(2 * TIMEOUT)
    clock.jump_wall(jump)
    if restarts:
        ars.close()
        ars = open_store()
    assert ars.alarm().expired_records == 0
    clock.jump_wall(-jump)
    # A new process whose wall clock is behind the last write counts no time since that write.
    assert_lasts(ars, clock, TIMEOUT if restarts and jump < 0 else TIMEOUT - 100)


def test_a_pause_that_the_file_records_lasts_until_the_first_write(
    ars, open_store, restored, clock
):
    check_in(ars)
    ars.alarm()
    clock.advance(100)
    moved = restored()
    moved._account.note(refused_since_ms=moved._account.now_ms())
    moved.close()
    clock.reboot(DAY)
    moved = open_store(moved._account.path.stem)
    fill_log(moved, 1)
    assert_lasts(moved, clock, TIMEOUT - 100)


def test_a_restore_where_the_clock_is_behind_gives_one_timeout_at_most(ars, clock, restored):
    check_in(ars)
    ars.alarm()
    clock.jump_wall(-DAY)
    moved = restored()
    moved.alarm()
    assert_lasts(moved, clock, TIMEOUT)


def test_expiry_in_many_threads_ends_each_session_once(ars, clock):
    for _ in range(10):
        check_in(ars)
    clock.advance(TIMEOUT)
    clock.jump_wall(DAY)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: ars._alarm.expire(), range(4))) == 10
    assert [entry["type"] for entry in whole_log(ars)].count("session-lost") == 10
