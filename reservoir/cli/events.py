"""`reservoir events`: find events in any state, replay them, and move them between files."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from io import BufferedReader
from itertools import islice
from typing import Any, Unpack

import click

from reservoir import Event, Imported, Replayed, Reservoir, ReservoirError, Unfinished
from reservoir.api import finding, restoring
from reservoir.api.asynchronous import engine_of
from reservoir.cli import event_text
from reservoir.cli.append import STORED_SECTIONS
from reservoir.cli.event_text import Command, json_lines_option, limit_option
from reservoir.cli.kit.exits import EXIT_INTERRUPTED, CommandFailed
from reservoir.cli.kit.standard_streams import InputFile, required_output
from reservoir.cli.kit.terminal import counted, printable, size_text
from reservoir.cli.kit.values import COUNT, DURATION, MOMENT, NAMES, VERBATIM
from reservoir.cli.settings import STREAM, CliSettings
from reservoir.cli.sources import ReservoirCommand
from reservoir.engine import streams
from reservoir.model.events import time_text
from reservoir.model.record_stream import CHUNK_BYTES
from reservoir.model.search import Filters
from reservoir.model.stored_event import as_line
from reservoir.signals import handling_signals

TAIL_INTERVAL_SECONDS = 0.2

_ROW = "{:>10}  {:<12}  {:<11}  {:<20}  {:>9}  {}"
_HEAD = _ROW.format("SEQ", "STREAM", "STATE", "ACCEPTED", "SIZE", "KEY")


def _states(text: str) -> list[str]:
    return [name.lower().replace("-", "_") for name in NAMES.parse(text)]


_FILTERS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "stream": (STREAM.parse, "NAME", "Only this stream, and not all."),
    "state": (_states, "STATE,...", "Any of pending, replaying, delivered and dead_letter."),
    "key": (VERBATIM.parse, "KEY", "With this idempotency key, such as a sender's own id."),
    "id": (VERBATIM.parse, "ID", "With this id, which the reservoir gave it."),
    "since": (MOMENT.parse, "WHEN", "Accepted from then on: 1h (ago), or 2026-01-31T12:00Z."),
    "until": (MOMENT.parse, "WHEN", "Accepted before then."),
    "contains": (VERBATIM.parse, "TEXT", "With exactly this text in the body or the key."),
    "after": (COUNT.parse, "SEQ", "With a higher seq."),
    "before": (COUNT.parse, "SEQ", "With a lower seq."),
}


def _filter_options(command: Command) -> Command:
    for name, (parse, metavar, help) in reversed(_FILTERS.items()):
        command = click.option(f"--{name}", type=parse, metavar=metavar, help=help)(command)
    return command


_wait_option = click.option(
    "--wait",
    "wait_seconds",
    type=DURATION.parse,
    default="0s",
    metavar="TIME",
    help="When the reservoir is full, wait this long for room for the next event.",
)


@click.group()
def events() -> None:
    """Find, follow, replay, export or import events."""


@events.command("list", cls=ReservoirCommand)
@_filter_options
@click.option("--newest-first", is_flag=True, help="Begin with the highest seq.")
@limit_option
@json_lines_option
def list_(
    settings: CliSettings, newest_first: bool, limit: int, as_json: bool, **filters: Unpack[Filters]
) -> None:
    """List the events that meet all of the filters."""
    with settings.open_read_only() as buffer:
        found = buffer.find(newest_first=newest_first, **filters)
        head, row = ("", as_line) if as_json else (_HEAD, _row)
        go_on = "--before" if newest_first else "--after"
        if not event_text.list_up_to(limit, found, head, row, go_on) and limit and not as_json:
            click.echo("No events.")
            if filters["key"]:
                click.echo("A key that has been forgotten is found by --contains.", err=True)
            if filters["id"]:
                click.echo("A sender's own id, such as a delivery's, is found by --key.", err=True)


@events.command(cls=ReservoirCommand)
@event_text.show_options
@click.option("--stream", type=STREAM.parse, metavar="NAME", help="Only if it is in this stream.")
def show(settings: CliSettings, seq: int, as_json: bool, raw: bool, stream: str | None) -> None:
    """Show one event, with its headers and body."""
    event_text.check_show_options(as_json, raw)
    with settings.open_read_only() as buffer:
        event = next(buffer.find(seqs=[seq], stream=stream), None)
    if event is None:
        raise CommandFailed(f"no event has seq {seq}, or it is no longer kept")
    event_text.show(event, as_json, raw)


@events.command(cls=ReservoirCommand)
@_filter_options
@click.option("--limit", type=COUNT.parse, default=10, metavar="N", help="Begin with N (10).")
@json_lines_option
def tail(settings: CliSettings, limit: int, as_json: bool, **filters: Unpack[Filters]) -> None:
    """List the newest events, and then each that is accepted, until Ctrl-C."""
    if filters["state"]:
        click.echo("Each new event is looked at once, so a later state is missed.", err=True)
    with settings.open_read_only() as buffer, suppress(KeyboardInterrupt):
        newest = finding.newest_seq(engine_of(buffer))
        before = min(newest + 1, filters["before"] or newest + 1)
        latest = list(islice(buffer.find(newest_first=True, **filters | {"before": before}), limit))
        if not as_json:
            click.echo(_HEAD)
        row = as_line if as_json else _row
        for event in reversed(latest):
            click.echo(row(event))
        for event in _following(buffer, filters | {"after": max(newest, filters["after"] or 0)}):
            click.echo(row(event))


def _following(buffer: Reservoir, filters: Filters) -> Iterator[Event]:
    while True:
        for page in finding.pages_for(engine_of(buffer), filters):
            yield from page.events
            filters["after"] = page.reached
        time.sleep(TAIL_INTERVAL_SECONDS)


@events.command(cls=ReservoirCommand)
@click.argument("chosen", metavar="[SEQ]...", type=COUNT.parse, nargs=-1)
@_filter_options
@click.option("--all", "everything", is_flag=True, help="Every delivered event that is kept.")
@_wait_option
def replay(
    settings: CliSettings,
    chosen: tuple[int, ...],
    everything: bool,
    wait_seconds: float,
    **filters: Unpack[Filters],
) -> None:
    """Append delivered events again, each to its own stream, with a new id.

    A service that deduplicates on its sender's own id will still ignore them.
    """
    filters["seqs"] = chosen or None
    if not everything and all(
        v is None for n, v in filters.items() if n not in ("stream", "state")
    ):
        raise click.UsageError(
            "choose delivered events by seq, --key, --since or the like, or pass --all"
        )
    if everything and chosen:
        raise click.UsageError("name the events by seq, or pass --all, but not both")
    signals: list[int] = []
    done, times = Replayed(after=0, before=0), _as_fixed_times(filters)
    with (
        settings.open_to_change() as buffer,
        # A signal waits for the commit under way, or the advice on going on would be wrong.
        handling_signals(lambda number, _: signals.append(number), signal.SIGINT, signal.SIGTERM),
    ):
        try:
            for done in restoring.replay(engine_of(buffer), filters, wait_seconds):
                if signals:
                    raise _stopped(CommandFailed("interrupted.", EXIT_INTERRUPTED), done, times)
        except Unfinished as error:
            if error.reason == "outcome_unknown":  # so nobody knows where to go on
                click.echo(f"Replayed {counted(done.count, 'event')}.")
                raise
            raise _stopped(CommandFailed.of(error), done, times) from None
    click.echo(f"Replayed {counted(done.count, 'event')}.")
    if why := restoring.shortfall(done, filters):
        raise why


def _as_fixed_times(filters: Filters) -> str:
    """The flags that say how long ago, as they are now. Later they would choose other events."""
    flags = []
    for name, ago in filters.items():
        if isinstance(ago, timedelta):
            at = datetime.fromtimestamp(max(time.time() - ago.total_seconds(), 0), UTC)
            flags.append(f"--{name} {at:%Y-%m-%dT%H:%M:%S.%fZ}")
    return " ".join(flags)


def _stopped(failure: CommandFailed, done: Replayed, times: str) -> CommandFailed:
    click.echo(f"Replayed {counted(done.count, 'event')}.")
    advice = f"To go on, add --after {done.after} --before {done.before}"
    advice += f", and change the time to {times}." if times else "."
    if done.removed_until:
        advice += f" Some accepted up to {time_text(done.removed_until)} are no longer kept."
    return CommandFailed(f"{failure} {advice}", failure.exit_code)


@events.command(cls=ReservoirCommand)
@_filter_options
def export(settings: CliSettings, **filters: Unpack[Filters]) -> None:
    """Write the events to standard output as JSON Lines, for `import`."""
    output, count = required_output().buffer, 0
    with settings.open_read_only() as buffer:
        try:
            for line in buffer.export_events(**filters):
                output.write(line)
                count += 1
        finally:
            output.flush()
        click.echo(f"Exported {counted(count, 'event')}.", err=True)
        states = filters["state"] or ()
        if "pending" in states and "replaying" not in states:
            _mention_claimed(buffer, filters["stream"])


def _mention_claimed(buffer: Reservoir, stream: str | None) -> None:
    subject = buffer.stream(stream, create=False) if stream else buffer
    if claimed := subject.snapshot().replaying_rows:
        advice = "For the whole backlog, use --state pending,replaying."
        click.echo(f"A claim holds {claimed:,} more, which are left out. {advice}", err=True)


@events.command("import", cls=ReservoirCommand, sections=STORED_SECTIONS)
@click.argument("file", type=InputFile())
@click.option("--trust", is_flag=True, help="Sign events that the file says passed a door's proof.")
@_wait_option
def import_(settings: CliSettings, file: BufferedReader, trust: bool, wait_seconds: float) -> None:
    """Store exported events as they were, but for those whose ids are known.

    FILE is what `export` wrote; - is standard input.
    """
    changes, done = settings.stream_changes(), Imported()
    with Reservoir.open(settings.path(), **settings.ingress_keywords()) as buffer:
        streams.declare(engine_of(buffer), changes)
        chunks = iter(partial(file.read1, CHUNK_BYTES), b"")
        try:
            for step in restoring.import_events(engine_of(buffer), chunks, trust, wait_seconds):
                done = step
        except ReservoirError as error:
            failure = CommandFailed.of(error)
            again = "It is safe to import the same file again."
            raise CommandFailed(f"{str(failure).rstrip('.')}. {again}", failure.exit_code) from None
        finally:
            _report(done)


def _report(done: Imported) -> None:
    known = f" ({done.known:,} more had been stored before)" if done.known else ""
    click.echo(f"Imported {counted(done.count, 'event')}{known}.")
    if done.unmarked:
        click.echo(
            f"{done.unmarked:,} of them had passed a door's proof, but without --trust they will "
            "not be signed afresh. Importing them here again cannot change that: use --trust, "
            "with a new file.",
            err=True,
        )


def _row(event: Event) -> str:
    when, key = time_text(event.accepted_at), printable((event.key or "")[:80])
    return _ROW.format(
        event.seq, event.stream, event.state, when, size_text(event.size), key
    ).rstrip()
