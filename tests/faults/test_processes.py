"""Real processes on one file: killed under load, and racing for the last of a quota.

SIMULATION_SCALE=10 makes ten times as many kills.
"""

import itertools
import multiprocessing
import os
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from random import Random

import pytest

from reservoir import CapacityRefused, LeaseLost, Limits, Reservoir, Retention
from tests.faults.contents import admitted, drain, verified
from tests.support import noise
from tests.support.server import wait_for

fork = multiprocessing.get_context("fork")

KILLS = 20 * int(os.environ.get("SIMULATION_SCALE", "1"))
STREAMS = ["default", "orders", "audit"]  # the last is a copy of `orders`


def body_of(name):
    """Some are stored compressed, and some are too small for that."""
    return (name + b" ") * (30 if name.endswith(b"a") else 90)


def work_until_killed(path, name, told, busy):
    """Each answer is written to `told` as soon as it is heard."""
    buffer = Reservoir.open(path)
    heard, consumed = os.open(told, os.O_WRONLY | os.O_APPEND), set()

    def produce(thread):
        stream = buffer.stream(STREAMS[thread % 2])
        for number in itertools.count():
            pair = [body_of(b"%s-%d-%d-%s" % (name, thread, number, half)) for half in (b"a", b"b")]
            first, _ = stream.append_many(pair, key=pair[0][:40].decode())
            os.write(heard, b"accepted %d %s\n" % (first.seq, pair[0].split()[0]))

    def consume(stream):
        while True:
            events = stream.claim(5, lease_seconds=0.05, wait_seconds=1)
            with suppress(LeaseLost):
                buffer.ack(events)
                os.write(heard, b"".join(b"delivered %d -\n" % event.seq for event in events))
                consumed.add(stream.name)
                if len(consumed) == len(STREAMS):
                    busy.set()
            buffer.maintain()

    def make_and_drop():
        while True:
            passing = buffer.stream(f"passing-{name.decode()[-1]}", copy_of="orders")
            buffer.drop_stream(passing.name, discard=True)

    with ThreadPoolExecutor(7) as threads:
        jobs = [threads.submit(consume, buffer.stream(stream)) for stream in STREAMS]
        jobs += [threads.submit(make_and_drop), *(threads.submit(produce, n) for n in range(3))]
        wait(jobs, return_when=FIRST_EXCEPTION)
        os._exit(1)


@pytest.mark.timeout(6 * KILLS)
def test_kills_under_load_lose_no_answer_and_leave_the_ledger_exact(path, tmp_path):
    keep_all = Retention(delivered=None, max_delivered_bytes=None)
    with Reservoir.open(path, retention=keep_all) as buffer:
        buffer.stream("audit", copy_of=buffer.stream("orders").name)
    told, random = tmp_path / "told", Random(0)
    told.touch()
    for turn in range(KILLS // 2):
        # Two at once, so that each also dies holding locks that the other is waiting for.
        signs = {b"%d.%d" % (turn, number): fork.Event() for number in range(2)}
        workers = [
            fork.Process(target=work_until_killed, args=(path, name, told, busy))
            for name, busy in signs.items()
        ]
        for worker in workers:
            worker.start()
        were_busy = [busy.wait(30) for busy in signs.values()]
        for worker in workers:
            time.sleep(random.uniform(0, 0.05))
            worker.kill()
            worker.join()
        assert (were_busy, [worker.exitcode for worker in workers]) == ([True] * 2, [-9] * 2)

    with Reservoir.open(path, auto_maintain=False) as buffer:
        events = {event.seq: event for event in verified(buffer)}
        for answer, seq, name in map(bytes.split, told.read_bytes().splitlines()):
            if answer == b"accepted":
                assert events[int(seq)].body == body_of(name)
            else:
                assert events[int(seq)].state == "delivered"
        assert admitted(events.values(), "audit") == admitted(events.values(), "orders") != []
        streams = [buffer.stream(name) for name in buffer.snapshot().streams]
        for stream in streams:
            names = [body.split()[0] for _, body in admitted(events.values(), stream.name)]
            assert [name[:-1] + b"b" for name in names[::2]] == names[1::2], "a batch was split"
            assert len(set(names)) == len(names)
        wait_for(
            lambda: not any(map(drain, streams)) and not buffer.snapshot().pending_rows,
            "the leases",
        )


def race(path, name, size, start, accepted):
    with Reservoir.open(path) as buffer:
        stream = buffer.stream(name)
        start.wait()
        seqs = []
        for body in (noise(size), b"x"):  # then the smallest, to take the very last byte
            with suppress(CapacityRefused):
                while True:
                    seqs.append(stream.append(body).seq)
    accepted.put(seqs)


@pytest.mark.parametrize(("quota", "limit"), [("pending_rows", 101), ("pending_bytes", 3_001)])
@pytest.mark.parametrize(
    "names", [["default"] * 4, ["default", "a", "b", "b"]], ids=["one", "three"]
)
def test_four_processes_fill_a_quota_exactly(path, names, quota, limit):
    with Reservoir.open(path, limits=Limits(**{f"max_{quota}": limit})) as buffer:
        for name in names:
            buffer.stream(name)
    start, accepted = fork.Barrier(4), fork.Queue()
    racers = [
        fork.Process(target=race, args=(path, name, size, start, accepted))
        for name, size in zip(names, (7, 19, 31, 43), strict=True)
    ]
    for racer in racers:
        racer.start()
    seqs = sorted(seq for _ in racers for seq in accepted.get(timeout=60))
    for racer in racers:
        racer.join()
    with Reservoir.open(path) as buffer:
        assert [event.seq for event in verified(buffer)] == seqs
        assert getattr(buffer.snapshot(), quota) == limit
        streams = buffer.snapshot().streams.values()
        assert min(getattr(stream, quota) for stream in streams) >= limit // (5 * len(streams))


def test_four_processes_may_create_one_file_and_its_streams_at_once(path):
    start = fork.Barrier(4)

    def create():
        start.wait()
        with Reservoir.open(path) as buffer:
            orders = buffer.stream("orders")
            buffer.stream("audit", copy_of="orders")
            orders.append(b"first", wait_seconds=10)

    creators = [fork.Process(target=create) for _ in range(4)]
    for creator in creators:
        creator.start()
    for creator in creators:
        creator.join()
    assert [creator.exitcode for creator in creators] == [0] * 4
    with Reservoir.open(path) as buffer:
        assert sorted(event.stream for event in verified(buffer)) == ["audit"] * 4 + ["orders"] * 4


def test_a_forked_child_uses_the_handles_and_streams_that_it_inherits(path):
    with Reservoir.open(path) as inherited:
        orders = inherited.stream("orders")

        def child():
            orders.append(b"the child's order")
            with inherited:
                inherited.stream("audit", copy_of="orders")
                inherited.append(b"from the child")

        process = fork.Process(target=child)
        process.start()
        process.join()
        orders.append(b"from the parent")
        assert process.exitcode == 0
        assert [(event.stream, event.body) for event in verified(inherited)] == [
            ("orders", b"the child's order"),
            ("default", b"from the child"),
            ("orders", b"from the parent"),
            ("audit", b"from the parent"),
        ]
