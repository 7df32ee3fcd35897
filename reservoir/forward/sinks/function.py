"""A Python function as the downstream."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from reservoir.forward.sinks.base import Failure, FailureKind, Sink, describe, presentable
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event
from reservoir.model.limits import checked_seconds


class BadEvent(Exception):
    """Raise this from a sink function to dead-letter the event, with the message as the reason."""


class Outage(Exception):
    """Raise this from a sink function to back the whole loop off. It is never the event's fault."""

    def __init__(self, message: str = "", *, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = checked_seconds("retry_after_seconds", retry_after_seconds)


def _failure_from(error: BaseException) -> Failure:
    if isinstance(error, BadEvent):
        return Failure(FailureKind.REJECTED, presentable(str(error)) or "BadEvent")
    if isinstance(error, Outage):
        return Failure(FailureKind.OUTAGE, describe(error), error.retry_after_seconds)
    return Failure(FailureKind.FAILED, describe(error))


class FunctionSink(Sink):
    def __init__(self, function: Callable[[Event], object], max_threads: int) -> None:
        if not callable(function):
            raise InvalidRequest("a sink is an HttpSink, a NatsSink or a function of one event")
        self.name = getattr(function, "__qualname__", type(function).__qualname__)
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._max_threads = max_threads
        self._threads = 0
        self._queue: SimpleQueue[tuple[Event, Future[object]] | None] = SimpleQueue()
        self._calls: dict[str, Future[object]] = {}  # by event id, while queued or running

    async def send(self, events: list[Event]) -> Failure | None:
        [event] = events
        try:
            result = self._function(event) if self._is_async else await self._in_thread(event)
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

    async def _in_thread(self, event: Event) -> object:
        # A thread cannot be interrupted. A retry joins the call that timed out, if that is still
        # running, so an event that hangs takes one thread and not all of them.
        call = self._calls.get(event.id)
        if call is None:
            call = self._calls[event.id] = Future()
            call.add_done_callback(lambda _: self._calls.pop(event.id))
            self._queue.put((event, call))
            if self._threads < min(len(self._calls), self._max_threads):
                self._threads += 1
                # A ThreadPoolExecutor would make the interpreter wait for a stuck call at exit.
                threading.Thread(target=self._work, name="reservoir-forward", daemon=True).start()
        return await asyncio.wrap_future(call)

    def _work(self) -> None:
        for event, call in iter(self._queue.get, None):
            if call.set_running_or_notify_cancel():
                try:
                    result = self._function(event)
                except BaseException as error:
                    result = _failure_from(error)
                call.set_result(result)
