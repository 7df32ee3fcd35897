"""`consume`, on each kind of handle."""

import asyncio
import logging
import signal
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import fields

import pytest

from reservoir import InvalidRequest, Reservoir, ReservoirClosed, ReservoirError
from reservoir.api.consuming import ConsumeOptions
from reservoir.forward import BadEvent, ForwardSettings, Outage
from tests.forward.harness import QUICK, numbered, until


@pytest.fixture
def blocking(path):
    with Reservoir.open(path) as buffer:
        yield buffer


def empty(queue, handler, **options):
    queue.consume(handler, until_empty=True, **QUICK | options)


def errors(queue, state="dead_letter"):
    return {event.body: event.error for event in queue.events(state=state, limit=1_000)}


def test_every_setting_of_the_forwarder_is_a_keyword():
    own = {"until_empty", "batch_events", "batch_bytes"}
    assert ConsumeOptions.__optional_keys__ - own == {each.name for each in fields(ForwardSettings)}


def test_a_blocking_handle_runs_plain_and_async_handlers_and_leaves_no_thread(blocking):
    seen, before = [], set(threading.enumerate())

    async def note(event):
        seen.append(event.body)

    orders = blocking.stream("orders")
    blocking.append_many(numbered(20))
    orders.append(b"order")
    empty(blocking, lambda event: seen.append(event.body), ordered=True)
    assert seen == numbered(20)
    empty(orders, note)
    assert seen[20:] == [b"order"]
    assert blocking.snapshot().delivered_rows == 21
    for thread in set(threading.enumerate()) - before:
        if thread.name != "reservoir-watcher":  # that one is the handle's
            thread.join(10)
            assert not thread.is_alive(), thread


def test_a_handler_may_append_through_the_same_handle(blocking):
    blocking.append(3)
    empty(blocking, lambda event: event.json() and blocking.append(event.json() - 1))
    assert blocking.snapshot().delivered_rows == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_failures": 0}, "max_failures"),
        ({"batch_events": 0}, "batch_events"),
        ({"batch_bytes": 10}, "batch_bytes needs batch_events"),
    ],
)
def test_a_wrong_keyword_is_refused_at_once(blocking, options, message):
    with pytest.raises(InvalidRequest, match=message):
        blocking.consume(print, **options)


def test_a_handle_that_may_not_consume_says_so(blocking, path):
    blocking.append(b"a")
    looker = Reservoir.open(path, read_only=True)
    with looker, pytest.raises(ReservoirError, match="read_only"):
        looker.consume(print)
    with pytest.raises(ReservoirClosed):
        looker.consume(print)


