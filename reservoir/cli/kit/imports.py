"""Imports are most of the time that a command takes to start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What they make lasts as long as the process, so the garbage collector need never search it.

    That shortens the start, each later full collection, and the exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
