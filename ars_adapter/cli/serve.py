"""`ars serve`: its flags, and the life of the process."""

import asyncio
import logging
import os
import signal
import threading
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ars_adapter.cli import options
from ars_adapter.cli.options import flag
from ars_adapter.cli.terminal import log_to_stderr
from ars_adapter.cli.values import COUNT, DURATION, SIZE
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.settings import ServerSettings
from ars_adapter.settings import ArsSettings, ResidentWindow
from reservoir import Limits

log = logging.getLogger(__name__)

STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _setting(name: str, keyword: str, kind: Any, default: str, help: str) -> Any:
    """`keyword` is the field that it sets. Left out, it passes nothing, so a default has one home."""
    return flag(name, keyword, type=kind, help=f"{help}  [default: {default}]")


@click.command()
@options.data
@options.objects
@flag("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@flag("--port", type=click.IntRange(0, 65535), default=8471, show_default=True, help="0 is any.")
@flag("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@flag("--tls-key", type=_FILE, help="The certificate's private key.")
@flag("--operate-token", help="The bearer token for every tool. Prefer the environment.")
@flag("--consume-token", help="The bearer token for reading tools and /metrics.")
@flag("--allowed-hosts", default="", metavar="NAME,...", help="Names to answer to without tokens.")
@flag("--allow-unprotected", is_flag=True, help="Listen beyond loopback without tokens.")
@_setting("--alarm-interval", "alarm_interval_seconds", DURATION, "5s", "Time between passes.")
@_setting("--verify-interval", "verify_interval_seconds", DURATION, "7d", "Time between verifies.")
@flag("--no-verify", is_flag=True, help="Leave it to `ars verify`.")
@_setting("--snapshot-interval", "snapshot_interval_seconds", DURATION, "1d", "Between snapshots.")
@_setting(
    "--collection-grace", "collection_grace_seconds", DURATION, "1d", "Superseded objects stay."
)
@_setting("--resident-rows", "max_rows", COUNT, "100000", "Rotate a table past this many rows.")
@_setting("--resident-bytes", "max_bytes", SIZE, "50MB", "Rotate a table past this size.")
@_setting("--resident-age", "max_age_seconds", DURATION, "30d", "Rotate rows past this age.")
@_setting(
    "--session-timeout", "session_timeout_seconds", DURATION, "15m", "A silent session is lost."
)
@_setting("--lease-ttl", "lease_ttl_seconds", DURATION, "15m", "For a claim that names none.")
@_setting("--run-timeout", "run_timeout_seconds", DURATION, "7d", "An abandoned run is lost.")
@_setting("--max-body-bytes", "max_body_bytes", SIZE, "32MiB", "One prompt, result or value.")
@_setting("--max-pending-rows", "max_pending_rows", COUNT, "1000000", "Unmirrored changes.")
@_setting("--max-pending-bytes", "max_pending_bytes", SIZE, "1GiB", "Their size.")
@_setting("--reserve-bytes", "reserve_bytes", SIZE, "128MiB", "Refuse at this much free disk.")
@_setting("--max-accounts", "max_accounts", COUNT, "1000", "Make no more accounts than this.")
@_setting("--max-open-accounts", "max_open_accounts", COUNT, "32", "Databases kept open.")
def serve(**flags: Any) -> None:
    """Serve the tools over HTTP, and mirror every account in the data folder."""
    # Imported here, so that no other command waits for it.
    import uvloop

    given = {name: value for name, value in flags.items() if value is not None}
    if flags["no_verify"]:
        given["verify_interval_seconds"] = None
    settings = _built(
        ServerSettings,
        given,
        retention=_built(ResidentWindow, given),
        store=_built(ArsSettings, given),
        limits=_built(Limits, given),
    )
    log_to_stderr("ars_adapter", "reservoir")
    uvloop.run(_serve(settings, flags))
    # A thread that still waits for the bucket would keep the process alive, for nothing: its
    # store is closed, and a pass is safe to cut off at any point.
    _exit_after(_STRAGGLER_SECONDS, 0)


def _built(target: Any, given: dict[str, Any], **others: Any) -> Any:
    named = {field.name: given[field.name] for field in fields(target) if field.name in given}
    return target(**named, **others)


async def _serve(settings: ServerSettings, flags: dict[str, Any]) -> None:
    from prometheus_client import CollectorRegistry, ProcessCollector

    from ars_adapter.http import create_app
    from reservoir.http import Access, listen

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    access = _built(Access, flags | {"allowed_hosts": flags["allowed_hosts"].replace(",", " ").split()})
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    accounts = Accounts(settings)
    address = {name: flags[name] for name in ("host", "port", "tls_cert", "tls_key")}
    # The server stops first, so that the last pass finds every write that was answered.
    async with accounts, listen(create_app(accounts, access, registry), **address) as url:
        log.info("accounts in %s: %d", settings.data, len(accounts.tenants))
        log.info("listening on %s", url)
        await stop.wait()
        log.info("stopping")
        _exit_after(STOP_SECONDS, 1, "could not stop in time; every accepted write is kept")
    log.info("stopped")


def _exit_after(seconds: float, status: int, error: str | None = None) -> None:
    def give_up() -> None:
        if error:
            log.error(error)
        os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
