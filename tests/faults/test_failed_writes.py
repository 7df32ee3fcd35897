"""Fail the Nth write or sync of an operation, for every N, and hold the file to what was said."""

import asyncio
from itertools import product

import pytest
from aiohttp import ClientSession

from reservoir import AsyncReservoir, Limits, Reservoir, Retention, StorageFailed
from reservoir.http import create_app, listen
from tests.faults.contents import (
    after_crashes,
    all_in,
    assert_books_are_the_files,
    drain,
    failure_of,
    fill_all_four_states,
    fill_three_streams,
    found_at,
    prepared,
    summary,
    verified,
)
from tests.faults.disk import REASONS, Fault, fault_points
from tests.support import noise


def append(buffer, claimed):
    buffer.append(noise(6_000), key="new")


def append_many(buffer, claimed):
    buffer.append_many([noise(600, n) for n in range(12)], key="new")


def claim(buffer, claimed):
    buffer.claim(2)


def ack(buffer, claimed):
    buffer.ack(claimed)


def retry(buffer, claimed):
    buffer.retry(claimed, delay_seconds=5)


def dead_letter(buffer, claimed):
    buffer.dead_letter(claimed)


def redrive(buffer, claimed):
    buffer.redrive([3, 4])


def purge(buffer, claimed):
    buffer.purge([3, 4])


def transaction(buffer, claimed):
    with buffer.transaction() as tx:
        tx.ack(claimed)
        tx.append(b"new")


def append_with_a_copy(buffer, claimed):
    buffer.stream("orders").append_many([noise(3_000), b"compressed" * 300], key="new")


def claim_from_a_copy(buffer, claimed):
    buffer.stream("audit").claim(2)


def transaction_over_streams(buffer, claimed):
    with buffer.transaction() as tx:
        tx.ack(claimed)
        tx.append(b"new")
        tx.append(b"new", stream="orders")


def make_a_stream(buffer, claimed):
    buffer.stream("new", copy_of="orders", limits=Limits(min_share=0.5))


def detach_a_copy(buffer, claimed):
    buffer.stream("audit", copy_of="off", limits=Limits(max_pending_rows=7))


def drop_a_stream(buffer, claimed):
    buffer.drop_stream("audit", discard=True)


def replay(buffer, claimed):
    buffer.replay()


def import_events(buffer, claimed):
    lines = buffer.export_events(seqs=[1, 3, 9])
    buffer.import_events([line.replace(b'"id": "', b'"id": "another.') for line in lines])


def pause(buffer, claimed):
    buffer.pause("ingress")


ALONE = [append, append_many, claim, ack, retry, dead_letter, redrive, purge, transaction]
AMONG_STREAMS = [
    append_with_a_copy,
    claim_from_a_copy,
    ack,
    transaction_over_streams,
    make_a_stream,
    detach_a_copy,
    drop_a_stream,
    replay,
    import_events,
    pause,
]


@pytest.mark.parametrize(
    ("fill", "operation"),
    [*product([fill_all_four_states], ALONE), *product([fill_three_streams], AMONG_STREAMS)],
)
def test_an_operation_that_fails_anywhere_changes_nothing_and_can_be_repeated(
    disk, clock, fill, operation
):
    start, claimed = prepared(disk, clock, fill)
    with Reservoir.open(start.after_kill(), clock=clock, auto_maintain=False) as buffer:
        before = all_in(buffer)
        operation(buffer, claimed)
        after = all_in(buffer)
    assert after != before

    for kind in REASONS if operation in (append, ack) else ("write", "sync"):
        path = start.after_kill()
        with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            for fault in fault_points(disk, kind, lasting=True):
                with fault:
                    reason = failure_of(operation, buffer, claimed)
                assert reason == (REASONS[kind] if fault.struck else None)
                assert all_in(buffer) == (before if reason else after)
                assert_books_are_the_files(buffer)
                allowed = {None: [after], "outcome_unknown": [before, after]}.get(reason, [before])
                for found in after_crashes(disk, path, clock, all_in):
                    assert found in allowed


@pytest.mark.parametrize(
    ("kind", "lasting"), [("write", False), ("full", True), ("sync", False), ("sync", True)]
)
async def test_each_member_of_a_failing_group_is_told_the_truth(disk, clock, kind, lasting):
    start, claimed = prepared(disk, clock, fill_three_streams)
    bodies = [noise(900, 0), noise(900, 1), b"compressed" * 90, noise(900, 2)]
    families = [["default"], ["orders", "audit"]] * 2
    for fault in fault_points(disk, kind, lasting=lasting):
        path = start.after_kill()
        async with await AsyncReservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            streams = [await buffer.stream(family[0]) for family in families]
            appends = [stream.append(body) for stream, body in zip(streams, bodies, strict=True)]
            commits = (await buffer.snapshot()).commit_seconds_buckets["+Inf"]
            with fault:
                acked, *receipts = await asyncio.gather(
                    buffer.ack(claimed), *appends, return_exceptions=True
                )
            if not fault.struck:
                assert (await buffer.snapshot()).commit_seconds_buckets["+Inf"] == commits + 1
            for found in after_crashes(disk, path, clock):
                states = {state for seq, state, *_ in found if seq in (e.seq for e in claimed)}
                assert_as_told(acked, kind, happened=states == {"delivered"})
                for body, family, receipt in zip(bodies, families, receipts, strict=True):
                    stored = [(seq, name) for seq, _, _, name, _, its in found if its == body]
                    assert_as_told(receipt, kind, happened=bool(stored))
                    assert [name for _, name in stored] in ([], family)
                    assert isinstance(receipt, Exception) or stored[0][0] == receipt.seq
        disk.discard(path)


