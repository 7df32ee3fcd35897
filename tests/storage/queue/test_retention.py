"""What age and the caps remove, and what they never do."""

from datetime import timedelta

import pytest

from reservoir import Retention
from tests.support.checks import bodies, maintained
from tests.support.server import wait_for


def test_by_default_only_delivered_events_age_out(buffer, clock):
    buffer.append_many([b"done", b"dead", b"pending"])
    done, dead = buffer.claim(2)
    buffer.ack([done])
    buffer.dead_letter([dead])
    clock.advance(3599)
    assert maintained(buffer).delivered_rows == 1
    clock.advance(1)
    assert maintained(buffer).delivered_rows == 0
    clock.advance(10 * 365 * 86400)
    maintained(buffer)
    assert bodies(buffer) == [b"dead", b"pending"]


def test_delivered_bytes_stay_within_their_cap_without_maintenance(opened):
    buffer = opened(retention=Retention(max_delivered_bytes=4))
    buffer.append_many([b"aa", b"bb", b"c"])
    buffer.ack(buffer.claim(2))
    assert bodies(buffer, "delivered") == [b"aa", b"bb"]
    buffer.ack(buffer.claim())
    assert bodies(buffer, "delivered") == [b"bb", b"c"]


def test_expiry_moves_pending_events_to_dead_letters_but_not_leased_ones(opened, clock):
    buffer = opened(retention=Retention(pending=timedelta(minutes=1)))
    buffer.append_many([b"held", b"waiting", b"fresh"])
    _, waiting = buffer.claim(2, lease_seconds=1000)
    buffer.retry([waiting], delay_seconds=1000)
    clock.advance(59)
    buffer.append(b"young")
    assert maintained(buffer).dead_letter_rows == 0
    clock.advance(1)
    maintained(buffer)
    assert bodies(buffer, "dead_letter") == [b"waiting", b"fresh"]
    assert "expired" in buffer.events(state="dead_letter")[0].error
    assert [event.body for event in buffer.claim(9)] == [b"young"]
    assert buffer.check() == []


def test_dead_letters_age_from_when_they_died(opened, clock):
    buffer = opened(retention=Retention(dead_letter=60))
    buffer.append(b"a")
    clock.advance(1000)
    buffer.dead_letter(buffer.claim())
    clock.advance(59)
    assert maintained(buffer).dead_letter_rows == 1
    clock.advance(1)
    assert maintained(buffer).dead_letter_rows == 0


def test_maintenance_works_in_bounded_steps(buffer, clock):
    buffer.append_many([b"x"] * 5000)
    buffer.ack(buffer.claim(5000))
    clock.advance(3600)
    assert buffer.maintain()
    assert 0 < buffer.snapshot().delivered_rows < 5000
    assert maintained(buffer).delivered_rows == 0


def test_a_program_that_never_asks_gets_maintenance(opened, clock):
    buffer = opened(auto_maintain=True)
    buffer.append(b"a")
    buffer.ack(buffer.claim())
    assert bodies(buffer) == [b"a"]
    clock.advance(3600)
    wait_for(lambda: bodies(buffer) == [], "the delivered event to be pruned")


@pytest.mark.parametrize("jump_seconds", [86_400, -86_400])
@pytest.mark.parametrize("while_closed", [False, True])
def test_a_jump_of_the_wall_clock_deletes_nothing_early_and_delays_nothing(
    opened, clock, jump_seconds, while_closed
):
    buffer = opened(retention=Retention(pending=600, delivered=600, dead_letter=600, keys=600))
    for number in range(3):
        buffer.append(number, key=str(number))
    buffer.ack(buffer.claim())
    buffer.dead_letter(buffer.claim())
    if while_closed:
        buffer.close()
    clock.jump_wall(jump_seconds)
    buffer = opened() if while_closed else buffer

    def counts():
        after = maintained(buffer)
        return after.pending_rows, after.delivered_rows, after.dead_letter_rows, after.key_rows

    clock.advance(599)
    assert counts() == (1, 1, 1, 3)
    clock.advance(1)
    assert counts() == (0, 0, 1, 1)
