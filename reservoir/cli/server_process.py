"""Runs the HTTP server and the forwarder on one reservoir, and stops them together."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, get_args

import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from reservoir import AsyncReservoir, ReservoirClosed
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.stopping import StopRequest
from reservoir.cli.kit.terminal import counted, log_to_stderr
from reservoir.cli.served_streams import ServedStreams
from reservoir.cli.settings import AccessSection, CliSettings, HttpSection
from reservoir.forward import ForwarderCollector
from reservoir.http import Gate, HttpSettings, Route, create_app, listen
from reservoir.http.guard import Role

log = logging.getLogger("reservoir.serve")

STOP_SECONDS = 9.5


def run(settings: CliSettings) -> None:
    uvloop.run(_serve(settings))


async def _serve(settings: CliSettings) -> None:
    # Settings are checked before the file is opened, so that a mistake leaves the file untouched.
    streams = ServedStreams(settings)
    http = settings.build(HttpSection, access=settings.build(AccessSection), doors=streams.doors)
    path, stored = settings.path(), settings.ingress_keywords()
    await _try_listening(settings, http)

    log_to_stderr("reservoir")
    stop = StopRequest(STOP_SECONDS)
    tasks: dict[asyncio.Task[None], str] = {}

    def start(work: Coroutine[Any, Any, None], what: str) -> asyncio.Task[None]:
        tasks[task := asyncio.create_task(work)] = what
        # A server without a forwarder would look healthy until that stream was full.
        task.add_done_callback(lambda _: stop.ask(f"{what} has ended"))
        return task

    async with await AsyncReservoir.open(path, **stored) as buffer:
        await streams.declare(buffer)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if forwarders := streams.forwarders(buffer):
            registry.register(ForwarderCollector(*forwarders))
        pending = counted((await buffer.snapshot()).pending_rows, "event")

        async with _listen(settings, create_app(buffer, http, registry=registry)) as url:
            log.info("opened %s with %s pending; durability %s", path, pending, settings.durability)
            log.info("listening on %s", url)
            streams.announce_doors(url)
            tending = start(streams.tend(buffer), "the care of the streams")
            for forwarder in forwarders:
                start(forwarder.run(), "the forwarder")
            await stop.asked.wait()
            # The forwarders and the server stop together: each may need most of the deadline.
            tending.cancel()
            for forwarder in forwarders:
                forwarder.stop()
        await asyncio.wait(tasks)

    for task, what in tasks.items():
        if not task.cancelled() and (error := task.exception()):
            raise CommandFailed(f"{what} failed: {type(error).__name__}: {error}")
    log.info("stopped")


def _listen(settings: CliSettings, app: web.Application) -> AbstractAsyncContextManager[str]:
    cert, key = settings.tls_cert, settings.tls_key
    return listen(app, host=settings.host, port=settings.port, tls_cert=cert, tls_key=key)


async def _try_listening(settings: CliSettings, http: HttpSettings) -> None:
    """Listens for a moment, to find a port in use or a bad certificate before the file is opened.

    Otherwise a second `serve` would change the first one's limits, and only then fail.
    """

    async def not_yet(*_: object) -> NoReturn:
        raise ReservoirClosed("the server is starting")

    routes = [Route("GET", f"/{role}", not_yet, role=role) for role in get_args(Role)]
    async with _listen(settings, Gate(http).app(routes)):
        pass
