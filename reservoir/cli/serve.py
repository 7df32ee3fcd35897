"""`reservoir serve`: its flags and its log. The server itself is in `service`."""

import logging
import time

import click

from reservoir.cli.command import INGRESS_SECTIONS, Command
from reservoir.cli.settings import (
    AccessSection,
    DownstreamSection,
    ForwardSection,
    HttpSection,
    HttpSinkSection,
    ListenSection,
    Settings,
)
from reservoir.cli.terminal import printable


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
    """Take events over HTTP, and hand them to consumers or forward them."""
    # Imported here, so that no other command waits for aiohttp.
    from reservoir.cli import service

    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("reservoir").setLevel(logging.INFO)
    service.run(settings)


class _LogFormat(logging.Formatter):
    """A message may quote a client or a downstream, which must not be able to forge a line."""

    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")
