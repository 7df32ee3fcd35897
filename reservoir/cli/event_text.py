"""How the commands print events. Only `--raw` lets an event's own control characters out."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from msgspec.structs import asdict

from reservoir import Event
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.standard_streams import required_output
from reservoir.cli.kit.terminal import printable
from reservoir.cli.kit.values import COUNT
from reservoir.model.events import is_damaged, time_text
from reservoir.model.stored_event import StoredEvent, as_line

Command = TypeVar("Command", bound=Callable[..., Any])

json_lines_option = click.option(
    "--json", "as_json", is_flag=True, help="One line of JSON each, with the body."
)
limit_option = click.option(
    "--limit", type=COUNT.parse, default=100, metavar="N", help="At most N (100)."
)


def show_options(command: Command) -> Command:
    raw = "Write only the body's exact bytes, to a file or a pipe."
    command = click.option("--raw", is_flag=True, help=raw)(command)
    command = click.option("--json", "as_json", is_flag=True, help="As one line of JSON.")(command)
    return click.argument("seq", type=COUNT.parse)(command)


def check_show_options(as_json: bool, raw: bool) -> None:
    if raw and as_json:
        raise click.UsageError("choose one of --raw and --json")
    if raw and required_output().isatty():
        raise click.UsageError("an event's bytes could command this terminal; redirect --raw")


def show(event: Event, as_json: bool, raw: bool) -> None:
    if raw and is_damaged(event):
        raise CommandFailed(f"event {event.seq} is {event.error}")
    if raw:
        click.echo(event.body, nl=False)
    elif as_json:
        click.echo(as_line(event))
    else:
        details = asdict(StoredEvent.of(event)) | {"accepted_at": time_text(event.accepted_at)}
        lines = [(n, v) for n, v in details.items() if isinstance(v, str | int) and n != "body"]
        origin = asdict(event.origin).items() if event.origin else ()
        lines += [(name, value) for name, value in origin if value and isinstance(value, str)]
        lines += [("header", f"{name}: {text}") for name, text in event.headers.items()]
        for label, value in lines:
            click.echo(f"{label:<14}{printable(str(value))}")
        body = event.body.decode(errors="backslashreplace").replace("\r\n", "\n")
        click.echo("\n" + printable(body, keep="\n\t"))


def list_up_to(
    limit: int, events: Iterable[Event], head: str, row: Callable[[Event], str], go_on: str
) -> int:
    """Returns how many it printed. `go_on` is the flag that takes the last seq."""
    shown, last = 0, None
    for event in events:
        if shown == limit:
            where = f": continue with {go_on} {last}" if last else ""
            click.echo(f"There are more{where}.", err=True)
            break
        if head and not shown:
            click.echo(head)
        click.echo(row(event))
        shown, last = shown + 1, event.seq
    return shown
