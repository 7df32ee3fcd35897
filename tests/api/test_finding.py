"""Searching: what each filter chooses, in what order, and at what cost to others."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from reservoir import AsyncReservoir, NewEvent, Retention
from reservoir.api import finding
from reservoir.model.events import STATES
from reservoir.storage.queue import search
from tests.faults.contents import recounted
from tests.support.checks import maintained, refused, seqs


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(search, "WINDOW_SEQS", 7)
    monkeypatch.setattr(finding, "PAGE_BYTES", 150)


def fill_at_random(buffer, clock, random):
    queues = [buffer, buffer.stream("a"), buffer.stream("b")]
    buffer.stream("copy", copy_of="a")
    for turn in range(40):
        queue, words = random.choice(queues), random.choices([b"red", b"green" * 60], k=3)
        queue.append_many(
            NewEvent(word, key=f"k{turn % 9}-{n}-{word[0]}") for n, word in enumerate(words)
        )
        claimed = queue.claim(
            random.randint(1, 3), lease_seconds=1_000, after=random.choice([0, 50])
        )
        random.choice([buffer.ack, buffer.dead_letter, buffer.retry, len])(claimed)
        clock.advance(1)
    buffer.replay(stream="b")


def test_any_search_finds_what_reading_everything_would(buffer, clock, small_steps):
    fill_at_random(buffer, clock, random := Random(0))
    events, some_found = recounted(buffer), 0
    for _ in range(150):
        one, other = random.sample(events, 2)
        states, chosen = (
            random.sample(STATES, random.randint(1, 3)),
            seqs(random.sample(events, 30)),
        )
        rules = {
            "stream": (one.stream, lambda e, v: e.stream == v),
            "state": (states, lambda e, v: e.state in v),
            "seqs": (chosen, lambda e, v: e.seq in v),
            "key": (one.key, lambda e, v: e.key == v),
            "id": (one.id, lambda e, v: e.id == v),
            "since": (min(one.accepted_at, other.accepted_at), lambda e, v: e.accepted_at >= v),
            "until": (max(one.accepted_at, other.accepted_at), lambda e, v: e.accepted_at < v),
            "contains": (random.choice(["een", "k3"]), lambda e, v: v in e.body.decode() + e.key),
            "after": (min(one.seq, other.seq), lambda e, v: e.seq > v),
            "before": (max(one.seq, other.seq), lambda e, v: e.seq < v),
        }
        used = dict(random.sample(list(rules.items()), random.randint(0, 3)))
        filters = {name: value for name, (value, _) in used.items()}
        expected = [e for e in events if all(holds(e, value) for value, holds in used.values())]
        assert list(buffer.find(**filters)) == expected, filters
        assert list(buffer.find(newest_first=True, **filters)) == expected[::-1], filters
        some_found += bool(expected)
    assert some_found > 100


def test_a_batchs_key_finds_all_of_its_events(buffer, small_steps):
    buffer.append(b"before")
    buffer.append_many([b"x"] * 20, key="batch")
    buffer.append(b"after")
    assert seqs(buffer.find(key="batch")) == list(range(2, 22))
    assert seqs(buffer.find(key="batch", newest_first=True)) == list(range(21, 1, -1))


@pytest.mark.parametrize("by", ["seqs", "id", "key"])
def test_a_lookup_does_no_more_work_in_a_larger_file(buffer, by):
    def sqlite_steps(seq):
        (event,) = buffer.events(after=seq - 1, limit=1)
        filters, steps = {by: [seq] if by == "seqs" else getattr(event, by)}, []
        with buffer._engine.store.read() as view:  # the only reader, so the search uses it too
            view.db.set_progress_handler(lambda: bool(steps.append(1)), 1)
        assert list(buffer.find(**filters)) == [event]
        return len(steps)

    buffer.append_many(NewEvent(b"x", key=f"a{n}") for n in range(10))
    among_few = sqlite_steps(5)
    buffer.append_many(NewEvent(b"x", key=f"b{n}") for n in range(5_000))
    assert 0 < sqlite_steps(2_500) < 1.5 * among_few


def test_a_search_that_is_under_way_pins_no_wal_and_ends_under_traffic(buffer, small_steps):
    buffer.append_many([b"x"] * 30)
    found = []
    for event in buffer.find():
        found.append(event.seq)
        buffer.append(b"meanwhile")
        with buffer._engine.writer.turn():
            db = buffer._engine.store.db
            assert db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() == [(0, 0, 0)]
    assert found == list(range(1, 31))


def test_a_stream_that_is_dropped_meanwhile_does_not_end_a_search(buffer, small_steps):
    for _ in range(20):
        buffer.append(b"stays"), buffer.stream("a").append(b"goes")
    found = buffer.find()
    next(found)
    buffer.drop_stream("a", discard=True)
    assert [event.body for event in found].count(b"stays") == 19


def test_a_time_is_a_number_a_datetime_or_how_long_ago(buffer, clock):
    buffer.append(b"old")
    clock.advance(100)
    buffer.append(b"new")
    then = clock.time() - 50
    for since in (then, datetime.fromtimestamp(then, UTC), timedelta(seconds=50)):
        assert (seqs(buffer.find(since=since)), seqs(buffer.find(until=since))) == ([2], [1])


def test_a_key_that_is_forgotten_is_still_found_as_text(opened, clock):
    buffer = opened(retention=Retention(keys=10))
    buffer.append(b"x", key="order-1")
    buffer.ack(buffer.claim())
    clock.advance(11)
    maintained(buffer)
    assert (seqs(buffer.find(key="order-1")), seqs(buffer.find(contains="order-1"))) == ([], [1])


@pytest.mark.parametrize(
    "filters",
    [
        {"keys": "k"},
        {"key": ""},
        {"contains": b""},
        {"id": 7},
        {"key": "\ud83d"},
        {"state": "dead"},
        {"state": []},
        {"seqs": 1},
        {"seqs": ["1"]},
        {"since": datetime(2026, 1, 1)},
        {"since": 2, "until": 1},
        {"after": -1},
    ],
    ids=repr,
)
def test_a_filter_that_is_wrong_is_refused_at_once_and_never_chooses_everything(buffer, filters):
    for call in (buffer.find, buffer.replay, buffer.export_events):
        with refused("invalid_request"):
            call(**filters)


def test_a_stream_that_is_missing_is_not_an_empty_result(buffer):
    with refused("not_found"):
        list(buffer.find(stream="typo"))


async def test_the_same_calls_can_be_awaited(path, tmp_path):
    async with await AsyncReservoir.open(path) as buffer:
        await buffer.append_many([b"a", b"b"])
        await buffer.ack(await buffer.claim(1))
        assert (await buffer.replay(contains="a")).count == 1
        assert [event.seq async for event in buffer.find(contains="a", newest_first=True)] == [3, 1]
        lines = [line async for line in buffer.export_events()]
    async with await AsyncReservoir.open(tmp_path / "other.db") as other:
        assert (await other.import_events(lines)).count == 3
        await other.pause("delivery")
        assert await other.claim() == []
        await other.resume("delivery")
        await other.set_limits(retention=Retention(delivered=0))
        assert await other.ack(await other.claim(5)) == 2
        assert (await other.snapshot()).retention.delivered == 0
