"""Runs the HTTP server and the forwarders on one reservoir, reloads them, and stops them together.

A reload is all or nothing. It reads and checks everything, then stores the limits and streams in
one commit, which may still fail, and only then changes the server, in steps that cannot.
"""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, NoReturn, get_args

import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from reservoir import AsyncReservoir, ReservoirClosed
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.logs import log_to_stderr
from reservoir.cli.kit.reloading import Reloader, read_aside
from reservoir.cli.kit.stopping import STOP_SECONDS, StopRequest
from reservoir.cli.kit.terminal import counted
from reservoir.cli.served_streams import ServedStreams
from reservoir.cli.server_plan import Plan
from reservoir.cli.settings import CliSettings
from reservoir.http import Gate, Route, create_app
from reservoir.http.guard import Role
from reservoir.http.listening import Listener, serving

log = logging.getLogger("reservoir.serve")


def run(settings: CliSettings) -> None:
    # Settings are checked before the file is opened, so that a mistake leaves the file untouched.
    uvloop.run(_serve(Plan(settings)))


async def _serve(plan: Plan) -> None:
    settings = plan.settings
    await _try_listening(plan)

    log_to_stderr(settings.log_format, "reservoir")
    stop, reloader = StopRequest(STOP_SECONDS), Reloader("reservoir")
    tasks: dict[asyncio.Task[None], str] = {}

    def start(work: Coroutine[Any, Any, None], what: str) -> asyncio.Task[None]:
        tasks[task := asyncio.create_task(work)] = what
        # A server without a forwarder would look healthy until that stream was full.
        task.add_done_callback(lambda _: stop.ask(f"{what} has ended"))
        return task

    async with await AsyncReservoir.open(plan.path, **settings.ingress_keywords()) as buffer:
        streams = ServedStreams(buffer, plan)
        await streams.store(plan)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(streams.fleet)
        registry.register(reloader)
        pending = counted((await buffer.snapshot()).pending_rows, "event")

        async with _serving(settings, create_app(buffer, plan.http, registry=registry)) as listener:
            opened = "opened %s with %s pending; durability %s"
            log.info(opened, plan.path, pending, settings.durability)
            log.info("listening on %s", listener.url)
            streams.serve(listener.url)
            start(streams.fleet.wait(), "the forwarder")
            tending = start(streams.tend(), "the care of the streams")
            reloading = start(reloader.run(partial(_reload, listener, streams)), "reloading")
            await stop.asked.wait()
            # The forwarders and the server stop together: each may need most of the deadline.
            reloading.cancel()
            tending.cancel()
            streams.fleet.stop()
        await asyncio.wait(tasks)

    for task, what in tasks.items():
        if not task.cancelled() and (error := task.exception()):
            raise CommandFailed(f"{what} failed: {type(error).__name__}: {error}")
    log.info("stopped")


async def _reload(listener: Listener, streams: ServedStreams) -> None:
    plan = await read_aside(streams.plan.reread)
    tls = plan.settings.tls_cert, plan.settings.tls_key
    switch_over = await read_aside(partial(listener.prepare, plan.http, *tls))
    await streams.store(plan)
    switch_over()
    streams.serve(listener.url)


def _serving(settings: CliSettings, app: web.Application) -> AbstractAsyncContextManager[Listener]:
    return serving(app, settings.host, settings.port, settings.tls_cert, settings.tls_key)


async def _try_listening(plan: Plan) -> None:
    """Listens for a moment, to find a port in use or a bad certificate before the file is opened.

    Otherwise a second `serve` would change the first one's limits, and only then fail.
    """

    async def not_yet(*_: object) -> NoReturn:
        raise ReservoirClosed("the server is starting")

    routes = [Route("GET", f"/{role}", not_yet, role=role) for role in get_args(Role)]
    logging.disable()  # the real start gives the same warnings
    try:
        async with _serving(plan.settings, Gate(plan.http).app(routes)):
            pass
    finally:
        logging.disable(logging.NOTSET)
