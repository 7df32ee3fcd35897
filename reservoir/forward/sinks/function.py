"""A Python function as the downstream."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from reservoir.forward.sinks.base import Failure, FailureKind, Sink, describe, presentable
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event
from reservoir.model.limits import MIB, checked_seconds


class BadEvent(Exception):
    """Raise this from a handler to dead-letter the event, with the message as the reason."""


class Outage(Exception):
    """Raise this from a handler to back the whole loop off. It is never the event's fault."""

    def __init__(self, message: str = "", *, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = checked_seconds("retry_after_seconds", retry_after_seconds)


def _failure_from(error: BaseException) -> Failure:
    if isinstance(error, BadEvent):
        return Failure(FailureKind.REJECTED, presentable(str(error)) or "BadEvent")
    if isinstance(error, Outage):
        return Failure(FailureKind.OUTAGE, describe(error), error.retry_after_seconds)
    return Failure(FailureKind.FAILED, describe(error), raised=error)


class FunctionSink(Sink):
    """With `batch_events`, the function gets a list, even of one event."""

    def __init__(
        self,
        function: Callable[[Any], object],
        max_threads: int,
        batch_events: int | None = None,
        batch_bytes: int | None = None,
    ) -> None:
        if not callable(function):
            raise InvalidRequest("a sink is an HttpSink, a NatsSink or a function of one event")
        if batch_events is not None:
            self._limit_batches(batch_events, MIB if batch_bytes is None else batch_bytes)
        elif batch_bytes is not None:
            raise InvalidRequest("batch_bytes needs batch_events")
        self.name = getattr(function, "__qualname__", type(function).__qualname__)
        self._function = function
        self._takes_lists = batch_events is not None
        self._is_async = inspect.iscoroutinefunction(function)
        self._max_threads = max_threads
        self._threads = 0
        self._queue: SimpleQueue[tuple[Callable[[], object], Future[object]] | None] = SimpleQueue()
        # By their events' ids, while they are queued or running.
        self._calls: dict[tuple[str, ...], Future[object]] = {}
        self._awaited = 0  # the calls that have not timed out

    @property
    def _stuck_sends(self) -> int:
        return max(len(self._calls) - self._awaited, 0)

    async def send(self, events: list[Event]) -> Failure | None:
        # The function may change its list, and the forwarder still needs this one.
        call = partial(self._function, events.copy() if self._takes_lists else events[0])
        try:
            result = call() if self._is_async else await self._in_thread(call, events)
            # A lambda around an async function returns work that has not been done yet.
            if inspect.isawaitable(result):
                result = await result
        except (Exception, SystemExit) as error:
            return _failure_from(error)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            return Failure(FailureKind.OUTAGE, "the function is a generator, so its body never ran")
        return result if isinstance(result, Failure) else None

    async def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    async def _in_thread(self, work: Callable[[], object], events: list[Event]) -> object:
        # A thread cannot be interrupted. A retry joins the call that timed out, if that is still
        # running, so an event that hangs takes one thread and not all of them.
        ids = tuple(event.id for event in events)
        call = self._calls.get(ids)
        if call is None:
            if self._stuck_sends >= self._max_threads:
                # These events would time out too, and be blamed for a call that was never made.
                raise Outage("every thread is still in a call that timed out")
            call = self._calls[ids] = Future()
            call.add_done_callback(lambda _: self._calls.pop(ids))
            self._queue.put((partial(copy_context().run, work), call))
            if self._threads < min(len(self._calls), self._max_threads):
                self._threads += 1
                # A ThreadPoolExecutor would make the interpreter wait for a stuck call at exit.
                threading.Thread(target=self._work, name="reservoir-forward", daemon=True).start()
        self._awaited += 1
        try:
            return await asyncio.wrap_future(call)
        finally:
            self._awaited -= 1

    def _work(self) -> None:
        for work, call in iter(self._queue.get, None):
            if call.set_running_or_notify_cancel():
                try:
                    result = work()
                except BaseException as error:
                    result = _failure_from(error)
                call.set_result(result)
