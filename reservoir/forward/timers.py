"""Timers that are set for every send, but seldom ring.

Making and cancelling one of the loop's timers is dear beside a quick send, so these reuse one.
They run on the loop's clock, and never on an injected one.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Any


class Alarm:
    """Rings once, at the earliest time that was asked for, and forgets the later ones."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._callback = ring
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf

    def ring_by(self, at: float) -> None:
        if at < self._rings_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._rings_at = self._loop.call_at(at, self._ring), at

    def _ring(self) -> None:
        self._timer, self._rings_at = None, math.inf
        self._callback()


class Timeouts:
    """Cancels each task that runs for too long."""

    def __init__(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._alarm = Alarm(self._cancel_overdue)
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._expired: set[asyncio.Task[Any]] = set()

    def start(self, seconds: float) -> None:
        """Give the current task that long."""
        task = asyncio.current_task()
        assert task
        self._deadlines[task] = deadline = self._now() + seconds
        self._alarm.ring_by(deadline)

    def end(self, task: asyncio.Task[Any]) -> bool:
        """Forget a task, and say whether it was cancelled for taking too long."""
        self._deadlines.pop(task, None)
        if expired := task in self._expired:
            self._expired.remove(task)
        return expired

    def _cancel_overdue(self) -> None:
        now = self._now()
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[task]
            if task.cancel():  # or it has just ended, in time
                self._expired.add(task)
        self._alarm.ring_by(min(self._deadlines.values(), default=math.inf))