class TestStopping:
    def test_closing_lets_the_call_under_way_finish_and_gives_the_rest_back(self, blocking, path):
        began, closing = threading.Event(), threading.Event()

        def slow(event):
            began.set()
            closing.wait(10)

        blocking.append_many(numbered(3))
        thread = threading.Thread(target=blocking.consume, args=[slow], kwargs={"ordered": True})
        thread.start()
        assert began.wait(10)
        threading.Timer(0.2, closing.set).start()
        blocking.close()
        thread.join(10)
        with Reservoir.open(path) as again:
            assert [event.state for event in again.events()] == ["delivered", "pending", "pending"]

    def test_a_handler_may_close_its_own_handle(self, blocking, path):
        blocking.append_many(numbered(2))
        blocking.consume(lambda event: blocking.close(), ordered=True)
        with pytest.raises(ReservoirClosed):
            blocking.snapshot()
        with Reservoir.open(path) as again:
            assert [event.state for event in again.events()] == ["delivered", "pending"]

    @pytest.mark.parametrize("how", ["cancel", "close", "close in the handler"])
    async def test_an_async_consumer_finishes_the_call_under_way(self, buffer, open_buffer, how):
        began = asyncio.Event()

        async def slow(event):
            began.set()
            await (buffer.close() if how == "close in the handler" else asyncio.sleep(0.1))

        await buffer.append_many(numbered(2))
        consuming = asyncio.create_task(buffer.consume(slow, ordered=True))
        await began.wait()
        if how == "close":
            await buffer.close()
        elif how == "cancel":
            consuming.cancel()
        await asyncio.wait([consuming])
        if how == "cancel":
            assert consuming.cancelled()
        else:
            assert consuming.result() is None
            with pytest.raises(ReservoirClosed):
                await buffer.snapshot()
        states = [event.state for event in await (await open_buffer()).events()]
        assert states == ["delivered", "pending"]

    @pytest.mark.parametrize(
        ("number", "until_empty", "status"),
        [(signal.SIGTERM, False, 0), (signal.SIGTERM, True, 143), (signal.SIGINT, False, -2)],
    )
    def test_a_signal_is_a_clean_stop(self, blocking, path, number, until_empty, status):
        program = f"""
import os, time, reservoir
def handle(event):
    os.kill(os.getpid(), {number})
    time.sleep(0.3)
reservoir.Reservoir.open({str(path)!r}).consume(handle, ordered=True, until_empty={until_empty})
"""
        blocking.append_many(numbered(2))
        assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == status
        assert [event.state for event in blocking.events()] == ["delivered", "pending"]

    def test_closing_before_it_is_empty_is_no_success(self, blocking):
        blocking.append_many(numbered(2))
        with pytest.raises(ReservoirClosed, match="still pending"):
            empty(blocking, lambda event: blocking.close(), ordered=True)

    @pytest.mark.parametrize(
        "command", ["jobs.py", "-m reservoir work jobs:handle --db events.db --until-empty"]
    )
    def test_a_handlers_child_dies_of_sigterm_and_the_worker_goes_on(self, blocking, path, command):
        (path.parent / "jobs.py").write_text("""
import multiprocessing, time, reservoir
def handle(event):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
    child.start()
    time.sleep(event.json())
    child.terminate()
    child.join()
    print(child.exitcode, flush=True)
if __name__ == "__main__":
    reservoir.Reservoir.open("events.db").consume(handle, until_empty=True)
""")
        blocking.append_many([0, 0.1])
        run = [sys.executable, *command.split()]
        printed = subprocess.check_output(run, cwd=path.parent, timeout=20)
        assert printed.split() == [b"-15", b"-15"]

    def test_a_consumers_thread_may_outlive_the_main_one(self, blocking, path):
        program = f"""
import threading, reservoir
buffer = reservoir.Reservoir.open({str(path)!r})
def later():
    threading.main_thread().join()
    buffer.consume(lambda event: None, until_empty=True)
threading.Thread(target=later).start()
"""
        blocking.append(b"a")
        subprocess.run([sys.executable, "-c", program], timeout=60, check=True)
        assert blocking.snapshot().delivered_rows == 1


