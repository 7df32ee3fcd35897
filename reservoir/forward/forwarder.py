"""The delivery loop: it does what `rules/policy.py` says, and tells it what happened."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from reservoir.api.async_queue import AsyncQueue
from reservoir.api.asynchronous import engine_of
from reservoir.engine.bridge import call_on
from reservoir.forward.leases import LeaseHolder, earlier_rejections, is_missing_stream, look
from reservoir.forward.report import Report
from reservoir.forward.rules.pace import PaceState, backoff_seconds
from reservoir.forward.rules.planner import ClaimPlan
from reservoir.forward.rules.policy import Policy, Send
from reservoir.forward.rules.send_queue import Action, Outcome
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Failure, FailureKind, Sink, describe
from reservoir.forward.sinks.function import FunctionSink
from reservoir.forward.timers import Alarm, Timeouts
from reservoir.model.errors import InvalidRequest, StorageFailed
from reservoir.model.events import Event
from reservoir.storage.context import View

# The steps of a shutdown, which must add up to less than ten seconds.
FINISH_SENDS_SECONDS = 5.0
GIVE_BACK_SECONDS = 3.0
LET_GO_SECONDS = 0.5  # twice: for cancelled sends to end, and for the sink to close

TICK_SECONDS = 0.1  # the longest timer, since an injected clock need not keep pace with the loop
# While sends are under way, acks wait this long to share a commit. A crash repeats their events.
ACK_SECONDS = 0.025
MISSING_STREAM_SECONDS = 1.0  # how often it looks whether its stream has been made again


class Forwarder:
    """Delivers every event of one stream to `sink`, at least once.

    `buffer` is an `AsyncStream`, or an `AsyncReservoir` for its stream `default`.
    If the stream is dropped, it warns, and waits for another of that name.
    `sink` is an `HttpSink`, a `NatsSink`, or a plain or async function of one `Event`.
    """

    def __init__(
        self,
        buffer: AsyncQueue,
        sink: Sink | Callable[[Event], object],
        settings: ForwardSettings | None = None,
    ) -> None:
        if not isinstance(buffer, AsyncQueue):
            raise InvalidRequest(
                "a Forwarder needs an AsyncReservoir or a stream of one; any handle has consume()"
            )
        self._buffer = buffer
        self._settings = settings or ForwardSettings()
        if not isinstance(sink, Sink):
            sink = FunctionSink(sink, self._settings._sends_at_once)
        self._sink = sink
        self._report = Report(buffer._name, sink.name, engine_of(buffer).clock.time)
        self._started = self._stopping = False
        self._wake: Callable[[], object] = lambda: None

    async def run(self) -> None:
        """Deliver until `stop()`. If cancelled instead, it does not wait for sends under way."""
        if self._started:
            raise InvalidRequest("a Forwarder runs once; make a new one")
        self._started = True
        outbox, rejections = await look(self._buffer, self._survey)
        settings = replace(self._settings, ordered=True) if outbox else self._settings
        policy = Policy(
            settings,
            self._sink,
            Random(),
            outbox=outbox,
            remote=not isinstance(self._sink, FunctionSink),
            earlier_rejections=rejections,
        )
        loop = _DeliveryLoop(self._buffer, self._sink, policy, self._report)
        self._wake = partial(call_on, asyncio.get_running_loop(), loop.changed.set)
        self._report.started()
        deliveries, stream = engine_of(self._buffer).tally.deliveries, self._report.stream
        deliveries[stream] = self._report.delivery
        try:
            await loop.work_until(lambda: self._stopping)
            await loop.finish_sends()
        finally:
            if deliveries.get(stream) == self._report.delivery:  # or another has taken its place
                del deliveries[stream]
            await loop.close()

    def stop(self) -> None:
        """Make `run()` return within 10 s. Safe from any thread or a signal handler."""
        self._stopping = True
        self._wake()

    def _survey(self, view: View) -> tuple[bool, int]:
        return view.settings.owner is not None, earlier_rejections(view, self._report.stream)


class _DeliveryLoop:
    """`_step` never waits. Each send, and each job on the file, runs as a task of its own.

    With nothing to do it sets no timer, since a server may have hundreds of forwarders.
    """

    def __init__(self, buffer: AsyncQueue, sink: Sink, policy: Policy, report: Report) -> None:
        self._listening = partial(buffer._async.listening, buffer._name)
        self._sink = sink
        self._settings = settings = policy.settings
        self._report = report
        self._now = engine_of(buffer).clock.monotonic
        self._store = engine_of(buffer).store
        self._random = Random()
        self._policy = policy
        self._leases = LeaseHolder(buffer, settings, report, sink.batch_bytes)

        self.changed = asyncio.Event()
        self._alarm = Alarm(self.changed.set)
        self._timeouts = Timeouts()
        self._sends: dict[asyncio.Task[Failure | None], Send] = {}
        self._ended: deque[asyncio.Task[Failure | None]] = deque()
        self._jobs: dict[str, asyncio.Task[None]] = {}  # at most one each: claim, record, extend
        self._stream_changed = asyncio.Event()  # what an empty claim waits for
        self._fatal: BaseException | None = None
        self._extend_seconds = settings.lease_seconds / 3
        self._extended_at = self._recorded_at = self._storage_retry_at = self._now()
        self._storage_failures_in_a_row = 0

    async def work_until(self, done: Callable[[], bool]) -> None:
        while True:
            self.changed.clear()
            if self._fatal:
                fatal, self._fatal = self._fatal, None
                raise fatal
            if done():
                return
            if (sleep_seconds := self._step()) < math.inf:
                now = asyncio.get_running_loop().time()
                self._alarm.ring_by(now + min(sleep_seconds, TICK_SECONDS))
            await self.changed.wait()

    async def finish_sends(self) -> None:
        self._stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(FINISH_SENDS_SECONDS):
                await self.work_until(lambda: not self._sends)

    async def close(self) -> None:
        self._stop()
        abandoned = [task for task in self._sends if task.cancel()]
        for task in abandoned:
            self._leases.note(Outcome(Action.RETRY, self._sends.pop(task).events))
        try:
            if abandoned:
                await asyncio.wait(abandoned, timeout=LET_GO_SECONDS)
            self._storage_retry_at, self._storage_failures_in_a_row = self._now(), 0
            async with asyncio.timeout(GIVE_BACK_SECONDS):
                await self.work_until(lambda: not self._leases.held and not self._jobs)
        except TimeoutError:
            self._report.left_claimed(len(self._leases.held))
        finally:
            for job in self._jobs.values():
                job.cancel()
            self._report.in_flight = 0
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sink.close(), LET_GO_SECONDS)

    def _stop(self) -> None:
        self._policy.stop()
        self._stream_changed.set()

    def _step(self) -> float:
        """Start every send and job that is due. Returns the seconds until the next may be."""
        now, policy = self._now(), self._policy
        while self._ended:
            self._finish_send(self._ended.popleft(), now)
        # Claims find nothing during a pause, but what is already claimed must not go out either.
        terms = self._store.terms.get(self._report.stream)
        self._report.pause(is_paused := bool(terms and terms.delivery_paused_at))
        if is_paused:
            policy.give_back()
        while send := policy.next_send(now):
            task = asyncio.create_task(self._send(send))
            self._sends[task] = send
            task.add_done_callback(self._send_ended)
        self._report.in_flight = policy.in_flight
        for outcome in policy.outcomes:
            self._leases.note(outcome)
        policy.outcomes.clear()
        return min(self._start_jobs(now), policy.wake_at(now)) - now

    def _start_jobs(self, now: float) -> float:
        """Record outcomes, extend leases and claim events. Returns when to call it again."""
        if now < self._storage_retry_at:
            return self._storage_retry_at
        leases, again_at = self._leases, math.inf
        if leases.unrecorded and "record" not in self._jobs:
            if self._sends and now < self._recorded_at + ACK_SECONDS and leases.has_only_acks():
                again_at = self._recorded_at + ACK_SECONDS
            else:
                self._recorded_at = now
                self._start("record", leases.record())
        if leases.held and "extend" not in self._jobs:
            if now >= (extend_at := self._extended_at + self._extend_seconds):
                self._start("extend", self._extend())
            else:
                again_at = min(again_at, extend_at)
        recorded = not leases.unrecorded and "record" not in self._jobs
        # Stop claiming while outcomes cannot be recorded: a restart would repeat those deliveries.
        may_claim = "claim" not in self._jobs and (recorded or not self._storage_failures_in_a_row)
        if may_claim and (plan := self._policy.next_claim(now, recorded=recorded)):
            self._start("claim", self._claim(plan))
        return again_at

    async def _send(self, send: Send) -> Failure | None:
        self._timeouts.start(send.timeout_seconds)
        try:
            return await self._sink.send(send.events)
        except Exception as error:
            # An exception that one event provokes in a sink must not stop the other deliveries.
            return Failure(FailureKind.FAILED, describe(error))

    def _finish_send(self, task: asyncio.Task[Failure | None], now: float) -> None:
        timed_out = self._timeouts.end(task)
        if not (send := self._sends.pop(task, None)):
            return  # `close` cancelled this send, and has given its events back
        failure: Failure | None
        if timed_out:  # whatever it returned: a function may swallow its cancellation
            failure = Failure(FailureKind.FAILED, f"no answer within {send.timeout_seconds:g} s")
        elif task.cancelled():
            failure = Failure(FailureKind.FAILED, "it was cancelled")
        else:
            failure = task.result()
        self._policy.finished(send, failure, now)
        self._report.backing_off = self._policy.pace.state is PaceState.BACKOFF
        self._report.blocked = self._report.backing_off and self._settings.ordered
        self._report.rejects_all = self._policy.rejections.at_limit()
        self._report.sent(send.events, failure, now - send.started_at)

    async def _claim(self, plan: ClaimPlan) -> None:
        """A claim is never cancelled, since it may have been committed. `_stop` ends the wait."""
        with self._listening() as self._stream_changed:
            if not self._leases.held:
                self._extended_at = self._now()
            events = await self._leases.claim(plan)
            self._policy.claimed(plan, events, self._now())
            if not events and not self._policy.stopped:
                await self._stream_changed.wait()

    async def _extend(self) -> None:
        now = self._now()
        await self._leases.extend()
        self._extended_at = now

    def _start(self, name: str, job: Coroutine[Any, Any, None]) -> None:
        self._jobs[name] = asyncio.create_task(job)
        self._jobs[name].add_done_callback(lambda _: self._job_ended(name))

    def _send_ended(self, task: asyncio.Task[Failure | None]) -> None:
        self._ended.append(task)
        self.changed.set()

    def _job_ended(self, name: str) -> None:
        job = self._jobs.pop(name)
        error = None if job.cancelled() else job.exception()
        if isinstance(error, StorageFailed):
            self._report.storage_failed(error)
            delay = backoff_seconds(self._settings, self._storage_failures_in_a_row, self._random)
            self._storage_retry_at = self._now() + min(delay, self._extend_seconds)
            self._storage_failures_in_a_row += 1
        elif is_missing_stream(error):
            self._report.stream_missing()
            self._storage_retry_at = self._now() + MISSING_STREAM_SECONDS
        elif error:
            self._fatal = self._fatal or error
        elif name == "record":
            self._storage_failures_in_a_row = 0
        self.changed.set()
