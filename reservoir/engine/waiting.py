"""Waiting for room or events. This handle's commits wake a waiter; others' are found by polling."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reservoir.model.errors import CapacityRefused, ReservoirError
from reservoir.model.limits import checked_seconds

POLL_SECONDS = 0.05


class Listeners:
    def __init__(self) -> None:
        self._listeners: set[Callable[[], object]] = set()

    @contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.discard(listener)

    def notify(self) -> None:
        for listener in tuple(self._listeners):
            listener()


class Patience:
    """How long a call may go on trying."""

    def __init__(self, wait_seconds: float) -> None:
        self._deadline = time.monotonic() + checked_seconds("wait_seconds", wait_seconds)

    def pause_after(self, outcome: object) -> float:
        """The seconds to wait before trying again, or zero if this outcome is the answer."""
        if isinstance(outcome, ReservoirError):
            may_change = isinstance(outcome, CapacityRefused) or outcome.reason == "storage_full"
        else:
            may_change = outcome == []
        return max(min(self._deadline - time.monotonic(), POLL_SECONDS), 0) if may_change else 0
