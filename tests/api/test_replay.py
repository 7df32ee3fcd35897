"""Appending delivered events again."""

from datetime import timedelta

import pytest

from reservoir import CapacityRefused, Limits, NewEvent, Retention, Unfinished
from reservoir.api import restoring
from tests.faults.contents import drain, verified
from tests.support.checks import bodies, maintained, refused, seqs


def delivered(queue, *values):
    queue.append_many(values)
    return drain(queue)


def test_a_replay_is_the_same_event_with_a_new_id_and_its_key_still_catches_retries(buffer, clock):
    buffer.append(b"x" * 900, key="k", content_type="text/plain", headers={"X-A": "1"})
    (first,) = drain(buffer)
    clock.advance(5)
    assert buffer.replay(key="k").count == 1
    (again,) = buffer.claim()
    for field in ("body", "key", "content_type", "headers", "size", "attempts"):
        assert getattr(again, field) == getattr(first, field)
    assert (again.id != first.id, again.accepted_at) == (True, clock.time())
    assert seqs(buffer.find(key="k")) == [1, 2]
    retry = buffer.append(b"x" * 900, key="k")
    assert (retry.seq, retry.duplicate, len(verified(buffer))) == (1, True, 2)


def test_only_delivered_events_are_replayed(buffer):
    buffer.append_many([b"done", b"dead", b"claimed", b"waiting"])
    events = buffer.claim(3)
    buffer.ack(events[:1]), buffer.dead_letter(events[1:2])
    assert buffer.replay().count == 1
    assert bodies(buffer, "pending") == [b"waiting", b"done"]
    with refused("invalid_request"):
        buffer.replay(state="dead_letter")


def test_a_replay_goes_to_its_own_stream_alone_even_during_a_pause(buffer):
    orders, audit = buffer.stream("orders"), buffer.stream("audit", copy_of="orders")
    delivered(orders, b"1"), drain(audit)
    buffer.pause("ingress")
    buffer.replay(stream="orders")
    assert (bodies(orders, "pending"), bodies(audit, "pending")) == ([b"1"], [])
    buffer.replay(stream="audit")
    assert (bodies(orders, "pending"), bodies(audit, "pending")) == ([b"1"], [b"1"])


def test_a_replay_that_meets_the_quota_says_how_far_it_got_and_can_go_on_without_doubles(
    buffer, monkeypatch
):
    monkeypatch.setattr(restoring, "STEP_EVENTS", 3)
    other, values = buffer.stream("other"), [b"%d" % n for n in range(20)]
    for value in values:
        delivered(other if int(value) % 3 else buffer, value)
    other = buffer.stream("other", limits=Limits(max_pending_rows=8))
    where, again, stops = {}, [], 0
    while where is not None:
        try:
            count, where = buffer.replay(**where).count, None
        except Unfinished as error:
            assert (error.reason, error.stream) == ("pending_rows", "other")
            count, where = (
                error.done.count,
                {"after": error.done.after, "before": error.done.before},
            )
            stops += 1
        events = drain(buffer) + drain(other)
        assert count == len(events)
        again += sorted(events, key=lambda event: event.seq)
    assert ([event.body for event in again], stops) == (values, 3)


@pytest.mark.parametrize("limits", [Limits(max_pending_rows=10), Limits(max_pending_bytes=10)])
def test_a_replay_leaves_half_of_the_quota_to_senders(buffer, limits):
    delivered(buffer, *[b"x"] * 20)
    buffer.set_limits(limits)
    with pytest.raises(Unfinished, match="half"):
        buffer.replay()
    assert buffer.snapshot().admitting
    assert len(buffer.append_many([b"y"] * 5)) == buffer.snapshot().pending_rows / 2


def test_with_no_room_at_all_it_is_an_ordinary_refusal(buffer):
    delivered(buffer, b"1")
    buffer.append(b"2")
    buffer.set_limits(Limits(max_pending_rows=1))
    with refused("pending_rows", CapacityRefused):
        buffer.replay()


def test_it_can_wait_for_a_consumer_to_make_room(opened, monkeypatch):
    delivered(buffer := opened(), b"1", b"2", b"3")
    buffer.set_limits(Limits(max_pending_rows=1))
    taken = []
    monkeypatch.setattr(restoring.time, "sleep", lambda _: taken.extend(drain(buffer)))
    assert buffer.replay(wait_seconds=60).count == 3
    assert [event.body for event in taken + drain(buffer)] == [b"1", b"2", b"3"]


def test_it_says_if_the_oldest_asked_for_are_no_longer_kept(opened, clock):
    buffer, start = opened(retention=Retention(delivered=100)), clock.time()
    delivered(buffer, b"gone")
    clock.advance(60)
    delivered(buffer, b"kept")
    clock.advance(60)
    maintained(buffer)
    whole, recent = buffer.replay(since=start), buffer.replay(since=timedelta(seconds=90))
    assert (whole.count, whole.removed_until) == (1, start)
    assert (recent.count, recent.removed_until) == (1, None)


def test_it_says_so_too_if_none_is_kept(opened, clock):
    buffer = opened(retention=Retention(delivered=0))
    delivered(buffer, b"gone")
    done = buffer.replay(since=timedelta(hours=1))
    assert (done.count, done.removed_until) == (0, clock.time())


def test_it_says_so_too_if_retention_overtakes_it(opened, clock, monkeypatch):
    monkeypatch.setattr(restoring, "STEP_EVENTS", 1)
    buffer, start = opened(retention=Retention(delivered=100)), clock.time()
    for value in (b"1", b"2", b"3"):
        delivered(buffer, NewEvent(value))
        clock.advance(10)
    steps = restoring.replay(buffer._engine, {"since": start}, 0)
    assert next(steps).count == 1
    clock.advance(85)
    maintained(buffer)
    done = restoring.to_the_end(steps)
    assert (done.count, done.removed_until) == (2, start + 10)


def test_an_outbox_takes_no_replay_import_or_pause(opened):
    outbox = opened(owner="ars")
    for call in (outbox.replay, lambda: outbox.import_events([]), lambda: outbox.pause("ingress")):
        with refused("invalid_request"):
            call()
