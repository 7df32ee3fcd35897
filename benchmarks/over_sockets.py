"""Work that crosses loopback: HTTP in, and forwarding out."""

import asyncio
import re
import time

import aiohttp
import uvloop
from xxhash import xxh3_64_intdigest

from benchmarks import github, wrk
from benchmarks.measuring import BATCH, Result, Trial, fill, require
from benchmarks.processes import Server, idle_server, reservoir_server
from benchmarks.queues import bodies_in
from benchmarks.streams import idle_settings
from reservoir import AsyncReservoir, Reservoir
from reservoir.forward import Forwarder, ForwardSettings, HttpSink

# Enough to keep the writer busy. 64 batches of 9 KB events would pass the cap on bytes in flight.
BATCH_CONNECTIONS = 4


def http_events(trial: Trial) -> Result:
    with reservoir_server(trial.path) as server:
        load = wrk.run(trial, server, "POST /v1/events")
    return _verified(trial, load)


def http_beside_forwarders(trial: Trial) -> Result:
    with (
        idle_server() as sink,
        reservoir_server(trial.path, "--config", idle_settings(trial.folder, sink.url)) as server,
    ):
        server.wait_until_at_rest()
        load = wrk.run(trial, server, "POST /v1/events")
    return _verified(trial, load)


def http_door(trial: Trial) -> Result:
    (settings := trial.folder / "door.toml").write_text(f"[streams.hooks]\n{github.DOOR}")
    with reservoir_server(trial.path, "--config", settings) as server:
        load = wrk.run(trial, server, "POST /in/hooks", lambda body: github.headers(body, wrk.GUID))
        duplicates = re.findall(r"(?m)^\w+_events_duplicate_total\S* (.+)", server.read("/metrics"))
    require(set(map(float, duplicates)) == {0}, "no request was a duplicate")
    with Reservoir.open(trial.path) as buffer:
        trial.require_stored(bodies_in(buffer.stream("hooks")), load.answered, load.in_flight)
        totals = buffer.snapshot()
        require(totals.key_rows == totals.pending_rows, "each event has a key of its own")
    return load.result


def http_batches(trial: Trial) -> Result:
    trial = trial.in_batches()
    with reservoir_server(trial.path, "--max-pending-bytes", "16GiB") as server:
        load = wrk.run(
            trial, server, "POST /v1/events/batch", connections=BATCH_CONNECTIONS, batch=BATCH
        )
    return _verified(trial, load)


def http_storing_nothing(trial: Trial) -> Result:
    with idle_server() as server:
        load = wrk.run(trial, server, "POST /v1/events")
        require(server.get("/healthz")["events"] >= load.answered, "every request was read")
    return load.result


def forwarder(trial: Trial) -> Result:
    backlog = _events_to_forward(trial)
    with Reservoir.open(trial.path) as filling:
        fill(filling, trial.bodies, backlog)

    async def forward(url: str) -> float:
        async with await AsyncReservoir.open(trial.path) as buffer:
            sender = Forwarder(buffer, HttpSink(url))
            started, running = time.perf_counter(), asyncio.create_task(sender.run())
            # A snapshot at every look would cost time that the bare client does not pay.
            while sender._report.delivered < backlog or (await buffer.snapshot()).pending_rows:
                await asyncio.sleep(0.005)
            seconds = time.perf_counter() - started
            sender.stop()
            await running
            return seconds

    with idle_server() as server:
        seconds = uvloop.run(forward(f"{server.url}/checked"))
        return _delivered(server, trial, seconds)


def bare_client(trial: Trial) -> Result:
    left = iter(trial.first(_events_to_forward(trial)))

    async def post(session: aiohttp.ClientSession, url: str) -> None:
        for body in left:
            async with session.post(url, data=body) as reply:
                await reply.read()

    async def run(url: str) -> float:
        async with aiohttp.ClientSession() as session:
            started = time.perf_counter()
            await asyncio.gather(*(post(session, url) for _ in range(ForwardSettings.concurrency)))
            return time.perf_counter() - started

    with idle_server() as server:
        return _delivered(server, trial, uvloop.run(run(f"{server.url}/checked")))


def _events_to_forward(trial: Trial) -> int:
    return round(8_000 * trial.seconds)


def _delivered(server: Server, trial: Trial, seconds: float) -> Result:
    events = _events_to_forward(trial)
    expected = {"events": events, "checksum": sum(map(xxh3_64_intdigest, trial.first(events)))}
    require(server.get("/healthz") == expected, "each event arrived whole, and once")
    return Result(events / seconds)


def _verified(trial: Trial, load: wrk.Load) -> Result:
    with Reservoir.open(trial.path) as buffer:
        trial.require_stored(bodies_in(buffer), load.answered, load.in_flight)
    return load.result
