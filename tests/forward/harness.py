"""A real downstream on loopback, and a forwarder that runs for the length of a block."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry

from reservoir.forward import Forwarder, ForwarderCollector, ForwardSettings
from tests.support import free_port

SECRET = "whsec_c2lnbmluZy1rZXktZm9yLXRoZS10ZXN0cw=="
QUICK = {"backoff_seconds": 0.005, "max_backoff_seconds": 0.05, "suspect_seconds": 0.1}


class Request(NamedTuple):
    body: bytes
    headers: object
    path: str


class Downstream:
    """`answer(request)` gives a status or a response. `taken` has the requests that got a 2xx."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/hook"
        self.answer = lambda request: 200
        self.seen, self.taken = [], []
        self.raw = self._runner = None

    @property
    def bodies(self):
        return [request.body for request in self.taken]

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True, auto_decompress=False)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    async def _handle(self, raw):
        request = Request(await raw.read(), raw.headers, raw.path_qs)
        self.seen.append(request)
        self.raw = raw
        answer = self.answer(request)
        answer = await answer if inspect.isawaitable(answer) else answer
        response = web.Response(status=answer) if isinstance(answer, int) else answer
        if response.status < 300:
            self.taken.append(request)
        return response


@asynccontextmanager
async def forwarding(buffer, sink, **settings):
    forwarder = Forwarder(buffer, sink, ForwardSettings(**QUICK | settings))
    running = asyncio.create_task(forwarder.run())
    try:
        yield forwarder
    finally:
        forwarder.stop()
        await asyncio.wait_for(running, 10)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while True:
            met = condition()
            if await met if inspect.isawaitable(met) else met:
                return
            await asyncio.sleep(0.005)


async def until_figure(buffer, name, value):
    async def reached():
        return getattr(await buffer.snapshot(), name) == value

    await until(reached)


async def drain(buffer, sink, **settings):
    async with forwarding(buffer, sink, **settings) as forwarder:
        await until_figure(buffer, "pending_rows", 0)
    return forwarder


async def dead_letters(buffer):
    return {event.body: event.error for event in await buffer.events(state="dead_letter")}


def registry_of(forwarder):
    registry = CollectorRegistry()
    registry.register(ForwarderCollector(forwarder))
    return registry


def metric(forwarder, name, **labels):
    return registry_of(forwarder).get_sample_value(f"reservoir_forward_{name}", labels)


def numbered(count, start=0):
    return [b"%d" % n for n in range(start, start + count)]
