"""`reservoir append`: load a file, and always know exactly how much of it is stored."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, get_args

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from reservoir import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    NewEvent,
    Reservoir,
    ReservoirError,
)
from reservoir.cli.kit.terminal import EXIT_INTERRUPTED, Failure, counted
from reservoir.cli.kit.values import COUNT, DURATION, TEXT
from reservoir.cli.opening import INGRESS_SECTIONS, Command, database_path, ingress_keywords
from reservoir.cli.records import CHUNK_BYTES, read_records
from reservoir.cli.settings import Settings
from reservoir.model.json_records import Format, Malformed, Record
from reservoir.model.json_text import problem_with

MAX_BATCH_EVENTS = 1000
# With every size limit off, this is still the most that SQLite stores in one value.
MAX_RECORD_BYTES = 1_000_000_000
# A wait for room is made of short ones, so that Ctrl-C is heard between them.
WAIT_STEP_SECONDS = 0.25
# A bad record that holds one object after another, or stops where more must come, is not one
# record. Leaving it out would lose several, or store the following lines of it as events.
_NOT_ONE_RECORD = re.compile(rb"\}[\s,]*+\{|[\[{,:]\Z")
_PREAMBLES = (b"//", b"/*", b"#", b"```")


@click.command(cls=Command, sections=INGRESS_SECTIONS)
@click.argument("file", type=click.File("rb"))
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
    settings: Settings,
    file: BufferedReader,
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
    with Reservoir.open(database_path(settings), **ingress_keywords(settings)) as buffer:
        load = _Load(buffer, skip, key_prefix, wait_seconds, from_pipe=not file.seekable())
        with _progress() as progress:
            load.run(_chunks(file, progress, load), format)
    click.echo(f"Appended {load.summary()}.")


@dataclass
class _Load:
    buffer: Reservoir
    skip: int
    key_prefix: str | None
    wait_seconds: float
    from_pipe: bool

    # Records from the top of the input that are skipped or stored: the next run's --skip.
    done: int = 0
    stored: int = 0
    duplicates: int = 0
    _committing: bool = False
    _interrupted: bool = False

    def run(self, chunks: Iterable[bytes], format: Format) -> None:
        limit = self.buffer.snapshot().limits.max_event_bytes
        max_bytes = MAX_RECORD_BYTES if limit is None else min(limit, MAX_RECORD_BYTES)
        try:
            with self._hearing_signals():
                for records in read_records(chunks, format, max_bytes):
                    self._take(records, max_bytes)
        except KeyboardInterrupt:
            raise self._stopped(Failure("interrupted", EXIT_INTERRUPTED)) from None
        except Malformed as error:
            raise self._stopped(Failure(str(error))) from None
        except OSError as error:
            raise self._stopped(Failure.of(error)) from None
        if self.done < self.skip:
            raise Failure(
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
                failure = Failure(f"record {number} (line {line}) {problem}")
                raise self._stopped(failure, skippable=_stands_alone(body, problem))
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
        # A signal between the commit and the count would make the advice to resume wrong.
        self._committing = True
        try:
            receipts = self.buffer.append_many(batch, wait_seconds=wait_seconds)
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

    @contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        def interrupt(*_: Any) -> None:
            self._interrupted = True
            if not self._committing:
                raise KeyboardInterrupt

        before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def _refused(self, error: ReservoirError, line: int, count: int) -> Failure:
        failure = Failure.of(error)
        first = self.done + 1
        if error.reason == "outcome_unknown":
            what = f"{counted(count, 'record')} from record {first} may or may not be stored"
            if self.key_prefix is None:
                what += ", so resuming may store them twice"
        else:
            what = f"record {first} (line {line}) was refused"
        failure = Failure(f"{what}: {failure.message}", failure.exit_code)
        return self._stopped(failure, skippable=isinstance(error, EventTooLarge | InvalidEvent))

    def _stopped(self, failure: Failure, *, skippable: bool = False) -> Failure:
        message = f"{failure.message.rstrip('.')}. Appended {self.summary()}."
        if skip := max(self.done, self.skip):
            message += f" Resume with --skip {skip}."
        if skippable:
            message += f" To leave that record out, use --skip {self.done + 1}."
        if self.from_pipe and (skip or skippable):
            message += " For that, send the same input again from its start."
        return Failure(message, failure.exit_code)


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


def _stands_alone(body: bytes | None, problem: str) -> bool:
    if body is None or "not UTF-8" in problem:
        return True
    if problem.startswith("is a comment"):
        return False  # Skipped, it would still make an array below it count as one line.
    return "trailing characters" not in problem and not _NOT_ONE_RECORD.search(body)


def _progress() -> Progress:
    return Progress(
        BarColumn(),
        DownloadColumn(binary_units=True),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _chunks(file: BufferedReader, progress: Progress, load: _Load) -> Iterator[bytes]:
    task = progress.add_task("", total=os.fstat(file.fileno()).st_size or None)
    # read1 returns what a pipe has now, where read would wait for a whole chunk.
    while chunk := file.read1(CHUNK_BYTES):
        yield chunk
        progress.update(task, advance=len(chunk), description=counted(load.stored, "event"))
