"""`reservoir dead-letters`: see what could not be delivered, then send it again or delete it."""

import json
import sys
from base64 import b64encode
from datetime import UTC, datetime
from typing import Any

import click
from msgspec.structs import asdict

from reservoir import CapacityRefused, Event, Reservoir
from reservoir.api.dead_letters import why_left
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.terminal import counted, printable, size_text
from reservoir.cli.kit.values import COUNT
from reservoir.cli.settings import CliSettings
from reservoir.cli.sources import ReservoirCommand
from reservoir.cli.streams import stream_option
from reservoir.model.limits import MIB
from reservoir.model.streams import DEFAULT

PAGE_EVENTS = 1000
PAGE_BYTES = 4 * MIB

_ROW = "{:>10}  {:<20}  {:>8}  {:>9}  {}"
_DETAILS = (
    "seq",
    "stream",
    "id",
    "accepted_at",
    "attempts",
    "error",
    "size",
    "content_type",
    "key",
)


@click.group("dead-letters")
def dead_letters() -> None:
    """List, show, redrive or purge dead letters."""


@dead_letters.command("list", cls=ReservoirCommand)
@stream_option
@click.option("--after", type=COUNT.parse, default=0, metavar="SEQ", help="Start past this seq.")
@click.option("--limit", type=COUNT.parse, default=100, metavar="N", help="At most N (100).")
@click.option("--json", "as_json", is_flag=True, help="One line of JSON each, with the body.")
def list_(settings: CliSettings, name: str, after: int, limit: int, as_json: bool) -> None:
    """List dead letters, oldest first, with why each one failed."""
    shown = 0
    with settings.open_read_only() as buffer:
        stream = buffer.stream(name, create=False)
        while page := stream.events(
            state="dead_letter",
            after=after,
            limit=min(limit - shown + 1, PAGE_EVENTS),
            max_bytes=PAGE_BYTES,
        ):
            for event in page:
                if shown == limit:
                    click.echo(f"There are more: continue with --after {after}.", err=True)
                    return
                if not shown and not as_json:
                    click.echo(_ROW.format("SEQ", "ACCEPTED", "ATTEMPTS", "SIZE", "ERROR"))
                click.echo(_json(event) if as_json else _row(event))
                shown, after = shown + 1, event.seq
        if not shown and not as_json:
            click.echo("No dead letters.")
        _mention_others(buffer, name)


@dead_letters.command(cls=ReservoirCommand)
@stream_option
@click.argument("seq", type=COUNT.parse)
@click.option("--json", "as_json", is_flag=True, help="Print it as one line of JSON.")
@click.option("--raw", is_flag=True, help="Write only the body's exact bytes, to a file or a pipe.")
def show(settings: CliSettings, name: str, seq: int, as_json: bool, raw: bool) -> None:
    """Show one dead letter, with its headers and body."""
    if raw and as_json:
        raise click.UsageError("choose one of --raw and --json")
    if raw and sys.stdout.isatty():
        raise click.UsageError("an event's bytes could command this terminal; redirect --raw")
    with settings.open_read_only() as buffer:
        stream = buffer.stream(name, create=False)
        found = stream.events(state="dead_letter", after=max(seq - 1, 0), limit=1)
        if not found or found[0].seq != seq:
            _mention_others(buffer, name)
            raise CommandFailed(f"no dead letter has seq {seq}")
    event = found[0]
    if raw:
        click.echo(event.body, nl=False)
    elif as_json:
        click.echo(_json(event))
    else:
        details = _details(event) | {"accepted_at": _time(event)}
        headers = [("header", f"{header}: {text}") for header, text in event.headers.items()]
        for label, value in (*details.items(), *headers):
            if value is not None:
                click.echo(f"{label:<14}{printable(str(value))}")
        body = event.body.decode(errors="backslashreplace").replace("\r\n", "\n")
        click.echo("\n" + printable(body, keep="\n\t"))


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
    error = printable(event.error or "")
    return _ROW.format(event.seq, _time(event), event.attempts, size_text(event.size), error)


def _time(event: Event) -> str:
    return datetime.fromtimestamp(event.accepted_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _details(event: Event) -> dict[str, Any]:
    origin = event.origin and asdict(event.origin)
    return {name: getattr(event, name) for name in _DETAILS} | {"origin": origin}


def _json(event: Event) -> str:
    try:
        body = {"body": event.body.decode()}
    except UnicodeDecodeError:
        body = {"body_base64": b64encode(event.body).decode()}
    # json.dumps writes printable ASCII only, which is safe on a terminal.
    return json.dumps(_details(event) | {"headers": event.headers} | body)
