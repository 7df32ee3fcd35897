"""Group commit: callers that arrive during one sync share the next.

Callers stand in a line, and the first has the *turn*: the right to write. It is the leader: it
commits its own requests and, unless it is the main thread, those of the callers behind it. They are
then woken one after another, each by the one before, so that they do not fight for the GIL and most
are back in time for the next group. A lone caller waits for nothing, and there is no extra thread.

An exception from a signal handler can arrive between any two lines here. So there is no lock that
it could leave held: each change to the line is one atomic operation on a list, leaving can be
repeated, and those who wait clear away a caller that has left.
"""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from reservoir.interrupts import interrupt_safe
from reservoir.model.errors import InvalidRequest, StorageFailed
from reservoir.storage.sqlite.database import BUSY_SECONDS

T = TypeVar("T")

# How often a waiting caller checks the line, in case an interrupt kept it from being woken.
_LOOK_SECONDS = 0.1


class _Ticket:
    """One caller's place in the line."""

    __slots__ = ("_untaken", "bell", "has_left", "is_urgent", "outcomes", "requests", "thread")

    def __init__(self, requests: Sequence[Any], is_urgent: bool = False) -> None:
        self.requests = requests  # empty if the caller wants the turn for itself
        self.outcomes: list[Any] | None = None
        self.thread = threading.get_ident()
        self.bell: SimpleQueue[None] | None = None  # wakes the caller; made only if it has to wait
        self.is_urgent = is_urgent
        self.has_left = False
        self._untaken = {"requests": True}

    def take(self) -> bool:
        """True only once: either a leader takes the requests, or their caller gives up waiting."""
        return self._untaken.pop("requests", False)


class GroupCommit(Generic[T]):
    def __init__(self, commit: Callable[[Sequence[T]], list[Any]]) -> None:
        """`commit` returns an outcome for each request: its result, or an exception."""
        self._commit = commit
        self._line: list[_Ticket] = []

    def submit(self, requests: Sequence[T]) -> list[Any]:
        ticket = _Ticket(requests)
        try:
            self._wait_for_turn(ticket, BUSY_SECONDS)
            if ticket.take():
                self._lead(ticket)
            self._leave(ticket)
        except BaseException:
            ticket.has_left = True  # before any call, in which a second interrupt could land
            self._leave(ticket)
            raise
        if ticket.outcomes is None:
            raise StorageFailed("outcome_unknown", "the thread that was committing was interrupted")
        return ticket.outcomes

    @interrupt_safe
    def turn(
        self, wait_seconds: float = BUSY_SECONDS, *, urgent: bool = False
    ) -> Generator[None, None, None]:
        """Wait in line, then hold the turn alone. `urgent` is for a close or a fork."""
        ticket = _Ticket((), urgent)
        try:
            self._wait_for_turn(ticket, wait_seconds)
            yield
            self._leave(ticket)
        except BaseException:
            ticket.has_left = True
            self._leave(ticket)
            raise

    def is_wanted_urgently(self) -> bool:
        """Whether a close or a fork is waiting for the turn."""
        return any(ticket.is_urgent and not ticket.has_left for ticket in self._line[1:])

    def _wait_for_turn(self, ticket: _Ticket, wait_seconds: float) -> None:
        self._line.append(ticket)
        if self._line[0] is ticket:
            return
        ticket.bell = SimpleQueue()
        deadline = time.monotonic() + wait_seconds
        while (first := self._first()) is not ticket:
            if first and first.thread == ticket.thread:
                raise nested_call()
            # If a leader has already taken the requests, they may be stored, so keep waiting.
            if time.monotonic() >= deadline and ticket.take():
                raise StorageFailed("storage_busy", f"waited {wait_seconds:g} s for another write")
            try:
                ticket.bell.get(timeout=_LOOK_SECONDS)
            except Empty:
                continue

    def _lead(self, leader: _Ticket) -> None:
        # The main thread never commits for others: Ctrl-C would leave their outcomes unknown.
        if len(self._line) == 1 or leader.thread == threading.main_thread().ident:
            leader.outcomes = self._commit(leader.requests)
            return
        behind = takewhile(lambda ticket: ticket.requests, self._line[1:])
        group = [leader, *(ticket for ticket in behind if ticket.take())]
        outcomes = self._commit([request for ticket in group for request in ticket.requests])
        # Only now: a caller who hears "accepted" may discard its copy.
        start = 0
        for ticket in group:
            ticket.outcomes = outcomes[start : (start := start + len(ticket.requests))]

    def _leave(self, ticket: _Ticket) -> None:
        self._remove(ticket)
        if self._line and (first := self._first()) and first.bell is not None:
            first.bell.put(None)

    def _first(self) -> _Ticket | None:
        while (front := self._line[:1]) and front[0].has_left:
            self._remove(front[0])
        return front[0] if front else None

    def _remove(self, ticket: _Ticket) -> None:
        try:
            self._line.remove(ticket)
        except ValueError:
            return  # another thread has removed it


def nested_call() -> InvalidRequest:
    return InvalidRequest("this would wait for its own transaction; call the method on `tx`")
