"""`reservoir append`: load a file, and always know exactly how much of it is stored."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import get_args

import click

from reservoir import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    NewEvent,
    Reservoir,
    ReservoirError,
    Stream,
)
from reservoir.api.asynchronous import engine_of
from reservoir.cli.kit.exits import EXIT_INTERRUPTED, CommandFailed
from reservoir.cli.kit.progress import shown_reading
from reservoir.cli.kit.standard_streams import InputFile
from reservoir.cli.kit.terminal import counted
from reservoir.cli.kit.values import COUNT, DURATION, TEXT
from reservoir.cli.settings import (
    CliSettings,
    CompressionSection,
    DurabilitySection,
    LimitsSection,
    RetentionSection,
)
from reservoir.cli.sources import ReservoirCommand
from reservoir.cli.streams import stream_option
from reservoir.engine import streams
from reservoir.model.json_records import Format, Malformed, Record
from reservoir.model.json_text import problem_with
from reservoir.model.record_stream import CHUNK_BYTES, MAX_RECORD_BYTES, read_records
from reservoir.signals import handling_signals

MAX_BATCH_EVENTS = 1000
# A long wait for room is split into waits of this length, so that Ctrl-C acts between them.
WAIT_STEP_SECONDS = 0.25
# Matches a bad record that holds several objects, or that stops in the middle of a value. The
# user is not advised to skip such a record: that would lose several records, or would store the
# remaining lines of the value as events.
_NOT_ONE_RECORD = re.compile(rb"\}[\s,]*+\{|[\[{,:]\Z")
_PREAMBLES = (b"//", b"/*", b"#", b"```")
STORED_SECTIONS = (DurabilitySection, LimitsSection, CompressionSection, RetentionSection)


@click.command(cls=ReservoirCommand, sections=STORED_SECTIONS)
@click.argument("file", type=InputFile())
@stream_option
@click.option(
    "--format",
    type=click.Choice(get_args(Format), case_sensitive=False),
    default="auto",
    help="JSON Lines, or one JSON array. By default the name and the first line decide.",
)
@click.option(
    "--skip", type=COUNT.parse, default=0, metavar="N", help="Leave out the first N records."
)
@click.option(
    "--key-prefix",
    type=TEXT.parse,
    metavar="TEXT",
    help="Give record N the idempotency key TEXT:N, which makes a second run harmless.",
)
@click.option(
    "--wait",
    "wait_seconds",
    type=DURATION.parse,
    default="0s",
    metavar="TIME",
    help="When the reservoir is full, wait this long for room for the next record.",
)
def append(
    settings: CliSettings,
    file: BufferedReader,
    name: str,
    format: Format,
    skip: int,
    key_prefix: str | None,
    wait_seconds: float,
) -> None:
    """Store each record of a JSON file as one event.

    FILE is JSON Lines or one JSON array; - is standard input.
    """
    if format == "auto" and Path(file.name).suffix.lower() in (".jsonl", ".ndjson"):
        format = "lines"
    changes = settings.stream_changes()
    with Reservoir.open(settings.path(), **settings.ingress_keywords()) as buffer:
        engine = engine_of(buffer)
        streams.declare(engine, changes)  # first, or a copy that they name would miss these events
        is_new, stream = name not in engine.store.terms, buffer.stream(name)
        if is_new:
            click.echo(f"Made the stream {name}.", err=True)
        load = _Load(stream, skip, key_prefix, wait_seconds, from_pipe=not file.seekable())
        with shown_reading(os.fstat(file.fileno()).st_size or None) as show:
            load.run(_chunks(file, show, load), format)
    click.echo(f"Appended {load.summary()}.")


@dataclass
class _Load:
    """One run of the command, which counts its records so that it can say how to resume."""

    stream: Stream
    skip: int
    key_prefix: str | None
    wait_seconds: float
    from_pipe: bool

    # How many records are skipped or stored so far. This is the next run's --skip.
    done: int = 0
    stored: int = 0
    duplicates: int = 0
    _committing: bool = False
    _interrupted: bool = False

    def run(self, chunks: Iterable[bytes], format: Format) -> None:
        limit = self.stream.snapshot().limits.max_event_bytes
        max_bytes = MAX_RECORD_BYTES if limit is None else min(limit, MAX_RECORD_BYTES)
        try:
            with handling_signals(self._interrupt, signal.SIGINT, signal.SIGTERM):
                for records in read_records(chunks, format, max_bytes):
                    self._take(records, max_bytes)
        except KeyboardInterrupt:
            raise self._stopped(CommandFailed("interrupted", EXIT_INTERRUPTED)) from None
        except Malformed as error:
            raise self._stopped(CommandFailed(str(error))) from None
        except OSError as error:
            raise self._stopped(CommandFailed.of(error)) from None
        if self.done < self.skip:
            raise CommandFailed(
                f"--skip is {self.skip}, but the input has {counted(self.done, 'record')}"
            )

    def summary(self) -> str:
        known = f" ({self.duplicates:,} more had been stored before)" if self.duplicates else ""
        return counted(self.stored, "event") + known

    def _take(self, records: list[Record], max_bytes: int) -> None:
        skipped = min(len(records), max(0, self.skip - self.done))
        self.done += skipped
        good: list[tuple[int, NewEvent]] = []
        for number, (line, body) in enumerate(records[skipped:], self.done + 1):
            if problem := _problem(body, max_bytes, is_first=number == 1):
                self._store(good)
                failure = CommandFailed(f"record {number} (line {line}) {problem}")
                raise self._stopped(failure, skippable=_is_safe_to_skip(body, problem))
            key = None if self.key_prefix is None else f"{self.key_prefix}:{number}"
            good.append((line, NewEvent(body, key=key, content_type="application/json")))
        self._store(good)

    def _store(self, events: list[tuple[int, NewEvent]]) -> None:
        """A batch is all or nothing, so halve a refused one down to the record that won't fit."""
        at, size, waiting_since = 0, MAX_BATCH_EVENTS, time.monotonic()
        wait_seconds = 0.0
        while batch := [event for _, event in events[at : at + size]]:
            try:
                self._commit(batch, wait_seconds)
            except ReservoirError as error:
                refused = isinstance(error, CapacityRefused | EventTooLarge | InvalidEvent)
                left_seconds = self.wait_seconds - (time.monotonic() - waiting_since)
                if refused and len(batch) > 1:
                    size = len(batch) // 2
                elif isinstance(error, CapacityRefused) and left_seconds > 0:
                    wait_seconds = min(left_seconds, WAIT_STEP_SECONDS)
                else:
                    raise self._refused(error, events[at][0], len(batch)) from None
            else:
                at, size = at + len(batch), min(size * 2, MAX_BATCH_EVENTS)
                wait_seconds, waiting_since = 0.0, time.monotonic()

    def _commit(self, batch: list[NewEvent], wait_seconds: float) -> None:
        # Signals wait until the batch is counted, or the advice on resuming would be wrong.
        self._committing = True
        try:
            receipts = self.stream.append_many(batch, wait_seconds=wait_seconds)
            duplicates = sum(receipt.duplicate for receipt in receipts)
            self.done += len(batch)
            self.duplicates += duplicates
            self.stored += len(batch) - duplicates
        except CapacityRefused:
            if not self._interrupted:
                raise
        finally:
            self._committing = False
        if self._interrupted:
            raise KeyboardInterrupt

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True
        if not self._committing:
            raise KeyboardInterrupt

    def _refused(self, error: ReservoirError, line: int, count: int) -> CommandFailed:
        failure = CommandFailed.of(error)
        first = self.done + 1
        if error.reason == "outcome_unknown":
            what = f"{counted(count, 'record')} from record {first} may or may not be stored"
            if self.key_prefix is None:
                what += ", so resuming may store them twice"
        else:
            what = f"record {first} (line {line}) was refused"
        failure = CommandFailed(f"{what}: {failure}", failure.exit_code)
        return self._stopped(failure, skippable=isinstance(error, EventTooLarge | InvalidEvent))

    def _stopped(self, failure: CommandFailed, *, skippable: bool = False) -> CommandFailed:
        message = f"{str(failure).rstrip('.')}. Appended {self.summary()}."
        if skip := max(self.done, self.skip):
            message += f" Resume with --skip {skip}."
        if skippable:
            message += f" To leave that record out, use --skip {self.done + 1}."
        if self.from_pipe and (skip or skippable):
            message += " For that, send the same input again from its start."
        return CommandFailed(message, failure.exit_code)


