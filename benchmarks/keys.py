"""Whether an append with a key costs more when millions of keys are remembered."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from uuid import uuid4

import uvloop

from benchmarks.at_scale import ROOMY
from benchmarks.in_process import TASKS
from benchmarks.measuring import Contender, Result, Trial, p99, require, timed
from reservoir import AsyncReservoir, NewEvent, Reservoir

# The default `max_keys` is above both, and the events stay pending, so no key is forgotten.
FEW, MANY = 20_000, 5_000_000
# Each commit rewrites pages all over the index of keys, so the quickest fill has few commits.
STEP = 250_000

Keyed = Iterator[tuple[bytes, str]]


def contenders(folder: Path) -> dict[str, Contender]:
    """A turn is a count of appends and not a time, so that the few keys stay few."""
    _fill(large := folder / "keys.db", MANY)

    def turn(
        append: Callable[[Path, Keyed], Result], count: int, keys: int, trial: Trial
    ) -> Result:
        path = large if keys == MANY else trial.path
        if keys == FEW:
            _fill(path, keys)
        sent = [(body, str(uuid4())) for body in trial.first(count)]
        result = append(path, iter(sent))
        with Reservoir.open(path) as buffer:
            totals = buffer.snapshot()
            newest = buffer.events(after=totals.pending_rows - count, limit=count)
        require({(event.body, event.key) for event in newest} == set(sent), "each event is stored")
        require(totals.key_rows == totals.pending_rows >= keys + count, "every key is remembered")
        return result

    callers = {"One caller": (_one_caller, 2_000), "64 tasks": (_tasks, 10_000)}
    return {
        f"{name}, {keys:,} keys": partial(turn, append, count, keys)
        for name, (append, count) in callers.items()
        for keys in (FEW, MANY)
    }


def _fill(path: Path, keys: int) -> None:
    events = (NewEvent(b"0", key=str(number)) for number in range(keys))
    with Reservoir.open(path, limits=ROOMY) as buffer:
        while batch := list(islice(events, STEP)):
            buffer.append_many(batch)


def _one_caller(path: Path, events: Keyed) -> Result:
    with Reservoir.open(path) as buffer:
        taken = [timed(partial(buffer.append, body, key=key)) for body, key in events]
    return Result(len(taken) / sum(taken), p99(taken))


def _tasks(path: Path, events: Keyed) -> Result:
    taken: list[float] = []

    async def produce(buffer: AsyncReservoir) -> None:
        for body, key in events:
            started = time.perf_counter()
            await buffer.append(body, key=key)
            taken.append(time.perf_counter() - started)

    async def run() -> Result:
        async with await AsyncReservoir.open(path) as buffer:
            started = time.perf_counter()
            await asyncio.gather(*(produce(buffer) for _ in range(TASKS)))
            return Result(len(taken) / (time.perf_counter() - started), p99(taken))

    return uvloop.run(run())
