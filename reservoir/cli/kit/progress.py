"""Shows long work on standard error: as bars on a terminal, and as a few lines in a log.

The bars vanish at the end. rich is slow to import, so that waits until there is a terminal.
"""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from reservoir.signals import handling_signals

_SECONDS_BETWEEN_LINES = 5.0

ShowStage = Callable[[str, int, int | None], None]


@contextmanager
def shown_progress() -> Iterator[ShowStage]:
    """Call what it gives with a stage's name, how much is done, and the total if that is known."""
    showing = _stage_bars if sys.stderr.isatty() else _stage_lines
    # SIGTERM acts like Ctrl-C here, so that stopped work still removes what it had half built.
    with handling_signals(signal.default_int_handler, signal.SIGTERM), showing() as show:
        yield show


@contextmanager
def shown_reading(total_bytes: int | None) -> Iterator[Callable[[int, str], None]]:
    """Call what it gives with how many more bytes were read, and a note. A log gets nothing."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    size = DownloadColumn(binary_units=True)
    columns = BarColumn(), size, "{task.description}", TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        task = bars.add_task("", total=total_bytes)
        yield lambda more_bytes, note: bars.update(task, advance=more_bytes, description=note)


@contextmanager
def _stage_bars() -> Iterator[ShowStage]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID

    tasks: dict[str, TaskID] = {}

    def show_bar(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done, total=total)

    columns = "{task.description}", BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        yield show_bar


@contextmanager
def _stage_lines() -> Iterator[ShowStage]:
    printed_at: dict[str, float] = {}

    def print_line(stage: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if stage not in printed_at:
            click.echo(f"{stage}...", err=True)
        elif now - printed_at[stage] >= _SECONDS_BETWEEN_LINES:
            click.echo(f"{stage}: {done:,}{f' of {total:,}' if total else ''}", err=True)
        else:
            return
        printed_at[stage] = now

    yield print_line
