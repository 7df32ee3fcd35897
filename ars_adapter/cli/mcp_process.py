"""Runs one account's alarm beside an MCP server on standard input and output."""

import logging
from functools import partial

from ars_adapter.cli.running import run_accounts
from ars_adapter.cli.settings import ArsCliSettings
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.calls import max_request_bytes
from ars_adapter.server.mcp import require_sdk
from reservoir.cli.kit.imports import lasting_imports
from reservoir.cli.kit.standard_streams import required_output
from reservoir.cli.kit.stopping import StopRequest

log = logging.getLogger(__name__)


def run(settings: ArsCliSettings) -> None:
    required_output()
    with lasting_imports():
        require_sdk()
    run_accounts(settings, partial(_serve, settings.account), only=settings.account)


async def _serve(account: str, accounts: Accounts, stop: StopRequest) -> None:
    from ars_adapter.server.mcp import stdio, tools

    no_more_calls = partial(stop.ask, "the input has ended")
    server = tools.server_for(partial(accounts.call, account), may_write=True)
    # The server stops before the account, so that every write is mirrored.
    async with accounts:
        log.info("serving account %s on standard input and output", account)
        max_bytes = max_request_bytes(accounts.settings.store)
        await stdio.serve(server, max_bytes, stop.asked, no_more_calls)
        stop.ask("the client has gone")
