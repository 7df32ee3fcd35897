"""Streams and doors under overload, steady flow and hostile uploads. Exits 1 on a miss."""

import argparse
import asyncio
import gzip
import itertools
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import aiohttp
import psutil
import uvloop

from benchmarks import github
from benchmarks.measuring import json_body, p99, print_table, real_bodies, require, scratch, verdict
from benchmarks.processes import Server, reservoir_server

MB = 1_000_000
NOISY = {"orders": 40, "hooks": 24}  # how many producers each has
QUIET = "quiet"
STREAMS, DOORS = (*NOISY, QUIET), ("hooks", QUIET)
SETTINGS = "".join(f"[streams.{name}]\n{github.DOOR if name in DOORS else ''}" for name in STREAMS)
STALLED_UPLOADS = 500
# Low enough for each bound to be met early in its phase.
BOUNDS = ("--max-pending-rows", 10_000, "--max-delivered-bytes", "32MiB", "--max-keys", 50_000)

Job = Callable[[], Awaitable[None]]


class Sample(NamedTuple):
    memory: int
    database: int
    wal: int


class Phase(NamedTuple):
    name: str
    accepted: Counter[str]  # by stream
    refused: Counter[str]
    seconds: list[float]  # of each honest request
    samples: list[Sample]
    peak_memory: int

    def levels_off(self) -> bool:
        """Whether the last third stays within a tenth, or 4 MB, of the third before it."""
        third = len(self.samples) // 3
        middle, last = self.samples[third:-third], self.samples[-third:]
        peaks = zip(*(map(max, zip(*part, strict=True)) for part in (middle, last)), strict=True)
        return all(later <= max(1.1 * earlier, earlier + 4 * MB) for earlier, later in peaks)

    def cells(self) -> list[str]:
        _, database, wal = map(max, zip(*self.samples, strict=True))
        counts = [f"{self.accepted[name]:,} / {self.refused[name]:,}" for name in STREAMS]
        sizes = [f"{size / MB:.0f}" for size in (self.peak_memory, database, wal)]
        return [self.name, *counts, f"{1000 * p99(self.seconds):.0f}", *sizes]


