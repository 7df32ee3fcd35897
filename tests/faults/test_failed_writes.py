"""Fail the Nth write or sync of an operation, for every N, and hold the file to what was said."""

import asyncio
import itertools
from functools import partial

import pytest

from reservoir import AsyncReservoir, Reservoir, Retention, StorageFailed
from tests.faults.contents import drain, fill_all_four_states, found_at, summary, verified

REASONS = {"write": "storage_io", "full": "storage_full", "sync": "outcome_unknown"}


def append(buffer, claimed):
    buffer.append(b"new" * 2_000, key="new")


def append_many(buffer, claimed):
    buffer.append_many([b"new %d " % n * 100 for n in range(12)], key="new")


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


def prepared(disk, clock, **options):
    """The files of a closed reservoir with events in all four states, and the claimed ones."""
    path = disk.new_path()
    with Reservoir.open(path, clock=clock, auto_maintain=False, **options) as buffer:
        claimed = fill_all_four_states(buffer)
    return disk.moment(path), claimed


def after_crashes(disk, path, clock):
    """What a kill would leave now, and what a power cut would."""
    moment = disk.moment(path)
    for crashed in (moment.after_kill(), moment.after_power_cut()):
        yield found_at(crashed, clock)
        disk.discard(crashed)


def fault_points(disk, kind, *, lasting=False):
    """Yields a way to arm each fault in turn, until one lies beyond the operation's last call."""
    for nth in itertools.count(1):
        struck = disk.struck
        yield partial(disk.fail, kind, nth, lasting=lasting)
        if disk.struck == struck:
            assert nth > 1
            return


def failure_of(operation, *arguments):
    try:
        operation(*arguments)
    except StorageFailed as error:
        return error.reason
    return None


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        *itertools.product([append, ack], ["write", "full", "sync"]),
        *itertools.product(
            [append_many, claim, retry, dead_letter, redrive, purge, transaction], ["write", "sync"]
        ),
    ],
)
def test_an_operation_that_fails_anywhere_changes_nothing_and_can_be_repeated(
    disk, clock, operation, kind
):
    start, claimed = prepared(disk, clock)
    with Reservoir.open(start.after_kill(), clock=clock, auto_maintain=False) as buffer:
        before = summary(verified(buffer))
        operation(buffer, claimed)
        after = summary(verified(buffer))
    assert after != before

    for arm in fault_points(disk, kind, lasting=True):
        path = start.after_kill()
        with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            struck = disk.struck
            arm()
            reason = failure_of(operation, buffer, claimed)
            disk.heal()
            assert reason == (REASONS[kind] if disk.struck > struck else None)
            if reason:
                assert summary(verified(buffer)) == before
                for found in after_crashes(disk, path, clock):
                    assert found == before or (found == after and reason == "outcome_unknown")
                operation(buffer, claimed)
            assert found_at(disk.moment(path).after_power_cut(), clock) == after
        disk.discard(path)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("kind", REASONS)
async def test_each_member_of_a_failing_group_is_told_the_truth(disk, clock, kind, lasting):
    start, claimed = prepared(disk, clock)
    bodies = [b"new %d " % n * 150 for n in range(4)]
    for arm in fault_points(disk, kind, lasting=lasting):
        path = start.after_kill()
        async with await AsyncReservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            commits = (await buffer.snapshot()).commit_seconds_buckets["+Inf"]
            struck = disk.struck
            arm()
            acked, *receipts = await asyncio.gather(
                buffer.ack(claimed), *map(buffer.append, bodies), return_exceptions=True
            )
            disk.heal()
            if disk.struck == struck:
                assert (await buffer.snapshot()).commit_seconds_buckets["+Inf"] == commits + 1
            for found in after_crashes(disk, path, clock):
                states = {state for seq, state, *_ in found if seq in (e.seq for e in claimed)}
                assert_as_told(acked, kind, happened=states == {"delivered"})
                for body, receipt in zip(bodies, receipts, strict=True):
                    copies = [seq for seq, *_, stored in found if stored == body]
                    assert_as_told(receipt, kind, happened=bool(copies))
                    assert len(copies) <= 1
                    assert isinstance(receipt, Exception) or copies == [receipt.seq]
        disk.discard(path)


def assert_as_told(outcome, kind, *, happened):
    if isinstance(outcome, Exception):
        assert outcome.reason == REASONS[kind]
        assert not happened or kind == "sync"
    else:
        assert happened


@pytest.mark.parametrize("kind", REASONS)
def test_failing_maintenance_removes_only_what_was_due(disk, clock, kind):
    start, _ = prepared(disk, clock, retention=Retention(delivered=10))
    clock.advance(30)
    kept = [row for row in found_at(start.after_kill(), clock) if row[1] != "delivered"]
    for arm in fault_points(disk, kind):
        path = start.after_kill()
        with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
            arm()
            failure_of(buffer.maintain)
            disk.heal()
            for found in after_crashes(disk, path, clock):
                assert found[-len(kept) :] == kept
            buffer.maintain()
            assert summary(verified(buffer)) == kept
            assert buffer.snapshot().admitting
        disk.discard(path)


@pytest.mark.parametrize("kind", REASONS)
def test_a_checkpoint_that_fails_after_a_commit_does_not_take_back_the_yes(disk, clock, kind):
    path, bodies = disk.new_path(), [bytes([n]) * 700_000 for n in range(1, 9)]
    with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
        database = disk.files[path]
        # Only a checkpoint writes to the database itself.
        disk.before_each = lambda call: disk.fail(kind) if database.unsynced else None
        buffer.append(bodies[0])
        buffer.append(bodies[1])
        disk.before_each = lambda call: None
        disk.heal()
        assert disk.struck
        for found in after_crashes(disk, path, clock):
            assert [body for *_, body in found] == bodies[:2]
        for body in bodies[2:]:
            buffer.append(body)
        for found in after_crashes(disk, path, clock):
            assert [body for *_, body in found] == bodies


def test_a_failure_is_shown_until_storage_works_again(disk, clock):
    with Reservoir.open(disk.new_path(), clock=clock, auto_maintain=False) as buffer:
        disk.fail("write", lasting=True)
        assert failure_of(buffer.append, b"refused") == "storage_io"
        assert failure_of(buffer.maintain) == "storage_io"
        shut = buffer.snapshot()
        assert (shut.admitting, shut.limiting, shut.events_accepted) == (False, "storage_io", 0)
        assert shut.storage_failures["storage_io"] == 2

        disk.heal()
        buffer.maintain()
        assert buffer.snapshot().admitting
        buffer.append(b"accepted")
        assert [event.body for event in drain(buffer)] == [b"accepted"]
