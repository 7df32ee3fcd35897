"""Idempotency keys."""

from random import Random

import pytest

from reservoir import InvalidEvent, InvalidRequest, Limits, NewEvent, Receipt, Reservoir, Retention
from reservoir.api.asynchronous import engine_of
from reservoir.model import batches
from tests.support.checks import bodies, maintained, refused, seqs


def test_a_repeat_gets_the_first_receipt_even_when_full_or_delivered(opened):
    buffer = opened(max_pending_rows=1, retention=Retention(delivered=0))
    assert buffer.append(b"a", key="k") == Receipt(1, 2, False)
    assert buffer.append(b"a", key="k") == Receipt(1, 2, True)
    buffer.ack(buffer.claim())
    assert opened().append(b"a", key="k") == Receipt(1, 2, True)
    assert bodies(buffer) == []


def test_the_same_key_with_another_body_is_a_conflict(buffer):
    buffer.append(b"a", key="k")
    with refused("idempotency_conflict", InvalidEvent):
        buffer.append(b"b", key="k")
    with refused("idempotency_conflict"):
        buffer.append_many([NewEvent(b"c", key="new"), NewEvent(b"b", key="k")])
    assert not buffer.append(b"other", key="new").duplicate
    assert bodies(buffer) == [b"a", b"other"]


def test_a_refused_event_does_not_use_up_its_key(opened):
    with refused("pending_rows"):
        opened(max_pending_rows=0).append(b"a", key="k")
    assert not opened(max_pending_rows=1).append(b"b", key="k").duplicate


def test_only_the_new_events_of_a_batch_count_against_the_quota(opened):
    buffer = opened(max_pending_rows=3)
    buffer.append(b"a", key="a")
    a, b = NewEvent(b"a", key="a"), NewEvent(b"b", key="b")
    receipts = buffer.append_many([a, b, b"c", b])
    assert seqs(receipts) == [1, 2, 3, 2]
    assert [receipt.duplicate for receipt in receipts] == [True, False, False, True]


def test_a_key_can_cover_a_whole_batch(buffer):
    first = buffer.append_many([b"ab", b"c"], key="k")
    assert buffer.append_many([b"ab", b"c"], key="k") == [
        Receipt(receipt.seq, receipt.size, True) for receipt in first
    ]
    for other in ([b"a", b"bc"], [b"ab"], [b"ab", b"c", b""]):
        with refused("idempotency_conflict"):
            buffer.append_many(other, key="k")
    with pytest.raises(InvalidRequest, match="not to both"):
        buffer.append_many([NewEvent(b"a", key="own")], key="batch")


@pytest.mark.parametrize("seed", range(4))
def test_a_group_gives_each_batch_what_it_would_have_got_alone(tmp_path, seed):
    random = Random(seed)

    def key():
        return random.choice([None, str(random.randrange(100))])

    def batch():
        values = [b"x" * random.randrange(1, 3) for _ in range(random.randrange(1, 3))]
        if random.random() < 0.3:
            return batches.many("default", values, key(), None)
        return batches.many("default", [NewEvent(value, key()) for value in values], None, None)

    def outcomes(name, groups):
        with Reservoir.open(tmp_path / name, limits=Limits(max_pending_rows=200)) as buffer:
            got = [each for group in groups for each in engine_of(buffer).writer.submit(group)]
            assert buffer.check() == []
            stored = [(event.seq, event.key, event.body) for event in buffer.events(limit=200)]
        return [getattr(each, "reason", each) for each in got], stored

    groups = [[batch() for _ in range(random.randrange(1, 7))] for _ in range(60)]
    alone = [[each] for group in groups for each in group]
    assert outcomes("together.db", groups) == outcomes("alone.db", alone)


def test_a_key_is_forgotten_at_its_age_but_never_while_undelivered(opened, clock):
    buffer = opened(retention=Retention(keys=100))
    for name in ("dead", "done", "held", "fresh"):
        buffer.append(b"x", key=name)
    dead, done, held = buffer.claim(3, lease_seconds=1000)
    buffer.dead_letter([dead])
    buffer.ack([done])
    clock.advance(99)
    assert maintained(buffer).key_rows == 4
    clock.advance(1)
    assert maintained(buffer).key_rows == 3
    assert all(buffer.append(b"x", key=name).duplicate for name in ("dead", "held", "fresh"))
    buffer.ack([held])
    assert maintained(buffer).key_rows == 2
    assert not buffer.append(b"x", key="done").duplicate


def test_the_cap_on_keys_drops_the_oldest_and_the_snapshot_says_so(opened, clock):
    buffer = opened(retention=Retention(max_keys=600))
    buffer.append_many([NewEvent(b"x", key=str(number)) for number in range(600)])
    buffer.ack(buffer.claim(600))
    assert maintained(buffer).keys_shortened_to_seconds is None
    clock.advance(30)
    buffer.append_many([NewEvent(b"x", key=str(number)) for number in range(600, 1000)])
    snapshot = maintained(buffer)
    assert (snapshot.key_rows, snapshot.keys_shortened_to_seconds) == (600, 30)
    assert buffer.append(b"x", key="400").duplicate
    assert not buffer.append(b"x", key="399").duplicate