def assert_as_told(outcome, kind, *, happened):
    if isinstance(outcome, Exception):
        assert outcome.reason == REASONS[kind]
        assert not happened or kind == "sync"
    else:
        assert happened


@pytest.mark.parametrize("kind", ["write", "sync"])
def test_failing_maintenance_removes_only_what_was_due(disk, clock, kind):
    def fill(buffer):
        buffer.ack(fill_three_streams(buffer))

    start, _ = prepared(disk, clock, fill, retention=Retention(delivered=10))
    clock.advance(30)
    kept = [row for row in found_at(start.after_kill(), clock) if row[1] != "delivered"]
    for fault in fault_points(disk, kind):
        path = start.after_kill()
        with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            with fault:
                failure_of(buffer.maintain)
            assert_books_are_the_files(buffer)
            for found in after_crashes(disk, path, clock):
                assert [row for row in found if row[1] != "delivered"] == kept
            buffer.maintain()
            assert summary(verified(buffer)) == kept
            assert buffer.snapshot().admitting
        disk.discard(path)


@pytest.mark.parametrize("kind", REASONS)
def test_a_checkpoint_that_fails_after_a_commit_does_not_take_back_the_yes(disk, clock, kind):
    path, bodies = disk.new_path(), []
    with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:

        def append_until(condition):
            while not condition():
                assert len(bodies) < 100
                bodies.append(noise(700_000, len(bodies)))
                buffer.append(bodies[-1])
            for found in after_crashes(disk, path, clock):
                assert [body for *_, body in found] == bodies

        # Only a checkpoint writes to the database itself.
        with Fault(disk, kind, lasting=True, only=path) as fault:
            append_until(lambda: fault.struck)
        append_until(lambda: len(disk.files[path].synced) > sum(map(len, bodies)))


def test_a_failure_is_shown_until_storage_works_again(disk, clock):
    with Reservoir.open(disk.new_path(), clock=clock, auto_maintain=False) as buffer:
        with Fault(disk, "write", lasting=True):
            assert failure_of(buffer.append, b"refused") == "storage_io"
            clock.advance(1)
            assert failure_of(buffer.maintain) == "storage_io"
        shut = buffer.snapshot()
        assert (shut.admitting, shut.limiting, shut.events_accepted) == (False, "storage_io", 0)
        assert shut.storage_failures["storage_io"] == 2

        buffer.maintain()
        assert buffer.snapshot().admitting
        buffer.append(b"accepted")
        assert [event.body for event in drain(buffer)] == [b"accepted"]


@pytest.mark.parametrize("lasting", [False, True])
def test_a_retry_with_the_same_key_resolves_an_unknown_outcome_to_one_copy(disk, clock, lasting):
    path = disk.new_path()
    with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
        buffer.append(b"earlier")
        with Fault(disk, "sync", lasting=lasting), pytest.raises(StorageFailed) as raised:
            buffer.append(b"in doubt", key="k")
        assert (raised.value.reason, raised.value.retryable) == ("outcome_unknown", True)
        assert buffer.snapshot().events_accepted == 1
        moment = disk.moment(path)
        assert not buffer.append(b"in doubt", key="k").duplicate
        retried = [disk.moment(path)]

    for crashed in (moment.after_kill(), moment.after_power_cut()):
        with Reservoir.open(crashed, clock=clock, auto_maintain=False) as buffer:
            buffer.append(b"in doubt", key="k")
            retried.append(disk.moment(crashed))
    for moment in retried:
        found = found_at(moment.after_power_cut(), clock)
        assert [body for *_, body in found] == [b"earlier", b"in doubt"]


@pytest.mark.parametrize(("kind", "accepted"), [("sync", None), ("write", False), ("full", False)])
async def test_a_failed_commit_is_never_a_202(disk, kind, accepted):
    async with (
        await AsyncReservoir.open(disk.new_path(), auto_maintain=False) as buffer,
        listen(create_app(buffer), port=0) as url,
        ClientSession(url, headers={"Idempotency-Key": "k"}) as client,
    ):
        with Fault(disk, kind):
            async with client.post("/v1/events", data=b"event") as reply:
                problem = await reply.json()
        assert (reply.status, "Retry-After" in reply.headers) == (503, True)
        assert (problem["reason"], problem["accepted"]) == (REASONS[kind], accepted)

        async with client.post("/v1/events", data=b"event") as reply:
            assert (reply.status, await reply.json()) == (202, {"seq": 1, "duplicate": False})
