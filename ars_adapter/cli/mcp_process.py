"""Runs one account's alarm beside an MCP server on standard input and output."""

import logging
from functools import partial

import uvloop

from ars_adapter.cli.settings import ArsCliSettings
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.calls import max_request_bytes
from ars_adapter.server.mcp import require_sdk
from reservoir.cli.kit.exits import EXIT_FAILED, CommandFailed
from reservoir.cli.kit.logs import log_to_stderr
from reservoir.cli.kit.stopping import StopRequest, exit_after

log = logging.getLogger(__name__)

_STOP_SECONDS = 20.0
_STRAGGLER_SECONDS = 1.0


def run(settings: ArsCliSettings) -> None:
    require_sdk()
    log_to_stderr(settings.log_format, "ars_adapter", "reservoir")
    accounts = Accounts(settings.for_server(), only=settings.account)
    uvloop.run(_serve(accounts, settings.account))
    left = accounts.unmirrored()
    # A thread that still waits for the bucket would keep the process alive to no purpose.
    exit_after(_STRAGGLER_SECONDS, EXIT_FAILED if left else 0)
    if left:
        raise CommandFailed("some changes are not mirrored; keep the database, and start again")


async def _serve(accounts: Accounts, account: str) -> None:
    from ars_adapter.server.mcp import stdio, tools

    stop = StopRequest(_STOP_SECONDS)

    def no_more_calls() -> None:
        stop.ask("the input has ended")
        accounts.stop()

    server = tools.server_for(partial(accounts.call, account), may_write=True)
    # The server stops before the account, so that its last alarm mirrors every write.
    async with accounts:
        log.info("serving account %s on standard input and output", account)
        max_bytes = max_request_bytes(accounts.settings.store)
        await stdio.serve(server, max_bytes, stop.asked, no_more_calls)
    log.info("stopped")
