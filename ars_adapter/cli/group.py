"""The flags of `ars serve`."""

from pathlib import Path
from typing import Any

import click

from ars_adapter.cli import settings as options
from ars_adapter.cli.settings import flag, setting
from ars_adapter.cli.values import COUNT, DURATION

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _token(text: str) -> str:
    if text.lower() == "off":
        raise click.BadParameter("off would be the token itself; to have none, leave it out")
    return text


@click.command()
@options.data
@options.objects
@flag("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@flag("--port", type=click.IntRange(0, 65535), default=8471, show_default=True, help="0 is any.")
@flag("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@flag("--tls-key", type=_FILE, help="The certificate's private key.")
@flag(
    "--operate-token", type=_token, help="The bearer token for every tool. Prefer the environment."
)
@flag("--consume-token", type=_token, help="The bearer token for reading tools and /metrics.")
@flag(
    "--allowed-hosts",
    multiple=True,
    metavar="NAME,...",
    callback=lambda context, param, texts: " ".join(texts).replace(",", " ").split(),
    help="Names to answer to without tokens.",
)
@flag("--allow-unprotected", is_flag=True, help="Listen beyond loopback without tokens.")
@setting("--keep-alive", "keep_alive_seconds", DURATION, "75s", "Time that idle connections stay.")
@setting("--alarm-interval", "alarm_interval_seconds", DURATION, "5s", "Time between passes.")
@setting(
    "--verify-interval",
    "verify_interval_seconds",
    DURATION.or_off(),
    "7d",
    "Time between verifies.",
)
@setting("--max-accounts", "max_accounts", COUNT, "1000", "Make no more accounts than this.")
@setting("--max-open-accounts", "max_open_accounts", COUNT, "32", "Databases kept open.")
@options.store
def serve(**flags: Any) -> None:
    """Serve the tools over HTTP, and mirror every account in the data folder."""
    # Here, so that no other command waits for aiohttp to be imported.
    from ars_adapter.cli import server_process

    server_process.run(flags)
