"""Runs the HTTP server and the accounts' alarms, and stops them in order."""

import logging

import uvloop
from prometheus_client import CollectorRegistry, ProcessCollector

from ars_adapter.cli.settings import ArsAccessSection, ArsCliSettings
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.http import create_app
from reservoir.cli.kit.stopping import StopRequest, exit_after
from reservoir.cli.kit.terminal import log_to_stderr
from reservoir.http import listen

log = logging.getLogger(__name__)

_STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0


def run(settings: ArsCliSettings) -> None:
    log_to_stderr("ars_adapter", "reservoir")
    uvloop.run(_serve(settings))
    # A thread that still waits for the bucket would keep the process alive to no purpose: its
    # store is closed, and an alarm is safe to cut off at any point.
    exit_after(_STRAGGLER_SECONDS, 0)


async def _serve(settings: ArsCliSettings) -> None:
    stop = StopRequest(_STOP_SECONDS)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    accounts, access = Accounts(settings.for_server()), settings.build(ArsAccessSection)
    app = create_app(accounts, access, registry, keep_alive_seconds=settings.keep_alive)
    address = {name: getattr(settings, name) for name in ("host", "port", "tls_cert", "tls_key")}
    # The server stops before the accounts, so that their last alarm mirrors every answered write.
    async with accounts, listen(app, **address) as url:
        log.info("accounts in %s: %d", accounts.settings.data, len(accounts.tenants))
        log.info("listening on %s", url)
        await stop.asked.wait()
    log.info("stopped")
