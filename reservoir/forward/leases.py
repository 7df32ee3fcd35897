"""The forwarder's dealings with the file: claim events, keep their leases, record verdicts."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress

from reservoir.aio import AsyncReservoir
from reservoir.errors import LeaseLost, StorageFailed
from reservoir.events import Event
from reservoir.forward.policy import CLAIM_BYTES, Action, Claim, Verdict
from reservoir.forward.report import Report
from reservoir.forward.settings import ForwardSettings

# A claim is never cancelled, since it may have been committed. This bounds the wait for one.
CLAIM_WAIT_SECONDS = 0.25
MAX_EVENTS_PER_CALL = 1_000


class Leases:
    def __init__(self, buffer: AsyncReservoir, settings: ForwardSettings, report: Report) -> None:
        self._buffer = buffer
        self._settings = settings
        self._report = report
        # By token too: after a lapse, an event that is still being sent can be claimed again.
        self.held: dict[tuple[int, int | None], Event] = {}
        self.unrecorded: list[Verdict] = []

    async def claim(self, claim: Claim) -> list[Event]:
        events = await self._claim_later(claim.depth) if claim.depth else []
        events = events or await self._buffer.claim(
            claim.limit,
            lease_seconds=self._settings.lease_seconds,
            wait_seconds=CLAIM_WAIT_SECONDS,
            max_bytes=CLAIM_BYTES,
            ordered=self._settings.ordered,
        )
        self.held.update(((event.seq, event.token), event) for event in events)
        return events

    async def _claim_later(self, depth: float) -> list[Event]:
        """One event at about that depth, or else ever further towards the head."""
        oldest = await self._buffer.events(state="pending", limit=1)
        if not oldest:
            return []
        async with self._buffer.read() as view:
            skip, step = round(depth * (view.last_seq - oldest[0].seq)), 1
        while skip > 0:
            after = oldest[0].seq + skip - 1
            lease_seconds = self._settings.lease_seconds
            if events := await self._buffer.claim(after=after, lease_seconds=lease_seconds):
                return events
            skip, step = skip - step, 2 * step
        return []

    async def extend(self) -> None:
        for events in _slices(list(self.held.values())):
            # A lost event is noticed, and counted, when its verdict is recorded.
            with suppress(LeaseLost):
                await self._buffer.extend(events, lease_seconds=self._settings.lease_seconds)

    async def record(self) -> None:
        """Write all verdicts so far. Those that storage refuses stay for the next call."""
        alike: defaultdict[tuple[Action, str | None, float], list[Event]] = defaultdict(list)
        for action, events, error, delay_seconds in self.unrecorded:
            alike[action, error, delay_seconds] += events
        self.unrecorded.clear()
        writes = [
            self._write(Verdict(action, part, error, delay_seconds))
            for (action, error, delay_seconds), events in alike.items()
            for part in _slices(events)
        ]
        # Together, so that they share a commit.
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _write(self, verdict: Verdict) -> None:
        lost = 0
        try:
            await self._call(verdict)
        except LeaseLost as error:
            lost = len(error.seqs)
        except StorageFailed:
            self.unrecorded.append(verdict)
            raise
        for event in verdict.events:
            del self.held[event.seq, event.token]
        self._report.recorded(verdict, lost)

    def _call(self, verdict: Verdict) -> Awaitable[int]:
        action, events, error, delay_seconds = verdict
        match action:
            case Action.ACK:
                return self._buffer.ack(events)
            case Action.RETRY:
                return self._buffer.retry(events, delay_seconds=delay_seconds, error=error)
            case Action.DEAD_LETTER:
                return self._buffer.dead_letter(events, error=error)


def _slices(events: list[Event]) -> list[list[Event]]:
    starts = range(0, len(events), MAX_EVENTS_PER_CALL)
    return [events[start : start + MAX_EVENTS_PER_CALL] for start in starts]
