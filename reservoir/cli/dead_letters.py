"""`reservoir dead-letters`: see what could not be delivered, then send it again or delete it."""

from typing import Any

import click

from reservoir import CapacityRefused, Event, Reservoir
from reservoir.api.dead_letters import why_left
from reservoir.cli import event_text
from reservoir.cli.event_text import json_lines_option, limit_option
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.terminal import counted, printable, size_text
from reservoir.cli.kit.values import COUNT
from reservoir.cli.settings import CliSettings
from reservoir.cli.sources import ReservoirCommand
from reservoir.cli.streams import stream_option
from reservoir.model.events import time_text
from reservoir.model.stored_event import as_line
from reservoir.model.streams import DEFAULT

_ROW = "{:>10}  {:<20}  {:>8}  {:>9}  {}"
_HEAD = _ROW.format("SEQ", "ACCEPTED", "ATTEMPTS", "SIZE", "ERROR")


@click.group("dead-letters")
def dead_letters() -> None:
    """List, show, redrive or purge dead letters."""


@dead_letters.command("list", cls=ReservoirCommand)
@stream_option
@click.option("--after", type=COUNT.parse, default=0, metavar="SEQ", help="Start past this seq.")
@limit_option
@json_lines_option
def list_(settings: CliSettings, name: str, after: int, limit: int, as_json: bool) -> None:
    """List dead letters, oldest first, with why each one failed."""
    with settings.open_read_only() as buffer:
        found = buffer.find(stream=name, state="dead_letter", after=after)
        head, row = ("", as_line) if as_json else (_HEAD, _row)
        if not event_text.list_up_to(limit, found, head, row, "--after") and limit and not as_json:
            click.echo("No dead letters.")
        _mention_others(buffer, name)


@dead_letters.command(cls=ReservoirCommand)
@stream_option
@event_text.show_options
def show(settings: CliSettings, name: str, seq: int, as_json: bool, raw: bool) -> None:
    """Show one dead letter, with its headers and body."""
    event_text.check_show_options(as_json, raw)
    with settings.open_read_only() as buffer:
        event = next(buffer.find(stream=name, state="dead_letter", seqs=[seq]), None)
        if event is None:
            _mention_others(buffer, name)
            raise CommandFailed(f"no dead letter has seq {seq}")
    event_text.show(event, as_json, raw)


@dead_letters.command(cls=ReservoirCommand)
@stream_option
@click.argument("seqs", metavar="[SEQ]...", type=COUNT.parse, nargs=-1)
@click.option("--all", "everything", is_flag=True, help="As many as the pending quotas allow.")
def redrive(settings: CliSettings, name: str, seqs: tuple[int, ...], everything: bool) -> None:
    """Make dead letters pending again.

    Their age and attempts start afresh.
    """
    selection = _selection(seqs, everything)
    with settings.open_to_change() as buffer:
        stream = buffer.stream(name, create=False)
        try:
            count = stream.redrive(**selection)
        except CapacityRefused:
            if not everything:
                raise
            count = 0
        click.echo(f"Redrove {counted(count, 'dead letter')}.")
        _mention_others(buffer, name)
        if everything and (oldest := stream.events(state="dead_letter", limit=1)):
            now = stream.snapshot()
            why = CommandFailed.of(why_left(oldest[0], now))
            left = counted(now.dead_letter_rows, "dead letter")
            raise CommandFailed(f"{left} left: {why}", why.exit_code)
    _expect_all(seqs, count)


@dead_letters.command(cls=ReservoirCommand)
@stream_option
@click.argument("seqs", metavar="[SEQ]...", type=COUNT.parse, nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every dead letter.")
def purge(settings: CliSettings, name: str, seqs: tuple[int, ...], everything: bool) -> None:
    """Delete dead letters for good."""
    selection = _selection(seqs, everything)
    with settings.open_to_change() as buffer:
        stream = buffer.stream(name, create=False)
        count = stream.purge(**selection)
        click.echo(f"Purged {counted(count, 'dead letter')}.")
        _mention_others(buffer, name)
    _expect_all(seqs, count)


def _mention_others(buffer: Reservoir, name: str) -> None:
    """Whoever names no stream may take the answer to be for the whole file."""
    streams = buffer.snapshot().streams.values() if name == DEFAULT else ()
    if others := [each.name for each in streams if each.dead_letter_rows and each.name != name]:
        listed = printable(", ".join(others))
        click.echo(f"Other streams have dead letters; choose with --stream: {listed}.", err=True)


def _selection(seqs: tuple[int, ...], everything: bool) -> dict[str, Any]:
    if bool(seqs) == everything:
        raise click.UsageError("name the dead letters by seq, or pass --all, but not both")
    return {"all": True} if everything else {"seqs": sorted(set(seqs))}


def _expect_all(seqs: tuple[int, ...], count: int) -> None:
    if (missing := len(set(seqs)) - count) > 0:
        raise CommandFailed(f"{missing} of those seqs named no dead letter")


def _row(event: Event) -> str:
    when, error = time_text(event.accepted_at), printable(event.error or "")
    return _ROW.format(event.seq, when, event.attempts, size_text(event.size), error)
