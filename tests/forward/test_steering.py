"""A forwarder under a pause, and what it says of its delivery."""

import asyncio

from reservoir import AsyncReservoir
from reservoir.forward import HttpSink
from tests.forward.harness import forwarding, numbered, until, until_figure


async def delivery(buffer):
    return (await buffer.snapshot()).streams["default"].delivery


async def until_state(buffer, state):
    async def reached():
        now = await delivery(buffer)
        return now and now.state == state

    await until(reached)
    return await delivery(buffer)


async def test_a_pause_from_another_handle_holds_what_was_claimed_and_loses_nothing(
    buffer, downstream, tmp_path
):
    may_answer = asyncio.Event()

    async def answer(request):
        await may_answer.wait()
        return 200

    downstream.answer = answer
    await buffer.append_many(numbered(50))
    async with (
        await AsyncReservoir.open(tmp_path / "events.db") as operator,
        forwarding(buffer, HttpSink(downstream.url), concurrency=2),
    ):
        await until(lambda: downstream.seen)
        await operator.pause("delivery")
        await buffer.snapshot()  # as its maintenance does within a second
        may_answer.set()
        await until_figure(operator, "replaying_rows", 0)
        assert len(downstream.seen) <= 2
        await operator.resume("delivery")
        await until_figure(buffer, "pending_rows", 0)
    assert sorted(downstream.bodies) == sorted(numbered(50))


async def test_the_snapshot_says_how_delivery_fares_while_a_forwarder_runs(buffer, downstream):
    await buffer.append(b"x")
    downstream.answer = lambda request: 503
    async with forwarding(buffer, HttpSink(f"{downstream.url}?token=hunter2")):
        failing = await until_state(buffer, "failing")
        assert failing.to == f"http://127.0.0.1:{downstream.port}"
        assert "503" in failing.last_error and failing.last_delivered_at is None
        await until(lambda: len(downstream.seen) > 3)
        assert (await delivery(buffer)).failing_since == failing.failing_since
        downstream.answer = lambda request: 200
        flowing = await until_state(buffer, "flowing")
        assert flowing.failing_since is None and flowing.last_delivered_at >= flowing.last_error_at
    assert await delivery(buffer) is None


async def test_a_downstream_that_rejects_everything_is_not_called_flowing(buffer, downstream):
    await buffer.append_many(numbered(20))
    downstream.answer = lambda request: 422
    async with forwarding(buffer, HttpSink(downstream.url)):
        assert "422" in (await until_state(buffer, "rejecting")).last_error
