"""A server under overload, steady flow and hostile uploads, on loopback. Exits 1 on a miss."""

import argparse
import asyncio
import gzip
import itertools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.measuring import json_body, p99, print_table, require, verdict
from benchmarks.processes import Server, reservoir_server

MB = 1_000_000
BODY = json_body(2_000)
PRODUCERS = 64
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
    statuses: Counter[int]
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
        counts = [f"{self.statuses[status]:,}" for status in (202, 503)]
        sizes = [f"{size / MB:.0f}" for size in (self.peak_memory, database, wal)]
        return [self.name, *counts, f"{1000 * p99(self.seconds):.0f}", *sizes]


class Clients:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.accepted: set[int] = set()
        self.delivered: set[int] = set()
        self.bombs_refused = 0
        self._server, self._session = server, session
        self._keys = itertools.count()
        self._bomb = gzip.compress(bytes(100 * MB)) * 10
        self._statuses: Counter[int] = Counter()
        self._seconds: list[float] = []

    async def phase(self, name: str, seconds: float, jobs: list[Job]) -> Phase:
        """Repeat each job, all at once, for that long."""
        print(f"{name}: {seconds:.0f} s", file=sys.stderr, flush=True)
        self._statuses, self._seconds, samples = Counter(), [], []
        end, process = time.monotonic() + seconds, psutil.Process(self._server.pid)

        async def sample() -> None:
            async with self._session.get("/v1/capacity") as reply:
                files = await reply.json()
            memory = process.memory_info().rss
            samples.append(Sample(memory, files["database_bytes"], files["wal_bytes"]))
            await asyncio.sleep(0.5)

        async def repeat(job: Job) -> None:
            while time.monotonic() < end:
                await job()

        await asyncio.gather(*map(repeat, [sample, *jobs]))
        return Phase(name, self._statuses, self._seconds, samples, self._server.peak_memory_bytes())

    async def produce(self) -> None:
        headers = {"Idempotency-Key": str(next(self._keys)), "Content-Type": "application/json"}
        started = time.perf_counter()
        async with self._session.post("/v1/events", data=BODY, headers=headers) as reply:
            answer = await reply.json()
        self._seconds.append(time.perf_counter() - started)
        self._statuses[reply.status] += 1
        require(reply.status in (202, 503), f"an honest request gets no {answer}")
        if reply.status == 202:
            self.accepted.add(answer["seq"])

    async def consume(self) -> None:
        asked = {"limit": 1_000, "wait_seconds": 0.2}
        async with self._session.post("/v1/claims", json=asked, raise_for_status=True) as reply:
            claim = await reply.json()
        if events := claim["events"]:
            require({event["body"] for event in events} == {BODY.decode()}, "bodies are whole")
            async with self._session.post(f"/v1/claims/{claim['token']}/ack") as reply:
                require(reply.status == 200, "an ack succeeds")
            self.delivered.update(event["seq"] for event in events)

    async def stall(self) -> None:
        """Send all but the end of the largest event, and fall silent."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        head = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1048576\r\n\r\n"
        writer.write(head + bytes(1_000_000))
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(reader.read(), 10)
        writer.transport.abort()

    async def send_bomb(self) -> None:
        for path in ("/v1/events", "/v1/events/batch"):
            headers = {"Content-Encoding": "gzip"}
            async with self._session.post(path, data=self._bomb, headers=headers) as reply:
                require(reply.status in (413, 503), "a gzip bomb is refused")
                self.bombs_refused += reply.status == 413


async def soak(server: Server, seconds: float) -> bool:
    async with aiohttp.ClientSession(server.url) as session:
        clients = Clients(server, session)
        producers: list[Job] = [clients.produce] * PRODUCERS
        consumers: list[Job] = [clients.consume] * 2
        hostile = [clients.send_bomb, *[clients.stall] * STALLED_UPLOADS]
        phases = overload, flow, attack = (
            await clients.phase("Overload, no consumer", 0.3 * seconds, producers),
            await clients.phase("Steady flow", 0.6 * seconds, producers + consumers),
            await clients.phase("Hostile uploads", 0.1 * seconds, producers + consumers + hostile),
        )
        while server.get("/v1/capacity")["pending_rows"]:
            await clients.consume()
    require(clients.delivered == clients.accepted, "the 202s are exactly the events delivered")

    head = ["Phase", "202s", "503s", "p99, ms", "Peak memory, MB", "Database, MB", "WAL, MB"]
    print_table("Soak", head, [phase.cells() for phase in phases])
    print()
    answered = attack.statuses[202] > attack.statuses[503] and clients.bombs_refused > 0
    verdicts = [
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
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="soak-", dir=flags.folder) as folder,
        reservoir_server(Path(folder, "events.db"), *BOUNDS) as server,
    ):
        met = uvloop.run(soak(server, 60 * flags.minutes))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
