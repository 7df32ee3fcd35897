"""The calls to `consume` that run on one handle, so that closing it can stop them cleanly."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar

# A consumer stops within this time, unless its loop is blocked or no longer runs.
STOP_SECONDS = 10.0

# Set in a consumer's task, and so in its handlers, which inherit the context.
_inside: ContextVar[Future[None] | None] = ContextVar("consumer", default=None)


class Consumers:
    def __init__(self) -> None:
        self._stops: dict[Future[None], Callable[[], None]] = {}  # the future ends with its call
        self.close_is_owed = False  # a handler has called `close`, and its consumer must finish it

    @contextmanager
    def running(self, stop: Callable[[], None]) -> Iterator[None]:
        ended: Future[None] = Future()
        outside = _inside.set(ended)
        try:
            self._stops[ended] = stop
            yield
        finally:
            self._stops.pop(ended, None)
            ended.set_result(None)
            _inside.reset(outside)

    def stop(self) -> bool:
        """Wait for all to stop. A handler cannot wait for its own consumer, so it gets False."""
        if (stopping := self._ask_to_stop()) is None:
            return False
        wait(stopping, STOP_SECONDS)
        return True

    async def stop_async(self) -> bool:
        if (stopping := self._ask_to_stop()) is None:
            return False
        if stopping:
            await asyncio.wait(map(asyncio.wrap_future, stopping), timeout=STOP_SECONDS)
        return True

    def _ask_to_stop(self) -> list[Future[None]] | None:
        stops = self._stops.copy()
        for stop in stops.values():
            stop()
        if _inside.get() in stops:
            self.close_is_owed = True
            return None
        return list(stops)
