"""An engine as an event loop uses it: nothing here blocks the loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import ContextVar
from typing import Any, TypeVar, TypeVarTuple

from reservoir.engine import bridge
from reservoir.engine.engine import Engine
from reservoir.engine.turn import nested_call
from reservoir.engine.waiting import Patience
from reservoir.engine.writer import Request
from reservoir.model.batches import Batch
from reservoir.model.errors import ReservoirClosed

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# A batch up to this size is compressed on the loop, in about a tenth of a millisecond. The writing
# thread would have to win the GIL back from the loop after each body, so it gets only larger ones.
_COMPRESS_ON_LOOP_BYTES = 64 * 1024

# The transactions that this task is inside, or was started inside.
_inside: ContextVar[tuple[object, ...]] = ContextVar("transactions", default=())


class _OnLoop:
    """The parts of a handle that belong to one event loop. They are made anew for the next."""

    def __init__(self, gatherer: bridge.Gatherer) -> None:
        self.gatherer = gatherer
        self.loop = gatherer.loop
        self.one_transaction = asyncio.Lock()
        self.open_transaction: object = None


class AsyncEngine:
    """What an `AsyncReservoir` and its streams share. Use it from one event loop at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._closing = False
        self._latest: _OnLoop | None
        self._start_process()

    def append(self, batch: Batch, wait_seconds: float) -> Any:
        # Without its parts, as after a fork, `engine.writer` would open the file on the loop.
        may_compress = batch.may_compress and self.engine.has_parts
        if may_compress and sum(batch.sizes) <= _COMPRESS_ON_LOOP_BYTES:
            self.engine.writer.compress(batch)
        return self.submit(batch, wait_seconds)

    def submit(
        self, request: Request, wait_seconds: float = 0, events_in: str | None = None
    ) -> Any:
        """Like `Writer.perform`, but returns an awaitable outcome.

        It is not `async`, which saves a coroutine on each call.
        """
        if wait_seconds != 0:
            return self._keep_trying(request, Patience(wait_seconds), events_in)
        self._check_may_write()
        return self._here().gatherer.submit(request)

    async def read_in_thread(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        self._check_open()
        return await asyncio.get_running_loop().run_in_executor(self._threads, action, *args)

    async def write_in_thread(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        self._check_may_write()
        return await self.read_in_thread(action, *args)

    async def stepping(self, steps: Iterator[T]) -> AsyncIterator[T]:
        """Takes each step in a thread. Long work so gives way to others, and can be cancelled."""
        while (done := await self.read_in_thread(next, steps, None)) is not None:
            yield done

    async def to_the_end(self, writes: Iterator[T]) -> T:
        """Takes every step, of which there must be one, and returns the last."""
        self._check_may_write()
        async for done in self.stepping(writes):
            last = done
        return last

    @asynccontextmanager
    async def writing(
        self, transaction: AbstractContextManager[T]
    ) -> AsyncIterator[tuple[T, bridge.RunInBlock]]:
        self._check_may_write()
        here = self._here()

        def is_abandoned() -> bool:
            # A stopped loop may run again, unless the handle has since been used on another loop.
            return here.loop.is_closed() or not (here.loop.is_running() or self._latest is here)

        async with here.one_transaction, bridge.entered(transaction, is_abandoned) as (tx, run):
            here.open_transaction = tx
            outside = _inside.set((*_inside.get(), tx))
            try:
                yield tx, run
            finally:
                here.open_transaction = None
                with suppress(ValueError):  # another task, or the garbage collector, is ending it
                    _inside.reset(outside)

    def reading(
        self, view: AbstractContextManager[T]
    ) -> AbstractAsyncContextManager[tuple[T, bridge.RunInBlock]]:
        self._check_open()
        return bridge.entered(view, asyncio.get_running_loop().is_closed)

    async def close(self) -> None:
        self._follow_fork()
        self._check_not_nested()
        if not await self.engine.consumers.stop_async():
            return
        self._closing = True
        here = self._here()
        here.gatherer.flush()
        # A thread does the closing, so that it finishes even if this task or its loop does not.
        await asyncio.shield(here.loop.run_in_executor(None, self._close))

    async def _keep_trying(
        self, request: Request, patience: Patience, events_in: str | None
    ) -> Any:
        self._check_may_write()
        if not self.engine.has_parts:
            await self.read_in_thread(self.engine.open_in_child)
        with self.listening(events_in) as changed:
            while True:
                changed.clear()
                outcome = await self.submit(request)
                if not (pause_seconds := patience.pause_after(outcome)):
                    return outcome
                timer = asyncio.get_running_loop().call_later(pause_seconds, changed.set)
                try:
                    await changed.wait()
                finally:
                    timer.cancel()

    @contextmanager
    def listening(self, stream: str | None) -> Iterator[asyncio.Event]:
        """An event that is set whenever a claim on that stream, or else an append, may succeed."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            # Callbacks would pile up on a loop that has stopped. If it runs again, the thread that
            # watches the file rings again.
            if loop.is_running():
                bridge.call_on(loop, changed.set)

        with self.engine.writer.listeners.listening(wake, stream):
            yield changed

    def _here(self) -> _OnLoop:
        if self._latest is None or self._latest.loop is not asyncio.get_running_loop():
            self._latest = _OnLoop(bridge.Gatherer(self.engine, self._writing_thread))
        return self._latest

    def _close(self) -> None:
        with self._one_close:
            self._threads.shutdown()
            self._writing_thread.end(self.engine.close)

    def _start_process(self) -> None:
        self._forks = self.engine.forks
        self._writing_thread = bridge.WritingThread()
        self._threads = ThreadPoolExecutor(8, "reservoir")
        self._latest = None
        self._one_close = threading.Lock()

    def _follow_fork(self) -> None:
        """A forked child has none of its parent's threads."""
        if self._forks != self.engine.forks:
            self._start_process()

    def _check_open(self) -> None:
        self._follow_fork()
        if self._closing:
            raise ReservoirClosed

    def _check_may_write(self) -> None:
        self._check_open()
        if self._latest and self._latest.open_transaction:
            self._check_not_nested()

    def _check_not_nested(self) -> None:
        if (tx := self._here().open_transaction) and tx in _inside.get():
            raise nested_call()


class BorrowedEngine(AsyncEngine):
    """A `Reservoir`'s engine, on a loop that `consume` has made for itself."""

    async def read_in_thread(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        # Executors refuse work once the main thread has ended, and a consumer's may outlive it.
        # Its reads are few and short, and no caller waits on this loop.
        return action(*args)

    def give_back(self) -> None:
        self._writing_thread.end(lambda: None)
