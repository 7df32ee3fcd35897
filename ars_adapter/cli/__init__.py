"""The `ars` command."""

from typing import NoReturn

import click

from ars_adapter.cli.account_commands import board_export, import_legacy, restore, snapshot, verify
from ars_adapter.cli.group import serve
from ars_adapter.cli.settings import check_environment
from ars_adapter.cli.terminal import run
from reservoir.cli.kit.environment import refuse_lost_flags

__all__ = ["main"]


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command:
            refuse_lost_flags(command, ctx, arguments)
        return name, command, arguments


@click.group(
    cls=_Commands,
    commands=[serve, restore, verify, snapshot, import_legacy, board_export],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ingress-reservoir")
def _commands() -> None:
    """A store for a service that coordinates agents, mirrored to a directory or a bucket.

    Each flag may also be set in the environment: --data is ARS_DATA.
    """
    check_environment(_commands)


def main(arguments: list[str] | None = None) -> NoReturn:
    run(_commands, "ars", arguments)
