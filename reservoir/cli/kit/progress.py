"""Shows long work on standard error: as bars on a terminal, and as a few lines in a log."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.progress import BarColumn, MofNCompleteColumn, TaskID

from reservoir.cli.kit.terminal import progress_bars
from reservoir.signals import handling_signals

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def shown_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Call what it gives with a stage's name, how much is done, and the total if that is known."""
    bars = progress_bars("{task.description}", BarColumn(), MofNCompleteColumn())
    tasks: dict[str, TaskID] = {}
    printed_at: dict[str, float] = {}

    def show_bar(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done, total=total)

    def print_line(stage: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if stage not in printed_at:
            click.echo(f"{stage}...", err=True)
        elif now - printed_at[stage] >= _SECONDS_BETWEEN_LINES:
            click.echo(f"{stage}: {done:,}{f' of {total:,}' if total else ''}", err=True)
        else:
            return
        printed_at[stage] = now

    # SIGTERM acts like Ctrl-C here, so that stopped work still removes what it had half built.
    with handling_signals(signal.default_int_handler, signal.SIGTERM), bars:
        yield print_line if bars.disable else show_bar
