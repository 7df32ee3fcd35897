"""`consume`: a forwarder to a function, with the ways in which a program starts and stops one."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any

from reservoir.api.async_queue import AsyncQueue
from reservoir.api.consuming import ConsumeOptions, Handler
from reservoir.engine.async_engine import BorrowedEngine
from reservoir.engine.engine import Engine
from reservoir.engine.waiting import POLL_SECONDS
from reservoir.forward.forwarder import Forwarder
from reservoir.forward.leases import look
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.function import FunctionSink
from reservoir.model.errors import ReservoirClosed
from reservoir.signals import handling_signals


class Worker:
    def __init__(
        self,
        queue: AsyncQueue,
        handler: Handler,
        *,
        until_empty: bool = False,
        batch_events: int | None = None,
        batch_bytes: int | None = None,
        **named: Any,
    ) -> None:
        settings = ForwardSettings(**named)
        sink = FunctionSink(handler, settings._sends_at_once, batch_events, batch_bytes)
        self._queue = queue
        self._until_empty = until_empty
        self._forwarder = Forwarder(queue, sink, settings)
        self.stop = self._forwarder.stop

    async def run(self) -> None:
        """If cancelled, it lets the calls under way finish. A second cancellation does not."""
        with self._queue._engine.consumers.running(self.stop):
            running = asyncio.create_task(self._forwarder.run())
            try:
                poll_seconds = POLL_SECONDS if self._until_empty else None
                while not running.done():
                    if self._until_empty and await self._is_empty():
                        return
                    await asyncio.wait([running], timeout=poll_seconds)
            finally:
                self.stop()
                await running
            if self._until_empty and not await self._is_empty():
                raise ReservoirClosed("it was closed with events still pending")

    async def _is_empty(self) -> bool:
        name = self._queue._name
        return await look(self._queue, lambda view: not view.books.stream(name).pending_rows)


def run_blocking(engine: Engine, stream: str, handler: Handler, options: ConsumeOptions) -> None:
    """The loop gets a thread of its own, so that Ctrl-C interrupts only the wait for it."""
    borrowed = BorrowedEngine(engine)
    worker = Worker(AsyncQueue(borrowed, stream), handler, **options)
    ended: Future[None] = Future()

    def work() -> None:
        if ended.set_running_or_notify_cancel():
            try:
                asyncio.run(worker.run())
            except BaseException as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)
            borrowed.give_back()

    # A worker is meant to be stopped, but a run that was to empty the stream has then failed to.
    with _exiting_on_sigterm(128 + signal.SIGTERM if options.get("until_empty") else 0):
        try:
            threading.Thread(
                target=copy_context().run, args=[work], name="reservoir-consume", daemon=True
            ).start()
            wait([ended])
        finally:
            worker.stop()
            if not ended.cancel():  # which succeeds only if the thread has not begun
                wait([ended])
    ended.result()


def _exiting_on_sigterm(status: int) -> AbstractContextManager[None]:
    """By default SIGTERM kills at once, like a crash. A program's own handler is left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return nullcontext()
    return handling_signals(lambda *_: sys.exit(status), signal.SIGTERM)
