import asyncio
import threading
from functools import partial

import pytest

from reservoir import InvalidRequest
from reservoir.forward import BadEvent, Forwarder, Outage
from reservoir.forward.sinks.base import FailureKind
from reservoir.forward.sinks.function import FunctionSink
from tests.forward.harness import dead_letters, drain, forwarding, metric, numbered, until_figure


@pytest.fixture
async def outcome_of(buffer):
    await buffer.append(b"x")
    events = await buffer.claim()

    async def outcome_of(function):
        sink = FunctionSink(function, max_threads=1)
        try:
            return await sink.send(events)
        finally:
            await sink.close()

    return outcome_of


async def test_every_shape_of_function_is_run_to_its_end(outcome_of):
    ran = []

    async def coroutine(name, event):
        await asyncio.sleep(0)
        ran.append(name)

    class Handler:
        async def __call__(self, event):
            await coroutine("object", event)

    shapes = [partial(coroutine, "partial"), lambda event: coroutine("lambda", event), Handler()]
    for function in [*shapes, lambda event: ran.append("plain") or False]:
        assert await outcome_of(function) is None
    assert ran == ["partial", "lambda", "object", "plain"]


async def test_a_generator_acknowledges_nothing(outcome_of):
    def generator(event):
        yield

    assert (await outcome_of(generator)).kind is FailureKind.OUTAGE


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (BadEvent("no\nsku"), (FailureKind.REJECTED, "no sku", 0)),
        (Outage("busy", retry_after_seconds=3), (FailureKind.OUTAGE, "Outage: busy", 3)),
        (KeyError("sku"), (FailureKind.FAILED, "KeyError: 'sku'", 0)),
        (TimeoutError(), (FailureKind.FAILED, "TimeoutError", 0)),
        (SystemExit(1), (FailureKind.FAILED, "SystemExit: 1", 0)),
        (OSError("at db://me:p@ss@db:1/x?k=v"), (FailureKind.FAILED, "OSError: at db://db:1", 0)),
    ],
)
async def test_each_exception_has_its_meaning(outcome_of, error, failure, is_async):
    def plain(event):
        raise error

    async def coroutine(event):
        raise error

    has_traceback = failure[0] is FailureKind.FAILED
    outcome = await outcome_of(coroutine if is_async else plain)
    assert outcome == (*failure, error if has_traceback else None)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_cancellation_from_inside_the_function_is_a_failure_and_is_retried(
    buffer, is_async
):
    calls = []

    def plain(event):
        calls.append(event.seq)
        if len(calls) == 1:
            raise asyncio.CancelledError

    async def coroutine(event):
        plain(event)

    await buffer.append(b"x")
    forwarder = await drain(buffer, coroutine if is_async else plain)
    assert (calls, metric(forwarder, "failures_total", kind="failed")) == ([1, 1], 1)
    assert await dead_letters(buffer) == {}


async def test_a_plain_function_that_hangs_takes_one_thread_and_is_dead_lettered(buffer):
    release, calls = threading.Event(), []

    def sink(event):
        calls.append(event.body)
        if event.body == b"hangs":
            release.wait(60)

    await buffer.append_many([b"hangs", *numbered(20)])
    try:
        await drain(buffer, sink, timeout_seconds=0.1, max_strikes=3)
    finally:
        release.set()
    assert calls.count(b"hangs") == 1
    [(body, error)] = (await dead_letters(buffer)).items()
    assert (body, error.endswith("no answer within 0.1 s")) == (b"hangs", True)


async def test_with_a_concurrency_of_one_a_plain_function_stays_on_one_thread(buffer):
    threads = set()
    await buffer.append_many(numbered(50))
    await drain(buffer, lambda event: threads.add(threading.current_thread()), concurrency=1)
    [thread] = threads
    assert thread is not threading.current_thread()
    thread.join(10)
    assert not thread.is_alive()


async def test_plain_functions_run_side_by_side(buffer):
    together = threading.Barrier(3, timeout=10)
    await buffer.append_many(numbered(9))
    async with forwarding(buffer, lambda event: event.seq > 3 and together.wait(), concurrency=3):
        await until_figure(buffer, "pending_rows", 0)
    assert not together.broken


async def test_a_url_is_no_sink(buffer):
    with pytest.raises(InvalidRequest, match="HttpSink"):
        Forwarder(buffer, "http://127.0.0.1/")
