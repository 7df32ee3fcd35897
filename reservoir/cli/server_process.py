"""Runs the HTTP server and the forwarder on one reservoir, and stops them together."""

import asyncio
import logging
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, get_args

import click
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from reservoir import AsyncReservoir, ReservoirClosed
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.stopping import StopRequest
from reservoir.cli.kit.terminal import counted, log_to_stderr
from reservoir.cli.settings import (
    AccessSection,
    CliSettings,
    DownstreamSection,
    ForwardSection,
    HttpSection,
    HttpSinkSection,
)
from reservoir.forward import Forwarder, ForwarderCollector, HttpSink, NatsSink
from reservoir.http import Gate, HttpSettings, Route, create_app, listen
from reservoir.http.guard import Role

log = logging.getLogger("reservoir.serve")

STOP_SECONDS = 9.5


def run(settings: CliSettings) -> None:
    uvloop.run(_serve(settings))


async def _serve(settings: CliSettings) -> None:
    # Settings are checked before the file is opened, so that a mistake leaves the file untouched.
    http = settings.build(HttpSection, access=settings.build(AccessSection))
    sink, forwarding = _sink(settings), settings.build(ForwardSection)
    path, stored = settings.path(), settings.ingress_keywords()
    await _try_listening(settings, http)

    log_to_stderr("reservoir")
    stop = StopRequest(STOP_SECONDS)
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
                # A server without its forwarder would look healthy until the reservoir was full.
                delivery.add_done_callback(lambda _: stop.ask("the forwarder has ended"))
            await stop.asked.wait()
            if forwarder:
                # The forwarder and the server stop together: each may need most of the deadline.
                forwarder.stop()
        if delivery:
            await asyncio.wait([delivery])
    finally:
        await buffer.close()

    if delivery and (error := delivery.exception()):
        raise CommandFailed(f"the forwarder failed: {type(error).__name__}: {error}")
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


def _sink(settings: CliSettings) -> HttpSink | NatsSink | None:
    for_http = settings.named(HttpSinkSection)
    if settings.forward_to is None:
        idle = settings.named(ForwardSection) + for_http
        if idle and "forward_to" not in settings.named(DownstreamSection):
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
