"""Calls that wait: an append for room, or a claim for events.

Room depends on every stream and on the disk, so an append tries again after each of this handle's
commits, and at short intervals. A claim must cost nothing while its stream is empty, since hundreds
may be waiting. It is woken by a commit of this handle that changes its stream, or else by the one
thread that watches the file for all of them, without the write lock.
"""

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from reservoir.model.errors import CapacityRefused, ReservoirError
from reservoir.model.limits import checked_seconds
from reservoir.model.usage import Usage
from reservoir.storage.store import Store

POLL_SECONDS = 0.05
_LONGEST_SLEEP_SECONDS = 3600.0


class Listeners:
    def __init__(self, store: Store) -> None:
        self._store = store
        # By the stream in which they wait for events. Under None are those that wait for room.
        self._waiting: defaultdict[str | None, set[Callable[[], object]]] = defaultdict(set)
        self._bell: SimpleQueue[bool] = SimpleQueue()  # True wakes the thread, and False ends it
        self._has_thread = False
        self._end_thread = weakref.finalize(self, self._bell.put, False)
        self._end_thread.atexit = False

    @contextmanager
    def listening(self, listener: Callable[[], object], stream: str | None) -> Iterator[None]:
        try:
            self._waiting[stream].add(listener)
            if stream is not None:
                self._start_watching()
            yield
        finally:
            self._waiting[stream].discard(listener)

    def notify(self, changed_streams: Iterable[str]) -> None:
        if self._waiting:
            self._wake((None, *changed_streams))

    def close(self) -> None:
        self._wake(list(self._waiting))
        self._end_thread()

    def look(self) -> bool:
        """Wake the claims that may find something. Returns False if none is waiting."""
        if not (names := [name for name, some in list(self._waiting.items()) if name and some]):
            return False
        try:
            with self._store.read() as view:
                streams = view.books.streams
                names = [n for n in names if n not in streams or _may_have_events(streams[n])]
        except ReservoirError:
            pass  # all are woken, and so each meets the error itself
        self._wake(names)
        return True

    def _wake(self, streams: Iterable[str | None]) -> None:
        for stream in streams:
            for listener in tuple(self._waiting.get(stream, ())):
                listener()

    def _start_watching(self) -> None:
        if self._bell.empty():
            self._bell.put(True)
        if not self._has_thread:
            arguments = (weakref.ref(self), self._bell)
            threading.Thread(
                target=_watch, args=arguments, name="reservoir-watcher", daemon=True
            ).start()
            self._has_thread = True


def _may_have_events(stream: Usage) -> bool:
    """A leased event counts too, since its lease may have run out."""
    return bool(stream.pending_rows) and not stream.terms.delivery_paused_at


def _watch(reference: weakref.ref[Listeners], bell: SimpleQueue[bool]) -> None:
    """Holds the reservoir weakly, so that one that is never closed can still be collected."""
    while bell.get():
        is_wanted = True
        while is_wanted:
            time.sleep(POLL_SECONDS)
            listeners = reference()
            is_wanted = listeners is not None and listeners.look()
            del listeners
    bell.put(False)  # two claims that begin at once may each have started a thread


class Patience:
    """How long a call may go on trying."""

    def __init__(self, wait_seconds: float) -> None:
        self._deadline = time.monotonic() + checked_seconds("wait_seconds", wait_seconds)

    def pause_after(self, outcome: object) -> float:
        """The seconds to wait, unless woken, before trying again. Zero if this is the answer."""
        if isinstance(outcome, ReservoirError):
            may_change = isinstance(outcome, CapacityRefused) or outcome.reason == "storage_full"
            longest = POLL_SECONDS if may_change else 0
        else:
            longest = _LONGEST_SLEEP_SECONDS if outcome == [] else 0
        return max(min(self._deadline - time.monotonic(), longest), 0)
