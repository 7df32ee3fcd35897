"""The callback through which a slow job, such as a restore, reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with a stage's name, how much of it is done, and its total if that is known."""


def no_progress(stage: str, done: int, total: int | None) -> None:
    """The default: tell nobody."""
