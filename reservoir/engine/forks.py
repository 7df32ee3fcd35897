"""Surviving fork(), as pre-forking servers and multiprocessing use it.

A child inherits SQLite's belief that it holds the parent's locks, but not the locks. While an
inherited connection is open, even a new one to the same file would go unprotected. So the parent
pauses for the fork, and the child closes what it inherited without touching the files. Each handle
opens the file again when the child first uses it (`engine.py`).
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from reservoir.engine.writer import Writer
from reservoir.model.errors import InvalidRequest, ReservoirError
from reservoir.storage.store import Store

_WAIT_SECONDS = 2.0


class Handle(Protocol):
    def forked(self) -> None:
        """Called in the child, once the inherited connections are closed."""


class _ForkState:
    """Lets many threads open files at once, but none during a fork."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.opening = 0
        self.forking = False
        self.pauses = ExitStack()
        self.paused: list[tuple[Store, bool]] = []  # with whether its writer was idle


_state = _ForkState()
_open: WeakSet[Writer] = WeakSet()
_handles: WeakSet[Handle] = WeakSet()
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


def watch(handle: Handle, writer: Writer) -> None:
    with _state.changed:
        _handles.add(handle)
        _open.add(writer)


def check_openable(path: Path) -> None:
    if path in _unsafe:
        raise InvalidRequest(
            f"this process was forked during a transaction on {path}, so it cannot open the file "
            "safely; fork outside transaction() and read(), or use the spawn start method"
        )


def _before() -> None:
    _state.changed.acquire()
    _state.changed.wait_for(lambda: not _state.forking)
    _state.forking = True
    _state.changed.wait_for(lambda: not _state.opening)
    _state.paused = [(writer.store, _pause(writer)) for writer in _open if not writer.store.forked]


def _pause(writer: Writer) -> bool:
    """Keep this process's threads out of SQLite. Returns False if a write is still going on."""
    try:
        _state.pauses.enter_context(writer.group_commit.turn(_WAIT_SECONDS, urgent=True))
    except ReservoirError:
        return False
    _state.pauses.enter_context(writer.store.readers.paused(_WAIT_SECONDS))
    return True


def _in_parent() -> None:
    _state.paused = []
    _state.pauses.close()
    _state.forking = False
    _state.changed.notify_all()
    _state.changed.release()


def _in_child() -> None:
    global _state
    inherited, _state = _state, _ForkState()
    # Kept for ever: freeing it would end its pauses, and so could wait for the parent's threads.
    _inherited.append(inherited)
    for store, writer_was_idle in inherited.paused:
        if not store.closed:
            _disown(store, writer_was_idle)
    for handle in _handles:
        handle.forked()


def _disown(store: Store, writer_was_idle: bool) -> None:
    store.forked = True
    readers, was_reading = store.readers.disown()
    for db in (*readers, store.db):
        if writer_was_idle and not was_reading:
            db.leave_files_on_close()
            db.close()
        else:
            # Closing it, even at exit, would roll back the parent's transaction in shared memory.
            # So it is leaked, and this process can never open that file safely.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))
            _unsafe.add(store.path)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
