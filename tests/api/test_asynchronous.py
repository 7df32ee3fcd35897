"""The same reservoir, for asyncio."""

import asyncio
import inspect

import pytest

from reservoir import (
    AsyncReservoir,
    AsyncTransaction,
    InvalidRequest,
    Limits,
    Reservoir,
    Transaction,
)
from tests.support.checks import bodies, refused, seqs


@pytest.fixture
async def buffer(path, clock):
    async with await AsyncReservoir.open(path, clock=clock, auto_maintain=False) as buffer:
        yield buffer


async def stored(buffer):
    return [event.body for event in await buffer.events()]


@pytest.mark.parametrize("pair", [(Reservoir, AsyncReservoir), (Transaction, AsyncTransaction)])
def test_it_has_the_same_methods_with_the_same_arguments(pair):
    def surface(kind):
        methods = inspect.getmembers(kind, inspect.isroutine)
        return {name: inspect.signature(f).parameters for name, f in methods if name[0] != "_"}

    assert surface(pair[0]) == surface(pair[1])


async def test_every_method_does_its_job(buffer, tmp_path):
    assert (await buffer.append({"a": 1})).seq == 1
    assert seqs(await buffer.append_many([b"b", b"c", b"d"])) == [2, 3, 4]
    a, b, c, d = await buffer.claim(4)
    assert await buffer.extend([a, b]) == 2
    assert await buffer.ack([a]) == await buffer.retry([b]) == 1
    assert await buffer.dead_letter([c, d], error="no") == 2
    assert await buffer.redrive([3]) == await buffer.purge(all=True) == 1
    assert not await buffer.maintain()
    assert (await buffer.snapshot()).pending_rows == 2
    assert await buffer.check() == []
    await buffer.backup(tmp_path / "copy.db")
    with Reservoir.open(tmp_path / "copy.db") as copy:
        assert bodies(copy, "pending") == [b"b", b"c"]


async def test_tasks_share_a_commit_but_not_an_outcome(path):
    limits = Limits(max_pending_rows=40, max_event_bytes=2)
    async with await AsyncReservoir.open(path, limits=limits, auto_maintain=False) as buffer:
        sent = [b"large", *(b"%d" % number for number in range(50))]
        outcomes = await asyncio.gather(*map(buffer.append, sent), return_exceptions=True)
        assert [getattr(each, "reason", None) or each.seq for each in outcomes] == [
            "event_too_large",
            *range(1, 41),
            *["pending_rows"] * 10,
        ]
        assert await stored(buffer) == sent[1:41]
        assert (await buffer.snapshot()).commit_seconds_buckets["+Inf"] == 1


@pytest.mark.parametrize("turns", range(4))
async def test_cancelling_one_caller_changes_no_other(buffer, turns):
    tasks = [asyncio.create_task(buffer.append(b"%d" % number)) for number in range(3)]
    for _ in range(turns):
        await asyncio.sleep(0)
    tasks[1].cancel()
    first, _, last = await asyncio.gather(*tasks, return_exceptions=True)
    by_seq = {event.seq: event.body for event in await buffer.events()}
    assert (by_seq[first.seq], by_seq[last.seq]) == (b"0", b"2")
    assert await buffer.check() == []


async def test_the_loop_runs_while_another_process_holds_the_lock(buffer, opened):
    with opened().transaction():
        append = asyncio.create_task(buffer.append(b"a"))
        assert (await buffer.snapshot()).pending_rows == 0
        assert not append.done()
    assert (await append).seq == 1


async def test_a_waiting_claim_gets_work_and_a_waiting_append_gets_room(buffer, opened):
    opened(max_pending_rows=1)
    claim = asyncio.create_task(buffer.claim(wait_seconds=60))
    await buffer.snapshot()
    await buffer.append(b"a")
    append = asyncio.create_task(buffer.append(b"b", wait_seconds=60))
    await buffer.snapshot()
    await buffer.ack(await claim)
    assert (await append).seq == 2


async def test_a_transaction_commits_whole_while_other_tasks_wait(buffer):
    async def other():
        await inside.wait()
        return await buffer.append(b"other")

    inside = asyncio.Event()
    task = asyncio.create_task(other())
    async with buffer.transaction() as tx:
        await tx.execute("CREATE TABLE t (a)")
        inside.set()
        await tx.execute("INSERT INTO t VALUES (?)", (7,))
        await tx.append(b"mine")
        with pytest.raises(InvalidRequest, match="`tx`"):
            await buffer.append(b"nested")
    assert (await task).seq == 2
    async with buffer.read() as reader:
        assert (await reader.execute("SELECT a FROM t")).fetchone() == (7,)


@pytest.mark.parametrize("turns", [1, 2, None])
async def test_a_cancelled_transaction_is_undone_and_frees_the_writer(buffer, turns):
    async def work():
        async with buffer.transaction() as tx:
            await tx.append(b"undone")
            appended.set()
            await asyncio.Event().wait()

    appended = asyncio.Event()
    task = asyncio.create_task(work())
    for _ in range(turns or 0):
        await asyncio.sleep(0)
    if turns is None:
        await appended.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await buffer.append(b"next")
    assert await stored(buffer) == [b"next"]


async def test_closing_answers_what_is_in_flight_and_refuses_the_rest(buffer, opened):
    claim = asyncio.create_task(buffer.claim(after=999, wait_seconds=3600))
    appends = [asyncio.create_task(buffer.append(b"a")) for _ in range(20)]
    await asyncio.sleep(0)
    await buffer.close()
    assert seqs(await asyncio.gather(*appends)) == list(range(1, 21))
    with refused("closed"):
        await claim
    with refused("closed"):
        await buffer.append(b"late")
    assert len(bodies(opened())) == 20
