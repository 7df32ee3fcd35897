"""Handles, threads and forked processes."""

import asyncio
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest

from reservoir import AsyncReservoir, InvalidRequest, Reservoir, ReservoirClosed, ReservoirError
from reservoir.api.asynchronous import engine_of
from reservoir.storage import opening
from tests.support.checks import bodies, refused, seqs
from tests.support.server import wait_for


def commits(buffer):
    return buffer.snapshot().commit_seconds_buckets["+Inf"]


def test_no_connection_has_a_weak_callback_in_which_apsw_could_free_it_twice(buffer):
    buffer.append(1)
    with buffer.read() as reader:
        connections = [reader._view.db, engine_of(buffer).store.db]
    assert not [ref for db in connections for ref in weakref.getweakrefs(db) if ref.__callback__]


def queued(buffer, pool, calls):
    """Start the calls in order, behind a transaction that the caller holds."""
    futures = []
    for call in calls:
        futures.append(pool.submit(call))
        wait_for(
            lambda: len(engine_of(buffer).writer.group_commit._line) > len(futures), "it to queue"
        )
    return futures


def outcome(future):
    error = future.exception()
    return error.reason if error else future.result()


def in_child(function):
    """What the function returned in a forked child, or the text of its error."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(function())
        except ReservoirError as error:
            theirs.send(error.detail)

    child = context.Process(target=run)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    return ours.recv()


def test_callers_that_wait_together_share_a_commit_but_not_an_outcome(opened):
    buffer = opened(max_pending_bytes=7, max_event_bytes=5)
    calls = [
        lambda: buffer.append(b"aa", key="k").seq,
        lambda: buffer.append(b"toolarge"),
        lambda: buffer.append(b"aa", key="k").duplicate,
        lambda: buffer.append(b"bb", key="k"),
        lambda: buffer.append(b"12345"),
        lambda: buffer.append(b"1234").seq,
        lambda: seqs(buffer.claim(9)),
    ]
    with ThreadPoolExecutor(len(calls)) as pool, buffer.transaction():
        futures = queued(buffer, pool, calls)
        before = commits(buffer)
    assert [outcome(future) for future in futures] == [
        1,
        "event_too_large",
        True,
        "idempotency_conflict",
        "pending_bytes",
        2,
        [1, 2],
    ]
    assert commits(buffer) == before + 1


def test_threads_that_produce_and_consume_see_each_event_once(buffer):
    def produce(name):
        for number in range(50):
            buffer.append(b"%d-%d" % (name, number))

    def consume():
        while len(seen) < 400:
            events = buffer.claim(7, wait_seconds=0.05)
            seen.extend(event.body for event in events)
            buffer.ack(events)

    seen = []
    with ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(consume) for _ in range(4)]
        futures += [pool.submit(produce, name) for name in range(8)]
    assert not any(future.exception() for future in futures)
    assert sorted(seen) == sorted(bodies(buffer, "delivered"))
    assert len(set(seen)) == 400


@pytest.mark.parametrize("same_handle", [True, False])
def test_a_waiting_claim_gets_work_and_a_waiting_append_gets_room(opened, same_handle):
    buffer = opened(max_pending_rows=1)
    other = buffer if same_handle else opened()
    with ThreadPoolExecutor() as pool:
        claim = pool.submit(buffer.claim, wait_seconds=60)
        other.append(b"a")
        events = claim.result(30)
        append = pool.submit(buffer.append, b"b", wait_seconds=60)
        other.ack(events)
        assert append.result(30).seq == 2


def test_waiting_ends_with_the_refusal_and_never_waits_for_the_impossible(opened):
    buffer = opened(max_pending_rows=0, max_event_bytes=1)
    assert buffer.claim(wait_seconds=0.01) == []
    with refused("pending_rows"):
        buffer.append(b"a", wait_seconds=0.12)
    assert buffer.snapshot().refusals["pending_rows"] == 1
    with refused("event_too_large"):
        buffer.append(b"ab", wait_seconds=3600)


def test_closing_ends_a_wait_and_refuses_later_calls(buffer):
    with ThreadPoolExecutor() as pool:
        claim = pool.submit(buffer.claim, wait_seconds=3600)
        buffer.close()
        assert outcome(claim) == "closed"
    for call in (lambda: buffer.append(b"a"), buffer.snapshot, buffer.maintain):
        with refused("closed", ReservoirClosed):
            call()
    buffer.close()


def test_a_write_lock_held_elsewhere_is_storage_busy_and_passes(buffer, path):
    engine_of(buffer).store.db.wait_for_locks(0.01)
    other = apsw.Connection(str(path))
    other.execute("BEGIN IMMEDIATE")
    with refused("storage_busy"):
        buffer.append(b"a")
    assert buffer.snapshot().limiting == "storage_busy"
    other.close()
    assert buffer.append(b"b").seq == 1
    assert buffer.snapshot().admitting


def test_a_read_only_handle_looks_and_changes_nothing(opened):
    opened().append(b"a")
    looker = opened(read_only=True)
    assert (bodies(looker), looker.check()) == ([b"a"], [])
    for call in (looker.claim, looker.maintain, lambda: opened(read_only=True, reserve_bytes=1)):
        with refused("forbidden"):
            call()


def test_a_missing_file_or_folder_is_named_and_not_created(tmp_path):
    for path, options in [
        (tmp_path / "a.db", {"create": False}),
        (tmp_path / "a.db", {"read_only": True}),
        (tmp_path / "no" / "a.db", {}),
    ]:
        with refused("not_found"):
            Reservoir.open(path, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_reservoir_that_is_never_closed_leaves_no_thread_behind(path):
    before = set(threading.enumerate())
    buffer = Reservoir.open(path)
    (thread,) = set(threading.enumerate()) - before
    del buffer
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestFork:
    def test_the_parents_handle_opens_itself_again_and_counts_from_zero(self, buffer):
        buffer.append(b"before")
        assert in_child(lambda: buffer.append(b"child").seq) == 2
        assert in_child(lambda: buffer.snapshot().events_accepted) == 0
        assert buffer.append(b"after").seq == 3

    def test_so_does_a_grandchild_and_with_many_threads_at_once(self, buffer):
        def child():
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(buffer.append, range(8)))
            maintainers = [t for t in threading.enumerate() if t.name == "reservoir-maintenance"]
            return len(maintainers), in_child(lambda: buffer.append(b"grandchild").seq)

        assert in_child(child) == (0, 9)  # `auto_maintain` is off here, and stays so

    def test_a_child_maintains_the_file_if_its_parent_did(self, opened):
        buffer = opened(auto_maintain=True)

        def child():
            buffer.append(b"a")
            return [thread.name for thread in threading.enumerate()]

        assert in_child(child).count("reservoir-maintenance") == 1

    def test_a_child_keeps_the_limits_that_were_set_since_its_parent_opened(self, opened):
        buffer = opened(max_pending_rows=5)
        opened(max_pending_rows=7)
        assert in_child(lambda: buffer.snapshot().limits.max_pending_rows) == 7

    def test_a_child_makes_no_new_file_in_place_of_a_deleted_one(self, buffer, path):
        path.unlink()
        assert "there is no reservoir" in in_child(lambda: buffer.append(b"a"))
        assert not path.exists()

    def test_closing_in_either_process_is_for_good_in_that_one(self, buffer):
        assert "closed" in in_child(lambda: (buffer.close(), buffer.append(b"a")))
        assert buffer.append(b"a").seq == 1
        buffer.close()
        assert "closed" in in_child(lambda: buffer.append(b"b"))

    def test_an_outbox_keeps_its_one_owner(self, opened):
        outbox = opened(owner="me")
        assert "open it in the child" in in_child(lambda: outbox.append(b"a"))

    @pytest.mark.parametrize("wait_seconds", [0, 1])
    def test_an_async_handle_opens_itself_again_off_the_loop(self, path, monkeypatch, wait_seconds):
        buffer = asyncio.run(AsyncReservoir.open(path))
        asyncio.run(buffer.append(b"before"))
        asyncio.run(buffer.snapshot())
        connect, openers = opening.connect, []

        def watched(*arguments):
            openers.append(threading.current_thread() is threading.main_thread())
            return connect(*arguments)

        async def child():
            async with buffer:
                await buffer.append(b"x" * 1_000, wait_seconds=wait_seconds)
                return (await buffer.snapshot()).pending_rows, openers

        monkeypatch.setattr(opening, "connect", watched)
        assert in_child(lambda: asyncio.run(child())) == (2, [False])
        assert in_child(lambda: (asyncio.run(buffer.close()), openers)) == (None, [])
        asyncio.run(buffer.close())

    def test_a_child_opens_its_own_and_both_go_on(self, buffer, path):
        def child():
            with Reservoir.open(path) as own:
                return own.append(b"child").seq

        buffer.append(b"before")
        buffer.snapshot()
        assert in_child(child) == 2
        buffer.append(b"after")
        buffer.close()
        with Reservoir.open(path) as again:
            assert bodies(again) == [b"before", b"child", b"after"]

    def test_forking_inside_a_transaction_does_not_harm_it(self, buffer, path):
        with buffer.transaction() as tx:
            tx.append(b"a")
            assert "forked during a transaction" in in_child(lambda: Reservoir.open(path))
            assert "only the parent may finish it" in in_child(lambda: tx.execute("SELECT 1"))
            assert "forked during a transaction" in in_child(lambda: tx.append(b"b"))
            assert "forked during a transaction" in in_child(lambda: buffer.append(b"b"))
        assert (bodies(buffer), buffer.check()) == ([b"a"], [])
        with pytest.raises(InvalidRequest, match="ended"):
            tx.append(b"c")
