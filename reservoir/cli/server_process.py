"""Runs the HTTP server and the forwarder on one reservoir, and stops them together."""

import asyncio
import logging
import os
import signal
import threading
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, get_args

import click
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from reservoir import AsyncReservoir, ReservoirClosed
from reservoir.cli.kit.terminal import EXIT_FAILED, Failure, counted, log_to_stderr
from reservoir.cli.opening import database_path, ingress_keywords
from reservoir.cli.settings import (
    AccessSection,
    ForwardSection,
    HttpSection,
    HttpSinkSection,
    Settings,
)
from reservoir.forward import Forwarder, ForwarderCollector, HttpSink, NatsSink
from reservoir.http import Gate, HttpSettings, Route, create_app, listen
from reservoir.http.guard import Role

log = logging.getLogger("reservoir.serve")

STOP_SECONDS = 9.5


def run(settings: Settings) -> None:
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    # Before the file is opened, so that a mistake in these neither creates nor changes it.
    http = settings.build(HttpSection, access=settings.build(AccessSection))
    sink, forwarding = _sink(settings), settings.build(ForwardSection)
    path, stored = database_path(settings), ingress_keywords(settings)
    await _try_listening(settings, http)

    log_to_stderr()
    stop = _Stop()
    buffer = await AsyncReservoir.open(path, **stored)
    delivery: asyncio.Task[None] | None = None
    try:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if forwarder := sink and Forwarder(buffer, sink, forwarding):
            registry.register(ForwarderCollector(forwarder))
        pending = counted((await buffer.snapshot()).pending_rows, "event")

        async with _listen(settings, create_app(buffer, http, registry=registry)) as url:
            log.info("opened %s with %s pending; durability %s", path, pending, settings.durability)
            log.info("listening on %s", url)
            if forwarder:
                delivery = asyncio.create_task(forwarder.run())
                # Admitting on without it would look healthy until the reservoir was full.
                delivery.add_done_callback(lambda _: stop.ask("the forwarder has ended"))
            await stop.asked.wait()
            if forwarder:
                # Now, so that it winds down while the server does: each may need most of the time.
                forwarder.stop()
        if delivery:
            await asyncio.wait([delivery])
    finally:
        await buffer.close()

    if delivery and (error := delivery.exception()):
        raise Failure(f"the forwarder failed: {type(error).__name__}: {error}")
    log.info("stopped")


def _listen(settings: Settings, app: web.Application) -> AbstractAsyncContextManager[str]:
    cert, key = settings.tls_cert, settings.tls_key
    return listen(app, host=settings.host, port=settings.port, tls_cert=cert, tls_key=key)


async def _try_listening(settings: Settings, http: HttpSettings) -> None:
    """Or a second `serve` would change the first one's limits, and then find its port taken."""

    async def not_yet(*_: object) -> NoReturn:
        raise ReservoirClosed("the server is starting")

    routes = [Route("GET", f"/{role}", not_yet, role=role) for role in get_args(Role)]
    async with _listen(settings, Gate(http).app(routes)):
        pass


def _sink(settings: Settings) -> HttpSink | NatsSink | None:
    for_http = settings.named(HttpSinkSection)
    if settings.forward_to is None:
        idle = settings.named(ForwardSection) + for_http
        if idle and "forward_to" not in settings.model_fields_set:
            raise click.UsageError(f"{idle[0]} needs forward_to")
        return None

    scheme = settings.forward_to.partition("://")[0].lower()
    if scheme in ("http", "https"):
        sink: HttpSink = settings.build(HttpSinkSection, url=settings.forward_to)
        return sink
    if scheme not in ("nats", "tls"):
        raise click.UsageError("forward_to must begin with http://, https://, nats:// or tls://")
    if for_http:
        raise click.UsageError(f"{for_http[0]} is for HTTP, but forward_to names NATS")
    return NatsSink(settings.forward_to)


class _Stop:
    """The request to stop, by SIGTERM, SIGINT or `ask`, and the deadline that it starts."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.ask, number.name)

    def ask(self, why: str) -> None:
        # A second signal does not hurry it: make and its like pass on what the group also gets.
        if not self.asked.is_set():
            log.info("stopping: %s", why)
            self.asked.set()
            deadline = threading.Timer(STOP_SECONDS, _give_up)
            deadline.daemon = True
            deadline.start()


def _give_up() -> None:
    # As safe as a kill: nothing is accepted before it is committed, and claims are leases.
    log.error("could not stop within %g s; exiting with every accepted event kept", STOP_SECONDS)
    os._exit(EXIT_FAILED)
