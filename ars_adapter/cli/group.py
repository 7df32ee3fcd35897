"""The list of `ars`'s commands, and the two that serve."""

import click

from ars_adapter.cli.account_commands import board_export, import_legacy, snapshot
from ars_adapter.cli.recovery_commands import (
    accounts,
    export_unmirrored,
    hand_over,
    restore,
    verify,
)
from ars_adapter.cli.settings import MCP_SECTIONS, SERVE_SECTIONS, ArsCliSettings, ArsCommand
from reservoir.cli.kit.flags import CONTEXT_SETTINGS
from reservoir.cli.kit.imports import lasting_imports


@click.command(cls=ArsCommand, sections=SERVE_SECTIONS)
def serve(settings: ArsCliSettings) -> None:
    """Serve the tools over HTTP, and mirror every account in the data folder."""
    # Imported here, so that no other command waits for aiohttp.
    with lasting_imports():
        from ars_adapter.cli import server_process

    server_process.run(settings)


@click.command(cls=ArsCommand, sections=MCP_SECTIONS)
def mcp(settings: ArsCliSettings) -> None:
    """Serve one account's tools to an MCP client, on standard input and output.

    It runs the account's alarm, so beside a server give it the server's settings.
    """
    from ars_adapter.cli import mcp_process

    mcp_process.run(settings)


@click.group(
    "ars",
    commands=[
        serve,
        mcp,
        accounts,
        hand_over,
        restore,
        verify,
        snapshot,
        export_unmirrored,
        import_legacy,
        board_export,
    ],
    context_settings=CONTEXT_SETTINGS,
)
@click.version_option(package_name="ingress-reservoir")
def commands() -> None:
    """A store for a service that coordinates agents, mirrored to a directory or a bucket.

    Each flag may also be set in the environment: --data is ARS_DATA.
    """
