"""Surviving fork(), as pre-forking servers and multiprocessing use it.

A child inherits SQLite's belief that it holds the parent's locks, but not the locks. While an
inherited connection is open, even a new one to the same file would go unprotected. So the parent
pauses for the fork, and the child closes what it inherited without touching the files.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from reservoir.model.errors import InvalidRequest
from reservoir.storage.sqlite.database import Database

_WAIT_SECONDS = 2.0


class Forkable(Protocol):
    def pause_for_fork(self, stack: ExitStack, wait_seconds: float) -> bool: ...

    def disown_after_fork(self, writer_was_idle: bool) -> None: ...


class _ForkState:
    """Opening may go on in many threads at once, but not during a fork."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.opening = 0
        self.forking = False
        self.pauses = ExitStack()
        self.paused: list[tuple[Forkable, bool]] = []


_state = _ForkState()
_open: WeakSet[Forkable] = WeakSet()
_unsafe: set[Path] = set()
_inherited: list[object] = []


@contextmanager
def no_fork() -> Iterator[None]:
    with _state.changed:
        _state.changed.wait_for(lambda: not _state.forking)
        _state.opening += 1
    try:
        yield
    finally:
        with _state.changed:
            _state.opening -= 1
            _state.changed.notify_all()


def watch(reservoir: Forkable) -> None:
    with _state.changed:
        _open.add(reservoir)


def check_openable(path: Path) -> None:
    if path in _unsafe:
        raise InvalidRequest(
            f"this process was forked during a transaction on {path}, so it cannot open the file "
            "safely; fork outside transaction() and read(), or use the spawn start method"
        )


def dispose(path: Path, connections: list[Database], *, idle: bool) -> None:
    if not idle:
        _unsafe.add(path)
    for db in connections:
        if idle:
            db.leave_files_on_close()
            db.close()
        else:
            # Closing it, even at exit, would roll back the parent's transaction in shared memory.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))


def _before() -> None:
    _state.changed.acquire()
    _state.changed.wait_for(lambda: not _state.forking)
    _state.forking = True
    _state.changed.wait_for(lambda: not _state.opening)
    _state.paused = [(each, each.pause_for_fork(_state.pauses, _WAIT_SECONDS)) for each in _open]


def _in_parent() -> None:
    _state.paused = []
    _state.pauses.close()
    _state.forking = False
    _state.changed.notify_all()
    _state.changed.release()


def _in_child() -> None:
    global _state
    inherited, _state = _state, _ForkState()
    _inherited.append(inherited)  # unwinding its pauses could wait for threads that are gone
    for reservoir, writer_was_idle in inherited.paused:
        reservoir.disown_after_fork(writer_was_idle)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
