"""Many timeouts on one timer, with the loop's clock moved by hand."""

import asyncio

import pytest

from reservoir.forward.timers import Timeouts


@pytest.fixture
async def move_to(monkeypatch):
    loop = asyncio.get_running_loop()
    start = now = loop.time()
    monkeypatch.setattr(loop, "time", lambda: now)

    async def move_to(seconds):
        nonlocal now
        now = start + seconds
        for _ in range(5):  # for the timer to ring, and its tasks to end
            await asyncio.sleep(0)

    return move_to


def timed(timeouts, seconds, *, hangs=True):
    async def work():
        timeouts.start(seconds)
        if hangs:
            await asyncio.Event().wait()

    return asyncio.create_task(work())


async def test_each_task_is_cancelled_at_its_own_deadline(move_to):
    timeouts = Timeouts()
    tasks = [timed(timeouts, seconds) for seconds in (20, 10, 30)]
    await move_to(0)
    for now, cancelled in [(9, []), (11, [1]), (19, [1]), (21, [0, 1]), (31, [0, 1, 2])]:
        await move_to(now)
        assert [n for n, task in enumerate(tasks) if task.cancelled()] == cancelled
    assert all(map(timeouts.end, tasks))


async def test_a_task_that_ended_in_time_is_not_blamed_and_cuts_no_other_short(move_to):
    timeouts = Timeouts()
    quick = timed(timeouts, 10, hangs=False)
    await move_to(0)
    await move_to(5)
    slow = timed(timeouts, 10)
    await move_to(5)
    await move_to(11)
    assert (timeouts.end(quick), slow.done()) == (False, False)
    await move_to(16)
    assert (timeouts.end(slow), slow.cancelled()) == (True, True)
