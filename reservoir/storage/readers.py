"""Connections for looking, so that a look never waits for a write, nor a write for a look."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reservoir.errors import ReservoirClosed
from reservoir.storage.database import Database
from reservoir.storage.faults import translated

_MAX_IDLE = 4


class Readers:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle: list[Database] = []
        self._lent: set[Database] = set()
        self._closed = False
        self._changed = threading.Condition()

    @contextmanager
    def lend(self) -> Iterator[Database]:
        """A connection in a transaction, which sees the file as its first read finds it."""
        with self._changed, translated():
            if self._closed:
                raise ReservoirClosed
            db = self._idle.pop() if self._idle else self._connect()
            self._lent.add(db)
        try:
            with translated():
                db.execute("BEGIN")
            yield db
        finally:
            with self._changed, translated():
                if db in self._lent:  # or else this is a forked child, and it is the parent's
                    self._take_back(db)

    def close(self) -> None:
        """Those on loan are closed as they come back."""
        with self._changed:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    @contextmanager
    def paused(self, wait_seconds: float) -> Iterator[None]:
        """Lend nothing, having waited for what is on loan."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lent, wait_seconds)
            yield

    def disown(self) -> tuple[list[Database], bool]:
        """In a forked child: every connection, and whether any was in use."""
        found, in_use = [*self._idle, *self._lent], bool(self._lent)
        self._idle, self._lent, self._closed = [], set(), True
        self._changed = threading.Condition()
        return found, in_use

    def _connect(self) -> Database:
        db = Database(self._path)
        # Whether the files may go is for the store's own connection to decide.
        db.leave_files_on_close()
        db.prepare_to_read()
        return db

    def _take_back(self, db: Database) -> None:
        self._lent.remove(db)
        self._changed.notify_all()
        if self._closed or len(self._idle) >= _MAX_IDLE:
            db.close()
        else:
            db.rollback()
            self._idle.append(db)
