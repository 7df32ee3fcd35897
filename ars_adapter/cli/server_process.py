"""Runs the HTTP server and the accounts' alarms, reloads the server, and stops them in order."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from prometheus_client import CollectorRegistry, ProcessCollector

from ars_adapter.cli.running import run_accounts
from ars_adapter.cli.settings import ArsAccessSection, ArsCliSettings
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.http import create_app
from reservoir.cli.kit.reloading import Reloader, read_aside
from reservoir.cli.kit.stopping import StopRequest
from reservoir.http import Access
from reservoir.http.listening import Listener, serving

log = logging.getLogger(__name__)


def run(settings: ArsCliSettings) -> None:
    run_accounts(settings, partial(_serve, settings))


async def _serve(settings: ArsCliSettings, accounts: Accounts, stop: StopRequest) -> None:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(reloader := Reloader("ars"))
    access = _access(settings)
    app = create_app(accounts, access, registry, keep_alive_seconds=settings.keep_alive)
    address = {name: getattr(settings, name) for name in ("host", "port", "tls_cert", "tls_key")}
    # The server stops before the accounts, so that they mirror every write that it answered.
    async with accounts, serving(app, **address) as listener:
        log.info("accounts in %s: %d", accounts.settings.data, len(accounts.tenants))
        log.info("listening on %s", listener.url)
        reloading = asyncio.create_task(reloader.run(partial(_reload, listener, settings)))
        await stop.asked.wait()
        reloading.cancel()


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
