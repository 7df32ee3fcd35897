"""The list of `reservoir`'s commands, and the flags of `serve`."""

import click

from reservoir.cli.append import append
from reservoir.cli.dead_letters import dead_letters
from reservoir.cli.events import events
from reservoir.cli.kit.flags import CONTEXT_SETTINGS
from reservoir.cli.kit.imports import lasting_imports
from reservoir.cli.maintenance import backup, check, prune
from reservoir.cli.salvage import salvage
from reservoir.cli.settings import CliSettings
from reservoir.cli.sources import ReservoirCommand
from reservoir.cli.status import status
from reservoir.cli.steering import limits, pause, resume
from reservoir.cli.streams import streams
from reservoir.cli.work import work


@click.command(cls=ReservoirCommand, sections=CliSettings.__bases__)
def serve(settings: CliSettings) -> None:
    """Take events over HTTP, for consumers or to forward."""
    # Imported here, so that no other command waits for aiohttp.
    with lasting_imports():
        from reservoir.cli import server_process

    server_process.run(settings)


@click.group(
    "reservoir",
    commands=[
        *(serve, work, status, streams, append, events, dead_letters, limits, pause, resume),
        *(prune, check, backup, salvage),
    ],
    context_settings=CONTEXT_SETTINGS,
)
@click.version_option(package_name="ingress-reservoir")
def commands() -> None:
    """A durable, bounded event buffer on local disk.

    A flag beats RESERVOIR_* in the environment, which beats the --config file.
    """
