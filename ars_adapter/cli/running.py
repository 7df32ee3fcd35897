"""The life of a process that serves accounts: it ends well only if everything is mirrored."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import uvloop

from ars_adapter.cli.settings import ArsCliSettings
from ars_adapter.server.accounts import Accounts
from reservoir.cli.kit.exits import EXIT_FAILED, CommandFailed
from reservoir.cli.kit.logs import log_to_stderr
from reservoir.cli.kit.stopping import StopRequest, exit_after

log = logging.getLogger(__name__)

# The last resort, for a disk that hangs. It counts from the mirror's latest progress.
_STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0

Serve = Callable[[Accounts, StopRequest], Awaitable[None]]


def run_accounts(settings: ArsCliSettings, serve: Serve, *, only: str | None = None) -> None:
    """`serve` enters the accounts, and leaves them once it has answered its last call."""
    log_to_stderr(settings.log_format, "ars_adapter", "reservoir")
    accounts = Accounts(settings.for_server(), only=only)
    uvloop.run(_until_stopped(accounts, serve))
    left = accounts.unmirrored()
    # A thread that still waits for the bucket would keep the process alive to no purpose: its
    # store is closed, and an alarm is safe to cut off at any point.
    exit_after(_STRAGGLER_SECONDS, EXIT_FAILED if left else 0)
    if left:
        raise CommandFailed(
            f"stopped, but not all is mirrored (accounts: {len(left)}). "
            f"Keep {accounts.settings.data}, and start again on it before any restore. "
            "For a fenced account, use `ars export-unmirrored`"
        )
    log.info("stopped")


async def _until_stopped(accounts: Accounts, serve: Serve) -> None:
    stop = StopRequest(_STOP_SECONDS, progressed_at=lambda: accounts.progressed_at)

    # At once, or calls that wait for news would hold up the listener's shutdown.
    async def pass_it_on() -> None:
        await stop.asked.wait()
        accounts.stop()

    passing_on = asyncio.create_task(pass_it_on())
    try:
        await serve(accounts, stop)
    finally:
        passing_on.cancel()