class Clients:
    def __init__(self, server: Server, session: aiohttp.ClientSession, bodies: list[bytes]) -> None:
        # Each request has a number, which gives both its key and its body.
        self.accepted: dict[str, set[int]] = {name: set() for name in STREAMS}
        self.delivered: dict[str, set[int]] = {name: set() for name in STREAMS}
        self.bombs_refused = 0
        self._server, self._session, self._bodies = server, session, bodies
        self._numbers = itertools.count()
        self._bomb = gzip.compress(bytes(100 * MB)) * 10

    async def phase(self, name: str, seconds: float, jobs: list[Job]) -> Phase:
        """Repeat each job, all at once, for that long."""
        print(f"{name}: {seconds:.0f} s", file=sys.stderr, flush=True)
        self._phase = phase = Phase(name, Counter(), Counter(), [], [], 0)
        end, process = time.monotonic() + seconds, psutil.Process(self._server.pid)

        async def sample() -> None:
            async with self._session.get("/v1/capacity") as reply:
                files = await reply.json()
            memory = process.memory_info().rss
            phase.samples.append(Sample(memory, files["database_bytes"], files["wal_bytes"]))
            await asyncio.sleep(0.5)

        async def repeat(job: Job) -> None:
            while time.monotonic() < end:
                await job()

        await asyncio.gather(*map(repeat, [sample, *jobs]))
        return phase._replace(peak_memory=self._server.peak_memory_bytes())

    async def produce(self, stream: str, pause_seconds: float = 0) -> None:
        number = next(self._numbers)
        key, body = str(UUID(int=number)), self._body(number)
        if stream in DOORS:
            path, headers, yes = f"/in/{stream}", github.headers(body, key), 200
        else:
            path, headers, yes = f"/v1/streams/{stream}/events", {"Idempotency-Key": key}, 202
        headers["Content-Type"] = "application/json"
        started = time.perf_counter()
        async with self._session.post(path, data=body, headers=headers) as reply:
            answer = await reply.text()
        self._phase.seconds.append(time.perf_counter() - started)
        if reply.status == yes:
            self._phase.accepted[stream] += 1
            self.accepted[stream].add(number)
        else:
            require(reply.status == 503, f"an honest request gets no {answer}")
            self._phase.refused[stream] += 1
        await asyncio.sleep(pause_seconds)

    async def consume(self, stream: str) -> None:
        path, asked = f"/v1/streams/{stream}/claims", {"limit": 1_000, "wait_seconds": 0.2}
        async with self._session.post(path, json=asked, raise_for_status=True) as reply:
            claim = await reply.json()
        for event in claim["events"]:
            number = UUID(event["key"]).int
            require(event["body"].encode() == self._body(number), "each key has its own body")
            self.delivered[stream].add(number)
        if claim["events"]:
            async with self._session.post(f"/v1/claims/{claim['token']}/ack") as reply:
                require(reply.status == 200, "an ack succeeds")

    async def stall(self, path: bytes) -> None:
        """Send all but the end of the largest event, and fall silent."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        writer.write(b"POST %s HTTP/1.1\r\nHost: localhost\r\n" % path)
        writer.write(b"Content-Length: 1048576\r\n\r\n" + bytes(1_000_000))
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(reader.read(), 10)
        writer.transport.abort()

    async def send_bomb(self) -> None:
        for path in ("/v1/streams/orders/events", "/v1/streams/orders/events/batch"):
            headers = {"Content-Encoding": "gzip"}
            async with self._session.post(path, data=self._bomb, headers=headers) as reply:
                require(reply.status in (413, 503), "a gzip bomb is refused")
                self.bombs_refused += reply.status == 413

    def _body(self, number: int) -> bytes:
        return self._bodies[number % len(self._bodies)]


async def soak(server: Server, seconds: float, bodies: list[bytes]) -> bool:
    async with aiohttp.ClientSession(server.url) as session:
        clients = Clients(server, session, bodies)
        senders: list[Job] = [partial(clients.produce, name) for name in Counter(NOISY).elements()]
        senders += [partial(clients.produce, QUIET, 0.05), partial(clients.consume, QUIET)]
        consumers = [partial(clients.consume, name) for name in NOISY] * 2
        stalls = [partial(clients.stall, to) for to in (b"/v1/streams/orders/events", b"/in/hooks")]
        hostile = [clients.send_bomb, *stalls * (STALLED_UPLOADS // len(stalls))]
        phases = overload, flow, attack = (
            await clients.phase("Overload", 0.3 * seconds, senders),
            await clients.phase("Steady flow", 0.6 * seconds, senders + consumers),
            await clients.phase("Hostile uploads", 0.1 * seconds, senders + consumers + hostile),
        )
        while server.get("/v1/capacity")["pending_rows"]:
            await asyncio.gather(*map(clients.consume, STREAMS))
    require(clients.delivered == clients.accepted, "each stream delivered exactly what it accepted")

    counts = [f"`{name}`: accepted / refused" for name in STREAMS]
    head = ["Phase", *counts, "p99, ms", "Peak memory, MB", "Database, MB", "WAL, MB"]
    print_table("Soak", head, [phase.cells() for phase in phases])
    print()
    spared = all(phase.accepted[QUIET] and not phase.refused[QUIET] for phase in phases)
    answered = attack.accepted.total() > attack.refused.total() and clients.bombs_refused > 0
    verdicts = [
        verdict("the noisy streams are overloaded", all(overload.refused[name] for name in NOISY)),
        verdict("the quiet stream is never refused", spared),
        verdict("memory under 150 MB", flow.peak_memory < 150 * MB),
        verdict("memory, database and WAL level off", overload.levels_off() and flow.levels_off()),
        verdict("under 250 MB beside hostile uploads", attack.peak_memory < 250 * MB),
        verdict("honest requests are accepted beside them", answered),
    ]
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--folder", help="where the files go; it should be on a real disk")
    parser.add_argument("--bodies", type=real_bodies, help="a folder of webhooks, as .json files")
    flags = parser.parse_args()
    with scratch(flags.folder) as folder:
        (settings := Path(folder, "soak.toml")).write_text(SETTINGS)
        with reservoir_server(Path(folder, "events.db"), "--config", settings, *BOUNDS) as server:
            met = uvloop.run(soak(server, 60 * flags.minutes, flags.bodies or [json_body(2_000)]))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
