"""Group commit: callers that arrive during one sync share the next.

One caller at a time has the turn. It commits its own requests and those of everyone waiting. The
turn then passes through those callers, waking one after another: they do not fight for the GIL, and
most are back in time for the next group. A lone caller waits for nothing, and no thread exists just
for this.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from reservoir.errors import InvalidRequest, StorageFailed
from reservoir.storage.database import BUSY_SECONDS

Request = TypeVar("Request")


class _Ticket:
    __slots__ = ("outcomes", "requests", "taken", "thread", "wake")

    wake: threading.Lock  # only if it has to wait

    def __init__(self, requests: Sequence[Any]) -> None:
        self.requests = requests  # none: it wants the turn to itself
        self.taken = False  # into another caller's commit
        self.outcomes: list[Any] | None = None
        self.thread = threading.get_ident()


class GroupCommit(Generic[Request]):
    def __init__(self, commit: Callable[[Sequence[Request]], list[Any]]) -> None:
        """`commit` returns an outcome for each request: its result, or an exception."""
        self._commit = commit
        self._mutex = threading.Lock()
        self._holder: _Ticket | None = None
        self._waiting: deque[_Ticket] = deque()

    def submit(self, requests: Sequence[Request]) -> list[Any]:
        ticket = _Ticket(requests)
        try:
            self._queue(ticket, BUSY_SECONDS)
            if not ticket.taken:
                self._lead(ticket)
        finally:
            self._leave(ticket)
        if ticket.outcomes is None:
            raise StorageFailed("outcome_unknown", "the thread that was committing was interrupted")
        return ticket.outcomes

    @contextmanager
    def turn(self, wait_seconds: float = BUSY_SECONDS) -> Iterator[None]:
        """The writing connection to oneself, in order of arrival. -1 waits for ever."""
        ticket = _Ticket(())
        try:
            self._queue(ticket, wait_seconds)
            yield
        finally:
            self._leave(ticket)

    def _queue(self, ticket: _Ticket, wait_seconds: float) -> None:
        """Return with the turn."""
        with self._mutex:
            if self._holder is None:
                self._holder = ticket
                return
            if self._holder.thread == ticket.thread:
                raise nested_call()
            ticket.wake = threading.Lock()
            ticket.wake.acquire()
            self._waiting.append(ticket)
        if ticket.wake.acquire(timeout=wait_seconds):
            return
        with self._mutex:
            if not ticket.taken and self._holder is not ticket:
                self._waiting.remove(ticket)
                raise StorageFailed("storage_busy", f"waited {wait_seconds:g} s for another write")
        ticket.wake.acquire()  # it is being committed, so only the outcome will do

    def _lead(self, leader: _Ticket) -> None:
        # Ctrl-C interrupts the main thread, and that must not cost others their outcomes.
        if not self._waiting or leader.thread == threading.main_thread().ident:
            leader.outcomes = self._commit(leader.requests)
            return
        with self._mutex:
            followers = [ticket for ticket in self._waiting if ticket.requests]
            others = [ticket for ticket in self._waiting if not ticket.requests]
            self._waiting = deque(followers + others)
            for ticket in followers:
                ticket.taken = True
        group = [leader, *followers]
        outcomes = self._commit([request for ticket in group for request in ticket.requests])
        # Only now: a caller who hears "accepted" may discard its copy.
        start = 0
        for ticket in group:
            ticket.outcomes = outcomes[start : (start := start + len(ticket.requests))]

    def _leave(self, ticket: _Ticket) -> None:
        with self._mutex:
            if self._holder is ticket:
                self._holder = self._waiting.popleft() if self._waiting else None
                if self._holder:
                    self._holder.wake.release()
            elif ticket in self._waiting:  # interrupted
                self._waiting.remove(ticket)


def nested_call() -> InvalidRequest:
    return InvalidRequest("this would wait for its own transaction; call the method on `tx`")
