"""Handles signals for the length of a block, in this process alone.

A forked child inherits Python's handlers. If it then took SIGTERM for a clean stop, as its parent
does, it would report success for work that was killed. So a child gets the earlier handlers back.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_earlier: list[dict[signal.Signals, Any]] = []  # for each block that is open, outermost first
_forking = threading.local()


@contextmanager
def handling_signals(handler: Callable[..., object], *numbers: signal.Signals) -> Iterator[None]:
    _earlier.append({number: signal.getsignal(number) for number in numbers})
    try:
        for number in numbers:
            signal.signal(number, handler)
        yield
    finally:
        _restore_innermost()


def _restore_innermost() -> None:
    for number, earlier in _earlier.pop().items() if _earlier else ():
        signal.signal(number, earlier)


def _before_fork() -> None:
    """A signal that reached the child before its handlers were back would be lost."""
    numbers = {number for handlers in _earlier for number in handlers}
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    while _earlier:
        _restore_innermost()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
