"""The claimed events that are waiting to be sent, and the verdicts on those that have left. No I/O.

Most are *ready*. One that has failed may be *resting*: it is kept in memory so that it can be sent
again straight after the next delivery, which is the quickest way to learn whose fault it was.
"""

import heapq
import math
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from reservoir.forward.rules.planner import CLAIM_BYTES, MAX_CLAIM_EVENTS
from reservoir.model.events import Event


class Action(Enum):
    ACK = auto()
    RETRY = auto()
    DEAD_LETTER = auto()


class Verdict(NamedTuple):
    action: Action
    events: list[Event]
    error: str | None = None
    delay_seconds: float = 0.0


class Hand:
    def __init__(self) -> None:
        self.ready: deque[list[Event]] = deque()  # each is one send
        self.verdicts: list[Verdict] = []
        self.kept_bytes: dict[int, int] = {}  # by seq: failed events, resting or being resent
        self._resting: list[tuple[float, int, Event, str]] = []  # (until, seq, event, error)

    def keep(self, event: Event) -> bool:
        """Make room for a failed event, if there is any."""
        sizes = self.kept_bytes
        has_room = len(sizes) < MAX_CLAIM_EVENTS and sum(sizes.values()) < CLAIM_BYTES
        if has_room:
            sizes[event.seq] = event.size
        return event.seq in sizes

    def rest(self, event: Event, error: str, until: float) -> None:
        heapq.heappush(self._resting, (until, event.seq, event, error))

    def rest_ends_at(self) -> float:
        """Never while others are ready, since one of them may yet be delivered."""
        return self._resting[0][0] if self._resting and not self.ready else math.inf

    def end_rests(self, now: float) -> None:
        """Give back those that saw no delivery in time. That stores the error for operators."""
        while self.rest_ends_at() <= now:
            *_, event, error = heapq.heappop(self._resting)
            self.give_back([event], error)

    def wake_resting(self) -> None:
        self.ready.extendleft([event] for *_, event, _ in self._resting)
        self._resting.clear()

    def give_back_resting(self) -> None:
        for *_, event, error in self._resting:
            self.give_back([event], error)
        self._resting.clear()

    def give_back_ready(self) -> None:
        self.give_back([event for events in self.ready for event in events])
        self.ready.clear()

    def give_back(self, events: list[Event], error: str | None = None, delay: float = 0.0) -> None:
        if events:
            self.decide(Verdict(Action.RETRY, events, error, delay))

    def decide(self, verdict: Verdict) -> None:
        for event in verdict.events:
            self.kept_bytes.pop(event.seq, None)
        self.verdicts.append(verdict)
