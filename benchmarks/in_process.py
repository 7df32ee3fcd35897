"""Work done through an import. What was stored is read back from the file after it is closed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, cycle

import uvloop

from benchmarks.measuring import BATCH, Result, Trial, fill, p99, repeat, require
from benchmarks.queues import BareApsw, Ours, PersistQueue, Queue, bodies_in
from reservoir import AsyncReservoir, CapacityRefused, Limits, Reservoir

TASKS = 64
THREADS = 16


def one_caller(kind: type[Queue], trial: Trial) -> Result:
    bodies = cycle(trial.bodies)
    with closing(kind(trial.path)) as queue:
        taken = repeat(lambda: queue.append(next(bodies)), trial.seconds, trial.max_events)
    return _verified(kind, trial, len(taken), sum(taken), taken)


def threads(kind: type[Queue], trial: Trial) -> Result:
    bodies, share = cycle(trial.bodies), trial.max_events // THREADS
    with closing(kind(trial.path)) as queue, ThreadPoolExecutor(THREADS) as pool:

        def append() -> None:
            queue.append(next(bodies))

        started = time.perf_counter()
        each = [pool.submit(repeat, append, trial.seconds, share) for _ in range(THREADS)]
        taken = [seconds for future in each for seconds in future.result()]
        seconds = time.perf_counter() - started
    return _verified(kind, trial, len(taken), seconds, taken)


def tasks(trial: Trial, streams: int = 1) -> Result:
    """With several streams, each task keeps to one."""
    others = [f"stream-{number}" for number in range(1, streams)]
    bodies, share = cycle(trial.bodies), trial.max_events // TASKS

    async def produce(append: Callable[[bytes], Awaitable[object]]) -> list[float]:
        taken: list[float] = []
        end = (now := time.perf_counter()) + trial.seconds
        while now < end and len(taken) < share:
            await append(next(bodies))
            taken.append(-now + (now := time.perf_counter()))
        return taken

    async def run() -> tuple[list[float], float]:
        async with await AsyncReservoir.open(trial.path) as buffer:
            queues = [buffer, *[await buffer.stream(name) for name in others]]
            started = time.perf_counter()
            each = await asyncio.gather(
                *(produce(queues[n % streams].append) for n in range(TASKS))
            )
            return list(chain(*each)), time.perf_counter() - started

    taken, seconds = uvloop.run(run())
    with Reservoir.open(trial.path) as buffer:
        queues = [buffer, *[buffer.stream(name) for name in others]]
        trial.require_stored(chain(*map(bodies_in, queues)), len(taken))
    return Result(len(taken) / seconds, p99(taken))


def batches(kind: type[Ours | BareApsw], trial: Trial) -> Result:
    trial = trial.in_batches()
    with closing(kind(trial.path)) as queue:
        append = partial(queue.append_many, trial.bodies)
        taken = repeat(append, trial.seconds, trial.max_events // BATCH)
    return _verified(kind, trial, BATCH * len(taken), sum(taken), taken)


def claim_and_ack(trial: Trial) -> Result:
    backlog = min(round(150_000 * trial.seconds), trial.max_events // 2) // BATCH * BATCH
    trial = trial.in_batches()
    with Reservoir.open(trial.path) as buffer:
        fill(buffer, trial.bodies, backlog)

        def consume() -> None:
            events = buffer.claim(BATCH)
            require([event.body for event in events] == trial.bodies, "bodies come back whole")
            buffer.ack(events)

        taken = repeat(consume, trial.seconds, backlog // BATCH)
    with Reservoir.open(trial.path) as buffer:
        left = backlog - BATCH * len(taken)
        require(buffer.snapshot().pending_rows == left, "every ack is stored")
    return Result(BATCH * len(taken) / sum(taken), p99(taken))


def get_and_ack(trial: Trial) -> Result:
    """persist-queue has no call for many, so it takes 500 and then acknowledges each."""
    trial, backlog = trial.in_batches(), 4 * BATCH
    with closing(PersistQueue(trial.path)) as peer:
        for body in trial.first(backlog):
            peer.append(body)

        def consume() -> None:
            items = [peer.queue.get(raw=True) for _ in range(BATCH)]
            require([item["data"] for item in items] == trial.bodies, "bodies come back whole")
            for item in items:
                peer.queue.ack(id=item["pqid"])

        taken = repeat(consume, trial.seconds, backlog // BATCH)
        require(peer.queue.acked_count() == BATCH * len(taken), "every ack is stored")
    return Result(BATCH * len(taken) / sum(taken), p99(taken))


def refusals(trial: Trial) -> Result:
    bodies = cycle(trial.bodies)
    with Reservoir.open(trial.path, limits=Limits(max_pending_rows=1)) as buffer:
        buffer.append(next(bodies))

        def be_refused() -> None:
            try:
                buffer.append(next(bodies))
            except CapacityRefused:
                return
            require(False, "a full reservoir refuses")

        wal = trial.path.with_name(f"{trial.path.name}-wal")
        before = wal.read_bytes()
        taken = repeat(be_refused, trial.seconds, trial.max_events)
        require(wal.read_bytes() == before, "a refusal writes nothing, so it syncs nothing")
    return Result(len(taken) / sum(taken), p99(taken))


def _verified(
    kind: type[Queue], trial: Trial, count: int, seconds: float, taken: list[float]
) -> Result:
    with closing(kind(trial.path)) as queue:
        trial.require_stored(queue.bodies(), count)
    return Result(count / seconds, p99(taken))
