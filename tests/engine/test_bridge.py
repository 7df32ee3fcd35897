"""An asyncio handle outlives its event loop, and an interrupt anywhere in a call."""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest

import reservoir
from reservoir import AsyncReservoir, InvalidRequest
from reservoir.engine import bridge
from tests.support.checks import bodies, refused


def run(awaitable, loop=None):
    """A call that hangs fails the test instead."""
    return (loop.run_until_complete if loop else asyncio.run)(asyncio.wait_for(awaitable, 10))


def reopened(path):
    return run(AsyncReservoir.open(path, auto_maintain=False, durability="process"))


async def hold_transaction(buffer, seconds=3600):
    async with buffer.transaction() as tx:
        await tx.append(b"held")
        await asyncio.sleep(seconds)


async def hold_reader(buffer):
    async with buffer.read() as reader:
        await reader.execute("SELECT 1")
        await asyncio.sleep(3600)


CALLS = {
    "append": lambda buffer: buffer.append(b"maybe"),
    "claim": lambda buffer: buffer.claim(),
    "waiting": lambda buffer: buffer.claim(after=999, wait_seconds=3600),
    "transaction": hold_transaction,
    "read": hold_reader,
    "snapshot": lambda buffer: buffer.snapshot(),
}


@contextmanager
def left_midway(call, ending, turns):
    """Start the call on a loop that gets only so many turns, or a moment if `turns` is None."""

    async def start():
        tasks.append(asyncio.create_task(call))
        for pause in [0.03] if turns is None else [0] * turns:
            await asyncio.sleep(pause)

    tasks = []
    with closing(asyncio.new_event_loop()) as loop:
        if ending == "cancelled":
            asyncio.run(start())
        else:
            loop.run_until_complete(start())
        if ending == "closed":
            loop.close()
        yield loop, tasks.pop()


@pytest.mark.parametrize("ending", ["cancelled", "stopped", "closed"])
@pytest.mark.parametrize(
    ("call", "turns"),
    [("append", 0), ("append", 2), *((call, 1) for call in CALLS)]
    + [(call, None) for call in ("waiting", "transaction", "read")],
)
def test_a_handle_works_in_the_next_loop_however_the_last_ended(path, opened, call, ending, turns):
    buffer = reopened(path)
    with left_midway(CALLS[call](buffer), ending, turns):
        run(buffer.append(b"next"))
        run(hold_transaction(buffer, 0))
        run(buffer.close())
    assert [body for body in bodies(opened()) if body != b"maybe"] == [b"next", b"held"]


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("ending", ["cancelled", "stopped", "closed"])
def test_a_close_that_lost_its_loop_is_finished_in_the_next(path, ending, turns):
    before = set(threading.enumerate())
    buffer = reopened(path)
    with left_midway(buffer.close(), ending, turns):
        run(buffer.close())
        assert not path.with_name(f"{path.name}-wal").exists()
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("reservoir")]


def test_transactions_queue_for_each_other_in_one_loop_after_another(path, opened):
    async def three():
        await asyncio.gather(*(hold_transaction(buffer, 0) for _ in range(3)))

    buffer = reopened(path)
    run(three())
    run(three())
    run(buffer.close())
    assert bodies(opened()) == [b"held"] * 6


def test_a_transaction_whose_loop_is_closed_lets_other_handles_write(path, opened):
    buffer, other = reopened(path), opened()
    with left_midway(hold_transaction(buffer), "closed", None):
        other.append(b"other")
    run(buffer.close())
    gc.collect()
    assert bodies(other) == [b"other"]


@pytest.mark.parametrize("used_meanwhile", [False, True])
def test_a_transaction_that_is_resumed_commits_or_says_that_it_did_not(
    path, opened, used_meanwhile
):
    buffer = reopened(path)
    with closing(asyncio.new_event_loop()) as loop:
        block = buffer.transaction()
        tx = run(block.__aenter__(), loop)
        run(tx.append(b"held"), loop)
        if used_meanwhile:
            run(buffer.append(b"next"))
            with pytest.raises(InvalidRequest, match="rolled back"):
                run(block.__aexit__(None, None, None), loop)
        else:
            run(asyncio.sleep(0.15))
            run(block.__aexit__(None, None, None), loop)
    run(buffer.close())
    assert bodies(opened()) == [b"next" if used_meanwhile else b"held"]


def test_a_call_that_is_resumed_after_the_close_is_told_the_truth(path, opened):
    buffer = reopened(path)
    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(buffer.append(b"a"))
        loop.stop()
        loop.run_forever()  # one turn: the request is made, and has not reached the thread
        run(buffer.close())
        with refused("closed"):
            run(task, loop)
    assert bodies(opened()) == []


@contextmanager
def interrupted(line, kind):
    """Raise at the nth line that this thread runs in the library. Yields whether it did."""
    lines, raised = itertools.count(), []
    folder = reservoir.__path__[0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line" and next(lines) == line:
            raised.append(True)
            raise kind
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield raised
    finally:
        sys.settrace(before)


class Alarm(Exception):
    """As a signal handler might raise."""


@pytest.mark.parametrize(
    ("call", "kind"),
    [("append", Alarm), *((call, KeyboardInterrupt) for call in ("append", "claim", "close"))],
)
def test_an_interrupt_at_any_line_leaves_the_handle_usable_and_tells_no_lie(
    path, opened, monkeypatch, call, kind
):
    monkeypatch.setattr(bridge, "WATCH_SECONDS", 0.01)
    witness = opened(durability="process")
    gc.collect()  # or what earlier tests left would be finalized, and interrupted, here

    async def attempt(calling):
        with suppress(kind):  # any other exception, such as a refusal, fails the test
            return await calling()

    with closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)
        buffer = reopened(path)
        for line in itertools.count():
            body = b"%d" % line
            calls = {"append": lambda b=body, h=buffer: h.append(b)}
            bystander = loop.create_task(attempt(lambda h=buffer: h.append(b"bystander")))
            task = loop.create_task(attempt(calls.get(call) or getattr(buffer, call)))
            both = asyncio.gather(task, bystander)
            with interrupted(line, kind) as raised, suppress(kind):
                loop.run_until_complete(asyncio.wait([both], timeout=10))
            outcome, _ = run(both, loop)
            if call == "close":
                run(buffer.close(), loop)
                buffer = reopened(path)
            run(buffer.append(b"next"), loop)
            stored = {event.seq: event for event in witness.events(limit=10_000)}
            assert [event.body for event in stored.values()].count(body) <= 1
            if bystander.result():
                assert stored[bystander.result().seq].body == b"bystander"
            if outcome and call == "append":
                assert stored[outcome.seq].body == body
            if outcome and call == "claim":
                assert witness.ack(outcome) == 1
            if not raised:
                break
        run(buffer.close(), loop)
    assert line > 20
    assert witness.check() == []


def test_an_exit_handler_can_still_append(path):
    program = """if True:
        import asyncio, atexit, sys
        atexit.register(lambda: print(asyncio.run(buffer.append(b"last")).seq))
        from reservoir import AsyncReservoir
        buffer = asyncio.run(AsyncReservoir.open(sys.argv[1]))"""
    assert subprocess.check_output([sys.executable, "-c", program, path], timeout=15) == b"1\n"
