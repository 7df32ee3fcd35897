"""`reservoir streams`, and the `--stream` flag of the other commands."""

import json
from collections.abc import Iterable, Iterator

import click

from reservoir import StreamSnapshot
from reservoir.cli.kit.terminal import counted, duration_text, percent_text, printable, size_text
from reservoir.cli.settings import STREAM, CliSettings
from reservoir.cli.sources import ReservoirCommand
from reservoir.model.streams import DEFAULT

stream_option = click.option(
    "--stream", "name", type=STREAM.parse, default=DEFAULT, metavar="NAME", help="Which stream."
)

_HEAD = ("STREAM", "POSTURE", "PENDING", "SIZE", "QUOTA", "OLDEST", "DEAD", "COPY OF")


@click.group()
def streams() -> None:
    """List or drop streams.

    `serve` and `append` make those that the settings name.
    """


@streams.command("list", cls=ReservoirCommand)
@click.option("--json", "as_json", is_flag=True, help="One line of JSON each.")
def list_(settings: CliSettings, as_json: bool) -> None:
    """Show each stream's posture and backlog."""
    with settings.open_read_only() as buffer:
        each = buffer.snapshot().streams.values()
    for line in (json.dumps(stream.as_dict()) for stream in each) if as_json else table(each):
        click.echo(line)


@streams.command(cls=ReservoirCommand)
@click.argument("name", type=STREAM.parse)
@click.option("--discard", is_flag=True, help="Even with pending events or dead letters.")
def drop(settings: CliSettings, name: str, discard: bool) -> None:
    """Delete a stream for good."""
    with settings.open_to_change() as buffer:
        last = buffer.stream(name, create=False).snapshot()
        buffer.drop_stream(name, discard=discard)
    held = f"{last.pending_rows:,} pending and {counted(last.dead_letter_rows, 'dead letter')}"
    click.echo(f"Dropped {name}, with {held}." if discard else f"Dropped {name}.")
    if name in settings.streams:
        again = "so `serve` will make it again when it next starts or reloads"
        click.echo(f"The settings still name it, {again}.", err=True)


def table(streams: Iterable[StreamSnapshot]) -> Iterator[str]:
    rows = [_HEAD, *map(_row, streams)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield printable("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(stream: StreamSnapshot) -> tuple[str, ...]:
    shares = [s for s in (stream.rows_utilization, stream.bytes_utilization) if s is not None]
    age = stream.oldest_pending_seconds
    return (
        stream.name,
        (stream.limiting or "admitting")
        + (", delivery paused" if stream.delivery_paused_at else ""),
        f"{stream.pending_rows:,}",
        size_text(stream.pending_bytes),
        percent_text(max(shares)) if shares else "-",
        "-" if age is None else duration_text(age),
        f"{stream.dead_letter_rows:,}",
        stream.copy_of or "",
    )
