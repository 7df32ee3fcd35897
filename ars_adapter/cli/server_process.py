"""Runs the HTTP server and the accounts' alarms, reloads the server, and stops them in order."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import uvloop
from prometheus_client import CollectorRegistry, ProcessCollector

from ars_adapter.cli.settings import ArsAccessSection, ArsCliSettings
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.http import create_app
from reservoir.cli.kit.logs import log_to_stderr
from reservoir.cli.kit.reloading import Reloader, read_aside
from reservoir.cli.kit.stopping import StopRequest, exit_after
from reservoir.http import Access
from reservoir.http.listening import Listener, serving

log = logging.getLogger(__name__)

_STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0


def run(settings: ArsCliSettings) -> None:
    log_to_stderr(settings.log_format, "ars_adapter", "reservoir")
    uvloop.run(_serve(settings))
    # A thread that still waits for the bucket would keep the process alive to no purpose: its
    # store is closed, and an alarm is safe to cut off at any point.
    exit_after(_STRAGGLER_SECONDS, 0)


async def _serve(settings: ArsCliSettings) -> None:
    stop = StopRequest(_STOP_SECONDS)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(reloader := Reloader("ars"))
    accounts, access = Accounts(settings.for_server()), _access(settings)
    app = create_app(accounts, access, registry, keep_alive_seconds=settings.keep_alive)
    address = {name: getattr(settings, name) for name in ("host", "port", "tls_cert", "tls_key")}
    # The server stops before the accounts, so that their last alarm mirrors every answered write.
    async with accounts, serving(app, **address) as listener:
        log.info("accounts in %s: %d", accounts.settings.data, len(accounts.tenants))
        log.info("listening on %s", listener.url)
        reloading = asyncio.create_task(reloader.run(partial(_reload, listener, settings)))
        await stop.asked.wait()
        reloading.cancel()
    log.info("stopped")


async def _reload(listener: Listener, settings: ArsCliSettings) -> None:
    """Flags and the environment cannot have changed, so only the files that they name are read."""

    def prepare() -> Callable[[], None]:
        http = replace(listener.settings, access=_access(settings))
        return listener.prepare(http, settings.tls_cert, settings.tls_key)

    switch_over = await read_aside(prepare)
    switch_over()


def _access(settings: ArsCliSettings) -> Access:
    access: Access = settings.with_files_read().build(ArsAccessSection)
    return access
