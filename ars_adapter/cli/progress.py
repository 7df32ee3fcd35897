"""Long work, as it shows on standard error: bars on a terminal, and a few lines in a log."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
import rich.console
import rich.progress

from ars_adapter.model.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def shown_progress() -> Iterator[Progress]:
    # As for Ctrl-C, so that work that is stopped still removes what it had half built.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if sys.stderr.isatty():
            with _bars() as progress:
                yield progress
        else:
            yield _Lines()
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def _bars() -> Iterator[Progress]:
    stages: dict[str, rich.progress.TaskID] = {}
    with rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        console=rich.console.Console(stderr=True),
        transient=True,
    ) as bars:

        def show(stage: str, done: int, total: int | None) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage, total=total)
            bars.update(stages[stage], completed=done, total=total)

        yield show


class _Lines:
    """A line when a stage begins, and then one every few seconds."""

    def __init__(self) -> None:
        self._shown_at: dict[str, float] = {}

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if stage not in self._shown_at:
            click.echo(f"{stage}...", err=True)
        elif now - self._shown_at[stage] >= _SECONDS_BETWEEN_LINES:
            click.echo(f"{stage}: {done:,}{f' of {total:,}' if total else ''}", err=True)
        else:
            return
        self._shown_at[stage] = now
