"""Claims, leases and settling."""

import pytest

from reservoir import InvalidRequest, LeaseLost, Retention
from reservoir.api.asynchronous import engine_of
from tests.support.checks import bodies, maintained, refused, seqs


def totals(buffer):
    """Rows and bytes: pending, replaying, delivered, dead."""
    assert buffer.check() == []
    found = buffer.snapshot().as_dict()
    states = ("pending", "replaying", "delivered", "dead_letter")
    return [(found[f"{state}_rows"], found[f"{state}_bytes"]) for state in states]


def test_every_transition_keeps_the_totals_exact(buffer):
    buffer.append_many([b"a", b"bb", b"cccc", b"dddddddd"])
    assert totals(buffer) == [(4, 15), (0, 0), (0, 0), (0, 0)]
    a, b, c, d = buffer.claim(4)
    assert totals(buffer) == [(4, 15), (4, 15), (0, 0), (0, 0)]
    buffer.ack([a])
    assert totals(buffer) == [(3, 14), (3, 14), (1, 1), (0, 0)]
    buffer.retry([b])
    assert totals(buffer) == [(3, 14), (2, 12), (1, 1), (0, 0)]
    buffer.dead_letter([c, d])
    assert totals(buffer) == [(1, 2), (0, 0), (1, 1), (2, 12)]
    buffer.redrive([c.seq])
    assert totals(buffer) == [(2, 6), (0, 0), (1, 1), (1, 8)]
    buffer.purge([d.seq])
    assert totals(buffer) == [(2, 6), (0, 0), (1, 1), (0, 0)]


def test_claims_take_the_oldest_due_and_never_overlap(buffer, clock):
    buffer.append_many([b"x"] * 6)
    first, second = buffer.claim(2), buffer.claim(2)
    assert (seqs(first), seqs(second)) == ([1, 2], [3, 4])
    buffer.retry(first[:1], delay_seconds=10, error="later")
    buffer.retry(second[1:])
    assert seqs(buffer.claim(2)) == [4, 5]
    clock.advance(9)
    assert seqs(buffer.claim(9)) == [6]
    clock.advance(1)
    (again,) = buffer.claim(9)
    assert (again.seq, again.attempts, again.lapses, again.error) == (1, 2, 0, "later")
    assert again.id == first[0].id


@pytest.mark.parametrize("call", ["ack", "retry", "dead_letter", "extend"])
def test_a_lease_that_passed_to_another_claim_is_lost(buffer, clock, call):
    buffer.append_many([b"taken", b"still held"])
    first = buffer.claim(2, lease_seconds=10)
    clock.advance(9)
    assert buffer.claim() == []
    clock.advance(1)
    second = buffer.claim(1)
    assert (second[0].attempts, second[0].lapses) == (2, 1)

    with refused("lease_lost", LeaseLost) as caught:
        getattr(buffer, call)(first)
    assert caught.value.seqs == [1]
    expected = {"ack": "delivered", "retry": "pending", "dead_letter": "dead_letter"}
    assert [e.state for e in buffer.events()] == ["replaying", expected.get(call, "replaying")]
    assert getattr(buffer, call)(second) == 1


def test_repeating_an_ack_is_harmless_even_after_pruning(buffer, clock):
    buffer.append(b"a")
    events = buffer.claim()
    assert [buffer.ack(events + events), buffer.ack(events), buffer.retry(events)] == [1, 0, 0]
    clock.advance(3600)
    assert maintained(buffer).delivered_rows == 0
    assert buffer.ack(events) == 0
    assert buffer.snapshot().events_acknowledged == 1


def test_extending_keeps_a_lease_alive(buffer, clock):
    buffer.append(b"a")
    events = buffer.claim(lease_seconds=10)
    clock.advance(9)
    buffer.extend(events, lease_seconds=10)
    clock.advance(9)
    assert buffer.claim() == []
    clock.advance(1)
    assert seqs(buffer.claim()) == [1]


def test_a_lease_outlasts_its_process(opened, clock):
    with opened() as buffer:
        buffer.append_many([b"a", b"b"])
        events = buffer.claim(2, lease_seconds=10)
    buffer = opened()
    assert buffer.claim() == []
    assert buffer.ack(events[:1]) == 1
    clock.advance(10)
    assert seqs(buffer.claim(2)) == [2]


@pytest.mark.parametrize("jump", [86400, -86400])
def test_setting_the_wall_clock_neither_ends_nor_stalls_a_lease(buffer, clock, jump):
    buffer.append(b"a")
    buffer.claim(lease_seconds=10)
    clock.jump_wall(jump)
    assert buffer.claim() == []
    clock.advance(10)
    assert seqs(buffer.claim()) == [1]


def test_a_claim_is_bounded_in_bytes_but_never_empty_for_it(buffer):
    buffer.append_many([b"x" * 50, b"x" * 5, b"x" * 5, b"x"])
    assert [seqs(buffer.claim(9, max_bytes=10)) for _ in range(3)] == [[1], [2, 3], [4]]


