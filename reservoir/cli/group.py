"""`reservoir serve`: its flags. The server itself is in `service`."""

import click

from reservoir.cli.opening import INGRESS_SECTIONS, Command
from reservoir.cli.settings import (
    AccessSection,
    DownstreamSection,
    ForwardSection,
    HttpSection,
    HttpSinkSection,
    ListenSection,
    Settings,
)


@click.command(
    cls=Command,
    sections=(
        ListenSection,
        *INGRESS_SECTIONS,
        AccessSection,
        HttpSection,
        DownstreamSection,
        ForwardSection,
        HttpSinkSection,
    ),
)
def serve(settings: Settings) -> None:
    """Take events over HTTP, for consumers or to forward."""
    # Imported here, so that no other command waits for aiohttp.
    from reservoir.cli import server_process

    server_process.run(settings)