def _problem(body: bytes | None, max_bytes: int, *, is_first: bool) -> str | None:
    if body is None:
        return f"is larger than max_event_bytes ({max_bytes:,})"
    if is_first and body.startswith(_PREAMBLES):
        return "is a comment or a code fence, which JSON does not have; remove it"
    if (problem := problem_with(body)) and "truncated" in problem:
        if is_first and body.startswith(b"["):
            return "begins an array; if the input is one array, pass --format array"
        return "is only part of a JSON value; put each on one line, as `jq -c .` does"
    if problem and "trailing characters" in problem:
        return f"{problem}; put each value on its own line, or in an array, with commas"
    return problem


def _is_safe_to_skip(body: bytes | None, problem: str) -> bool:
    if body is None or "not UTF-8" in problem:
        return True
    if problem.startswith("is a comment"):
        # Even if the comment is skipped, it makes an array below it be read as JSON Lines.
        return False
    return "trailing characters" not in problem and not _NOT_ONE_RECORD.search(body)


def _chunks(file: BufferedReader, show: Callable[[int, str], None], load: _Load) -> Iterator[bytes]:
    # read1 returns what a pipe has now, where read would wait for a whole chunk.
    while chunk := file.read1(CHUNK_BYTES):
        yield chunk
        show(len(chunk), counted(load.stored, "event"))