def test_an_ordered_claim_stops_at_the_first_event_that_is_not_due(buffer, clock):
    buffer.append_many([b"x"] * 3)
    head = buffer.claim(ordered=True)
    assert buffer.claim(ordered=True) == []
    buffer.retry(head, delay_seconds=5)
    assert buffer.claim(9, ordered=True) == []
    clock.advance(5)
    assert seqs(buffer.claim(9, ordered=True)) == [1, 2, 3]


def test_claiming_after_a_seq_leaves_the_earlier_events_claimable(buffer):
    buffer.append_many([b"x"] * 5)
    assert seqs(buffer.claim(1, after=2)) == [3]
    assert seqs(buffer.claim(1, after=1)) == [2]
    assert seqs(buffer.claim(9)) == [1, 4, 5]
    assert buffer.check() == []


def test_a_claim_does_the_same_work_however_many_events_wait_to_retry(buffer):
    def steps_to_claim_behind(waiting):
        buffer.append_many([b"x"] * (waiting + 10))
        buffer.retry(buffer.claim(waiting), delay_seconds=3600)
        steps = []
        db = engine_of(buffer).store.db
        db.set_progress_handler(lambda: bool(steps.append(None)), 1)
        assert buffer.ack(buffer.claim(10)) == 10
        db.set_progress_handler(None)
        return len(steps)

    few, many = steps_to_claim_behind(1_000), steps_to_claim_behind(50_000)
    assert 100 < many < 1.2 * few


def test_looking_lists_each_state_in_pages_and_claims_nothing(buffer):
    buffer.append_many([b"done", b"dead", b"again", b"held", b"fresh"])
    done, dead, again, _ = buffer.claim(4)
    buffer.ack([done])
    buffer.dead_letter([dead])
    buffer.retry([again])
    assert bodies(buffer, "pending") == [b"again", b"fresh"]
    assert bodies(buffer, "replaying") == [b"held"]
    assert bodies(buffer, "delivered") == [b"done"]
    assert bodies(buffer, "dead_letter") == [b"dead"]
    assert seqs(buffer.events(after=1, limit=3)) == [2, 3, 4]
    with pytest.raises(InvalidRequest, match="claim"):
        buffer.ack(buffer.events())


def test_the_oldest_pending_event_gives_the_backlog_its_age(buffer, clock):
    assert buffer.snapshot().oldest_pending_at is None
    started = clock.time()
    buffer.append(b"a")
    clock.advance(5)
    buffer.append(b"b")
    first = buffer.claim()
    assert buffer.snapshot().oldest_pending_at == started
    buffer.ack(first)
    assert buffer.snapshot().oldest_pending_at == started + 5


def test_an_error_is_cut_at_a_kibibyte_between_characters(buffer):
    buffer.append(b"a")
    buffer.dead_letter(buffer.claim(), error=ValueError("\ud800" + "é" * 600))
    assert buffer.events()[0].error == "?" + "é" * 511


def test_redrive_resets_age_and_attempts_and_obeys_only_the_pending_quotas(opened, clock):
    buffer = opened()
    buffer.append_many([b"x"] * 3)
    buffer.dead_letter(buffer.claim(3), error="no")
    clock.advance(100)
    buffer = opened(max_pending_rows=2, max_dead_letter_rows=0, reserve_bytes=2**60)
    with refused("pending_rows"):
        buffer.redrive([1, 2, 3])
    assert buffer.redrive(all=True) == 2
    with refused("pending_rows"):
        buffer.redrive(all=True)
    assert buffer.snapshot().oldest_pending_seconds == 0
    assert [(e.seq, e.attempts, e.error) for e in buffer.claim(9)] == [(1, 1, None), (2, 1, None)]


def test_purge_deletes_only_dead_letters(buffer):
    buffer.append_many([b"dead"] * 2500 + [b"held", b"fresh"])
    buffer.dead_letter(buffer.claim(2501)[:-1])
    assert buffer.purge([1, 2501, 2502, 9999]) == 1
    assert buffer.purge(all=True) == 2499
    assert bodies(buffer) == [b"held", b"fresh"]


def test_seq_rises_even_after_the_file_has_emptied(opened):
    with opened(retention=Retention(delivered=0)) as buffer:
        buffer.append_many([b"a", b"b"])
        buffer.ack(buffer.claim(2))
        assert bodies(buffer) == []
    assert opened().append(b"c").seq == 3


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda buffer: buffer.claim(0), "limit"),
        (lambda buffer: buffer.claim(2**63), "limit"),
        (lambda buffer: buffer.claim(lease_seconds=float("nan")), "lease_seconds"),
        (lambda buffer: buffer.claim(wait_seconds=-1), "wait_seconds"),
        (lambda buffer: buffer.claim(ordered=True, after=1), "after"),
        (lambda buffer: buffer.retry([], delay_seconds=-1), "delay_seconds"),
        (lambda buffer: buffer.ack([1]), "claim"),
        (lambda buffer: buffer.events(state="lost"), "state"),
        (lambda buffer: buffer.purge(), "all=True"),
        (lambda buffer: buffer.redrive([1], all=True), "not both"),
    ],
)
def test_a_wrong_argument_is_an_error_that_names_it(buffer, call, named):
    with pytest.raises(InvalidRequest, match=named):
        call(buffer)
