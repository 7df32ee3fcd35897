"""`reservoir status`: the snapshot, for a person or a script."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress

import click

from reservoir import Reservoir, Snapshot, Stream, StreamSnapshot
from reservoir.cli.settings import STREAM, CliSettings
from reservoir.cli.sources import ReservoirCommand

WATCH_INTERVAL_SECONDS = 1.0


@click.command(cls=ReservoirCommand)
@click.option("--stream", "name", type=STREAM.parse, metavar="NAME", help="Only this stream.")
@click.option("--json", "as_json", is_flag=True, help="Print the snapshot as one line of JSON.")
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
def status(settings: CliSettings, name: str | None, as_json: bool, watch: bool) -> None:
    """Show whether the reservoir admits events, and how full it is."""
    with settings.open_read_only() as buffer, suppress(KeyboardInterrupt):
        subject = buffer.stream(name, create=False) if name else buffer
        snapshots = _watch(subject) if watch else [subject.snapshot()]
        if as_json:
            for snapshot in snapshots:
                click.echo(json.dumps(snapshot.as_dict()))
        else:
            # Imported here, so that no other command waits for rich.
            from reservoir.cli import status_report

            status_report.show(snapshots, in_place=watch)


def _watch(subject: Reservoir | Stream) -> Iterator[Snapshot | StreamSnapshot]:
    while True:
        yield subject.snapshot()
        time.sleep(WATCH_INTERVAL_SECONDS)
