"""The forwarder's dealings with the file: claim events, keep their leases, record outcomes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from reservoir.api.async_queue import AsyncQueue
from reservoir.forward.report import Report
from reservoir.forward.rules.planner import CLAIM_BYTES, ClaimPlan
from reservoir.forward.rules.send_queue import Action, Outcome
from reservoir.forward.settings import ForwardSettings
from reservoir.model.errors import LeaseLost, ReservoirError, StorageFailed
from reservoir.model.events import Event
from reservoir.storage.context import View
from reservoir.storage.queue import backlog

T = TypeVar("T")

MAX_EVENTS_PER_CALL = 1_000


class LeaseHolder:
    def __init__(
        self, buffer: AsyncQueue, settings: ForwardSettings, report: Report, batch_bytes: int
    ) -> None:
        self._claim_bytes = max(CLAIM_BYTES, batch_bytes)
        self._buffer = buffer
        self._settings = settings
        self._report = report
        # By seq and token: if a lease runs out, an event still being sent can be claimed again.
        self.held: dict[tuple[int, int | None], Event] = {}
        # By action, error and delay, since events that have these in common are recorded together.
        self.unrecorded: defaultdict[tuple[Action, str | None, float], list[Event]] = defaultdict(
            list
        )

    async def claim(self, plan: ClaimPlan) -> list[Event]:
        events = await self._claim_later(plan.depth) if plan.depth else []
        if plan.after:
            events = await self._claim_after(plan.after)
        events = events or await self._buffer.claim(
            plan.limit,
            lease_seconds=self._settings.lease_seconds,
            max_bytes=self._claim_bytes,
            ordered=self._settings.ordered,
        )
        self.held.update(((event.seq, event.token), event) for event in events)
        return events

    async def _claim_later(self, depth: float) -> list[Event]:
        """Claim one event near `depth` (0 is the oldest, 1 the newest), or else an older one."""
        oldest = await self._buffer.events(state="pending", limit=1)
        if not oldest:
            return []
        last_seq = await look(self._buffer, partial(backlog.newest_seq, name=self._buffer._name))
        skip, step = round(depth * (last_seq - oldest[0].seq)), 1
        while skip > 0:
            if events := await self._claim_after(oldest[0].seq + skip - 1):
                return events
            skip, step = skip - step, 2 * step
        return []

    async def _claim_after(self, seq: int) -> list[Event]:
        return await self._buffer.claim(after=seq, lease_seconds=self._settings.lease_seconds)

    async def extend(self) -> None:
        for events in _slices(list(self.held.values())):
            try:
                await self._buffer.extend(events, lease_seconds=self._settings.lease_seconds)
            except ReservoirError as error:
                # A lost event is noticed, and counted, when its outcome is recorded.
                if not isinstance(error, LeaseLost) and not is_missing_stream(error):
                    raise

    def note(self, outcome: Outcome) -> None:
        self.unrecorded[outcome.action, outcome.error, outcome.delay_seconds] += outcome.events

    def has_only_acks(self) -> bool:
        return all(action is Action.ACK for action, _, _ in self.unrecorded)

    async def record(self) -> None:
        """Ack, retry or dead-letter as decided. What storage refuses stays for the next call."""
        writes = [
            self._write(Outcome(action, part, error, delay_seconds))
            for (action, error, delay_seconds), events in self.unrecorded.items()
            for part in _slices(events)
        ]
        self.unrecorded.clear()
        # The writes run together so that they share a commit.
        for result in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _write(self, outcome: Outcome) -> None:
        action, events, reason, delay = outcome
        lost = 0
        try:
            if action is Action.ACK:
                await self._buffer.ack(events)
            elif action is Action.RETRY:
                await self._buffer.retry(events, delay_seconds=delay, error=reason)
            else:
                await self._buffer.dead_letter(events, error=reason)
        except LeaseLost as error:
            lost = len(error.seqs)
        except StorageFailed as error:
            if action is Action.DEAD_LETTER and error.reason == "storage_full":
                # Waiting for room would stop the deliveries that free it, so retry the events.
                self._report.storage_failed(error)
                delay = self._settings.max_backoff_seconds
                await self._write(outcome._replace(action=Action.RETRY, delay_seconds=delay))
                return
            self.note(outcome)
            raise
        except ReservoirError as error:
            if not is_missing_stream(error):
                raise
            outcome = outcome._replace(events=[])  # they were dropped with their stream
        for event in events:
            del self.held[event.seq, event.token]
        self._report.recorded(outcome, lost)


def is_missing_stream(error: BaseException | None) -> bool:
    return isinstance(error, ReservoirError) and error.reason == "not_found"


async def look(queue: AsyncQueue, work: Callable[[View], T]) -> T:
    return await queue._async.read_in_thread(queue._engine.look, work)


def earlier_rejections(view: View, name: str) -> int:
    """How many events in a row were dead-lettered before this start, and still are."""
    stream = view.books.streams.get(name)
    return min(stream.dead_in_a_row, stream.dead_letter_rows) if stream else 0


def _slices(events: list[Event]) -> list[list[Event]]:
    starts = range(0, len(events), MAX_EVENTS_PER_CALL)
    return [events[start : start + MAX_EVENTS_PER_CALL] for start in starts]
