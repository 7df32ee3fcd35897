"""The life of a server's process."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Mapping
from typing import Any

import uvloop
from prometheus_client import CollectorRegistry, ProcessCollector

from ars_adapter.cli.settings import built, server_settings
from ars_adapter.cli.terminal import log_to_stderr
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.http import create_app
from reservoir.http import Access, listen

log = logging.getLogger(__name__)

_STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0


def run(flags: Mapping[str, Any]) -> None:
    log_to_stderr("ars_adapter", "reservoir")
    uvloop.run(_serve(flags))
    # A thread that still waits for the bucket would keep the process alive, for nothing: its
    # store is closed, and a pass is safe to cut off at any point.
    _exit_after(_STRAGGLER_SECONDS, 0)


async def _serve(flags: Mapping[str, Any]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    accounts = Accounts(server_settings(flags))
    access, keep_alive_seconds = built(Access, flags), flags["keep_alive_seconds"]
    app = create_app(accounts, access, registry, keep_alive_seconds=keep_alive_seconds)
    address = {name: flags[name] for name in ("host", "port", "tls_cert", "tls_key")}
    # The server stops first, so that the last pass finds every write that was answered.
    async with accounts, listen(app, **address) as url:
        log.info("accounts in %s: %d", accounts.settings.data, len(accounts.tenants))
        log.info("listening on %s", url)
        await stop.wait()
        log.info("stopping")
        _exit_after(_STOP_SECONDS, 1, "could not stop in time; every accepted write is kept")
    log.info("stopped")


def _exit_after(seconds: float, status: int, error: str | None = None) -> None:
    def give_up() -> None:
        if error:
            log.error(error)
        os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
