"""Between an event loop and the threads that wait for the disk.

A loop can stop or close at any moment, and Ctrl-C can cut any of its callbacks short. Neither stops
a thread, so a thread does whatever must happen exactly once. What runs on the loop is safe to
repeat, and a timer repeats it for as long as a caller waits. A handle can later be used on another
loop, which needs nothing from the first.
"""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from reservoir.engine.engine import Engine
from reservoir.engine.writer import Request
from reservoir.model.errors import InvalidRequest

T = TypeVar("T")

RunInBlock = Callable[[Callable[[], Any]], Awaitable[Any]]

WATCH_SECONDS = 0.05


class WritingThread:
    """Runs jobs in order, for any loop. Unlike an executor's, its queue survives an interrupt."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._ended = False
        self._thread = threading.Thread(
            target=_work_through, args=(self._jobs,), name="reservoir-writer", daemon=True
        )
        self._thread.start()
        # The thread ends when this is collected, but not at exit: an exit handler that appends
        # would then wait for ever.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def start(self, job: Callable[[], None]) -> None:
        if self._ended:
            job()  # the file is closed, so the job will only be refused, and cannot block
        else:
            self._jobs.put(job)

    def end(self, last_job: Callable[[], None]) -> None:
        """Finish the jobs so far, and then run one that closes the file."""
        self._jobs.put(None)
        self._thread.join()
        try:
            last_job()
        finally:
            self._ended = True


def _work_through(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # holding it would keep an unclosed handle from being garbage collected


class Gatherer:
    """Collects the requests of one loop's tasks, and hands them to the thread as one group."""

    def __init__(self, engine: Engine, thread: WritingThread) -> None:
        self.loop = asyncio.get_running_loop()
        self._engine = engine
        self._thread = thread
        self._queued: deque[tuple[Request, asyncio.Future[Any]]] = deque()
        self._committing = False
        self._outcomes: deque[tuple[Sequence[asyncio.Future[Any]], list[Any]]] = deque()
        self._dispatch_is_coming = False
        self._watched_until = 0.0

    def submit(self, request: Request) -> asyncio.Future[Any]:
        """The future's result is the outcome, even if that is an exception."""
        if time.monotonic() >= self._watched_until:
            self._watch()
        future = self.loop.create_future()
        self._queued.append((request, future))
        if not self._dispatch_is_coming:
            self.loop.call_soon(self._dispatch)
            self._dispatch_is_coming = True
        return future

    def flush(self) -> None:
        """Have the thread commit what is queued."""
        self._thread.start(self._commit)

    def _dispatch(self) -> None:
        if not self._queued:
            self._dispatch_is_coming = False
        elif not self._committing:
            self.flush()

    def _commit(self) -> None:
        self._committing = True
        taken = [self._queued.popleft() for _ in range(len(self._queued))]
        # A caller that is cancelled before this point stores nothing.
        if group := [call for call in taken if not call[1].cancelled()]:
            requests, futures = zip(*group, strict=True)
            try:
                outcomes = self._engine.writer.submit(requests)
            except Exception as error:
                outcomes = [error] * len(group)
            self._outcomes.append((futures, outcomes))
        self._committing = False
        call_on(self.loop, self._answer)

    def _answer(self) -> None:
        while self._outcomes:
            for future, outcome in zip(*self._outcomes[0], strict=True):
                if not future.done():
                    future.set_result(outcome)
            self._outcomes.popleft()  # last, so that an interrupt above loses no outcome
        # This runs after the tasks just woken, so that their next requests join the same group.
        self.loop.call_soon(self._dispatch)

    def _watch(self) -> None:
        # The timer must fire well after `until`. If it fired before, its callback would conclude
        # that another timer is still to come, and would not set a new one.
        until = time.monotonic() + WATCH_SECONDS
        self.loop.call_later(2 * WATCH_SECONDS, self._make_up_for_interrupts)
        self._watched_until = until

    def _make_up_for_interrupts(self) -> None:
        # The thread moves a request through these three in this order, so none is missed.
        if self._queued or self._committing or self._outcomes:
            if time.monotonic() >= self._watched_until:
                self._watch()
            self._answer()


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is left to tell
        loop.call_soon_threadsafe(callback)


class _BlockThread:
    """Runs one blocking `with` for a task, and rolls it back if the task will never finish it."""

    def __init__(self, is_abandoned: Callable[[], bool]) -> None:
        self.stack = ExitStack()
        self.task_has_left = False
        self._is_abandoned = is_abandoned
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]] = SimpleQueue()
        self._mutex = threading.Lock()
        self._ended = False
        threading.Thread(target=self._serve, name="reservoir-transaction", daemon=True).start()

    async def run(self, action: Callable[[], Any]) -> Any:
        if (future := self._start(action, is_last=False)) is None:
            raise InvalidRequest("this transaction has ended; use it inside its `with` block")
        return await future

    async def leave(self, error: BaseException | None) -> None:
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        if leaving := self._start(lambda: self.stack.__exit__(*details), is_last=True):
            await asyncio.shield(leaving)
        elif error is None:
            raise _abandoned()

    def _start(self, action: Callable[[], Any], *, is_last: bool) -> asyncio.Future[Any] | None:
        future: Future[Any] = Future()
        with self._mutex:
            if self._ended:
                return None
            self._jobs.put((action, future, is_last))
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        while not (self._ended and self._jobs.empty()):
            try:
                action, future, is_last = self._jobs.get(timeout=WATCH_SECONDS)
            except Empty:
                self._undo_if_abandoned()
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except BaseException as error:
                    future.set_exception(error)
            if is_last:
                with self._mutex:
                    self._ended = True

    def _undo_if_abandoned(self) -> None:
        with self._mutex:
            if self._jobs.empty() and (self.task_has_left or self._is_abandoned()):
                self._ended = True
                self.stack.__exit__(InvalidRequest, _abandoned(), None)


def _abandoned() -> InvalidRequest:
    return InvalidRequest("the transaction was rolled back, because its event loop had stopped")


@asynccontextmanager
async def entered(
    manager: AbstractContextManager[T], is_abandoned: Callable[[], bool]
) -> AsyncIterator[tuple[T, RunInBlock]]:
    """Enter, use and leave a blocking `with` on one thread of its own, even if cancelled."""
    block = _BlockThread(is_abandoned)
    try:
        yield await block.run(lambda: block.stack.enter_context(manager)), block.run
    except GeneratorExit:
        raise  # the task is being collected, and can await nothing
    except BaseException as error:
        await block.leave(error)
        raise
    else:
        await block.leave(None)
    finally:
        block.task_has_left = True