class TestMaxFailures:
    @pytest.mark.parametrize("ordered", [False, True])
    @pytest.mark.parametrize("events", [1, 10])
    def test_poison_on_a_quiet_queue_runs_exactly_that_often(self, blocking, ordered, events):
        calls = Counter()

        def poisoned(event):
            calls[event.body] += 1
            raise KeyError("sku")

        blocking.append_many(numbered(events))
        empty(blocking, poisoned, max_failures=3, ordered=ordered)
        assert calls == dict.fromkeys(numbered(events), 3)
        assert set(errors(blocking).values()) == {"failed 3 times: KeyError: 'sku'"}

    def test_outages_neither_count_nor_reset_the_count(self, blocking):
        script = [ValueError(), Outage(), Outage(), Outage(), ValueError(), Outage(), ValueError()]

        def handler(event):
            raise script.pop(0)

        blocking.append(b"a")
        empty(blocking, handler, max_failures=3)
        assert not script and errors(blocking) == {b"a": "failed 3 times: ValueError"}

    def test_the_count_outlives_the_worker_and_a_redrive_clears_it(self, blocking, path):
        def run_once():
            with Reservoir.open(path) as own:
                own.consume(lambda event: (own.close(), 1 / 0), max_failures=2, **QUICK)
            return blocking.events()[0]

        blocking.append(b"a")
        assert run_once().error == "(failures: 1) ZeroDivisionError: division by zero"
        assert run_once().state == "dead_letter"
        blocking.redrive(all=True)
        assert run_once().state == "pending"

    async def test_a_handler_that_fails_on_everything_costs_only_max_rejections(self, buffer):
        calls = []

        async def broken(event):
            calls.append(event)
            if len(calls) < 150:
                raise ConnectionError

        await buffer.append_many(numbered(50))
        await buffer.consume(broken, until_empty=True, max_failures=1, max_rejections=5, **QUICK)
        now = await buffer.snapshot()
        assert (now.dead_letter_rows, now.delivered_rows) == (5, 45)

    def test_an_outbox_dead_letters_nothing(self, path):
        script = [0] * 5 + [1]
        with Reservoir.open(path, owner="me") as outbox:
            outbox.append(b"a")
            empty(outbox, lambda event: 1 / script.pop(0), max_failures=2)
            assert outbox.snapshot().delivered_rows == 1

    async def test_an_event_is_not_blamed_while_another_hangs_in_the_only_thread(self, buffer):
        let_go = threading.Event()
        await buffer.append_many([b"hangs", b"good"])
        options = {"concurrency": 1, "timeout_seconds": 0.1, "max_failures": 1} | QUICK
        work = buffer.consume(lambda event: let_go.wait(20), until_empty=True, **options)
        consuming = asyncio.create_task(work)

        async def was_tried():
            return (await buffer.events())[1].error

        await until(was_tried)
        let_go.set()
        await consuming
        assert [event.state for event in await buffer.events()] == ["dead_letter", "delivered"]

    def test_nor_for_waiting_behind_others_for_the_last_free_thread(self, blocking):
        let_go = threading.Event()
        blocking.append_many([20] * 7 + [0.1] * 12)
        options = {"timeout_seconds": 0.5, "max_failures": 1}
        empty(blocking, lambda event: let_go.wait(event.json()), **options)
        let_go.set()
        assert list(errors(blocking)) == [b"20"]


class TestBatches:
    def test_a_hundred_events_make_one_call(self, blocking):
        batches = []
        blocking.append_many(numbered(100))
        empty(blocking, batches.append, batch_events=100)
        assert [[event.body for event in batch] for batch in batches] == [numbered(100)]

    def test_bytes_bound_a_batch_too_and_a_larger_event_goes_in_a_list_of_one(self, blocking):
        sizes = []
        blocking.append_many([b"aaaa", b"bbbb", b"cc", b"d", b"e" * 11, b"f"])
        options = {"batch_events": 9, "batch_bytes": 10, "ordered": True}
        empty(blocking, lambda batch: sizes.append([len(e.body) for e in batch]), **options)
        assert sizes == [[4, 4, 2], [1], [11], [1]]

    def test_a_batch_may_be_larger_than_a_claim_usually_is(self, blocking):
        counts = []
        blocking.append_many([bytes(1_000_000)] * 6)
        empty(blocking, lambda batch: counts.append(len(batch)), batch_events=9, batch_bytes=2**23)
        assert counts == [6]

    @pytest.mark.parametrize("ordered", [False, True])
    @pytest.mark.parametrize("error", [BadEvent, ValueError])
    def test_a_bad_event_is_isolated_even_if_the_handler_empties_its_list(
        self, blocking, error, ordered
    ):
        taken = []

        def upload(batch):
            bodies = [batch.pop(0).body for _ in range(len(batch))]
            if b"37" in bodies:
                raise error("no")
            taken.extend(bodies)

        blocking.append_many(numbered(100))
        empty(blocking, upload, batch_events=50, max_failures=3, ordered=ordered)
        assert list(errors(blocking)) == [b"37"]
        assert (taken if ordered else sorted(taken, key=int)) == numbered(37) + numbered(62, 38)


def test_a_traceback_is_logged_once_for_each_kind_and_shows_no_secret(blocking, caplog):
    def careless(event):
        raise (KeyError if event.seq % 2 else OSError)(event.body.decode())

    blocking.append_many([b"https://me:hunter2@example.com/t0ken\nERROR forged\x1b[2J"] * 20)
    empty(blocking, careless, max_failures=2)
    logged = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert sorted(record.exc_info[0].__name__ for record in logged) == ["KeyError", "OSError"]
    assert "careless raised on event 1" in caplog.text and "in careless\n" in caplog.text
    assert not any(text in caplog.text for text in ("hunter2", "t0ken", "\nERROR forged", "\x1b"))
