"""Between an event loop and the threads that wait for the disk."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

from reservoir.engine import Engine
from reservoir.writer import Request

T = TypeVar("T")

Run = Callable[[Callable[[], Any]], Awaitable[Any]]

_Queued = list[tuple[Request, asyncio.Future[Any]]]


class Gatherer:
    """Collects the requests of many tasks, and crosses to the writing thread once for them all."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._writer = ThreadPoolExecutor(1, "reservoir-writer")
        self._queued: _Queued = []
        self._busy = False

    def submit(self, request: Request) -> asyncio.Future[Any]:
        """The future's result is the outcome, even if that is an exception."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._queued.append((request, future))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._dispatch, loop)
        return future

    async def close(self) -> None:
        """Answer what has been submitted. The caller sees to it that nothing more is."""
        if self._busy:
            await self.submit(lambda write: None)
        self._writer.shutdown(wait=False)

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        # A caller that is cancelled before this point stores nothing.
        group = [queued for queued in self._queued if not queued[1].cancelled()]
        self._queued = []
        if group:
            self._writer.submit(self._commit, loop, group)
        else:
            self._busy = False

    def _commit(self, loop: asyncio.AbstractEventLoop, group: _Queued) -> None:
        try:
            outcomes = self._engine.perform_all([request for request, _ in group])
        except Exception as error:
            outcomes = [error] * len(group)
        call_on(loop, self._answer, loop, group, outcomes)

    def _answer(self, loop: asyncio.AbstractEventLoop, group: _Queued, outcomes: list[Any]) -> None:
        for (_, future), outcome in zip(group, outcomes, strict=True):
            if not future.cancelled():
                future.set_result(outcome)
        # After the tasks just woken, so that their next requests join the same group.
        loop.call_soon(self._dispatch, loop)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is left to tell
        loop.call_soon_threadsafe(callback, *args)


@asynccontextmanager
async def entered(manager: AbstractContextManager[T]) -> AsyncIterator[tuple[T, Run]]:
    """Enter, use and leave a blocking `with` on one thread of its own, even if cancelled."""
    loop = asyncio.get_running_loop()
    thread, stack = ThreadPoolExecutor(1, "reservoir-transaction"), ExitStack()
    ended = False

    async def run(action: Callable[[], Any]) -> Any:
        # Afterwards the action only raises, to say that its transaction is over.
        return await loop.run_in_executor(None if ended else thread, action)

    error: BaseException | None = None
    try:
        yield await run(lambda: stack.enter_context(manager)), run
    except BaseException as raised:
        error = raised
        raise
    finally:
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        leaving = loop.run_in_executor(thread, stack.__exit__, *details)
        thread.shutdown(wait=False)
        try:
            await asyncio.shield(leaving)
        finally:
            ended = True
