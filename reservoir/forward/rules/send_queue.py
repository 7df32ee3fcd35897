"""The claimed events that are not being sent yet, and the outcomes of those that are done with.

Most are *ready* to be sent. One that has failed may be *waiting*: it stays claimed so that it can
be sent again straight after the next delivery, the quickest way to learn whose fault it was.
"""

import heapq
import math
from collections import deque
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from reservoir.forward.rules import failures
from reservoir.forward.rules.planner import CLAIM_BYTES, MAX_CLAIM_EVENTS
from reservoir.model.events import Event


class Action(Enum):
    ACK = auto()
    RETRY = auto()  # give the events back to the file, where they are pending again
    DEAD_LETTER = auto()


class Outcome(NamedTuple):
    action: Action
    events: list[Event]
    error: str | None = None
    delay_seconds: float = 0.0


class SendQueue:
    def __init__(self) -> None:
        self.ready: deque[list[Event]] = deque()  # each is one send
        self.outcomes: list[Outcome] = []
        self.kept_bytes: dict[int, int] = {}  # by seq: failed events, waiting or being resent
        self._waiting: list[tuple[float, int, Event, str]] = []  # (until, seq, event, error)

    def keep(self, event: Event) -> bool:
        """Reserve memory for keeping a failed event claimed, and say whether there was room."""
        sizes = self.kept_bytes
        has_room = len(sizes) < MAX_CLAIM_EVENTS and sum(sizes.values()) < CLAIM_BYTES
        if has_room:
            sizes[event.seq] = event.size
        return event.seq in sizes

    def wait_for_delivery(self, event: Event, error: str, until: float) -> None:
        heapq.heappush(self._waiting, (until, event.seq, event, error))

    def wait_ends_at(self) -> float:
        """No wait ends while other events are ready, since one of those may be delivered."""
        return self._waiting[0][0] if self._waiting and not self.ready else math.inf

    def end_waits(self, now: float) -> None:
        """Give back the events whose wait saw no delivery. That stores their errors in the file."""
        while self.wait_ends_at() <= now:
            *_, event, error = heapq.heappop(self._waiting)
            self.give_back([event], error)

    def resend_waiting(self) -> None:
        self.ready.extendleft([event] for *_, event, _ in self._waiting)
        self._waiting.clear()

    def give_back_waiting(self) -> None:
        for *_, event, error in self._waiting:
            self.give_back([event], error)
        self._waiting.clear()

    def give_back_ready(self) -> None:
        self.give_back([event for events in self.ready for event in events])
        self.ready.clear()

    def give_back(self, events: list[Event], error: str | None = None, delay: float = 0.0) -> None:
        """An error replaces the stored one, so it must carry that one's count of failures on."""
        for count, alike in groupby(events, failures.count):
            stored = error and failures.with_count(error, count)
            self.add_outcome(Outcome(Action.RETRY, list(alike), stored, delay))

    def add_outcome(self, outcome: Outcome) -> None:
        for event in outcome.events:
            self.kept_bytes.pop(event.seq, None)
        self.outcomes.append(outcome)
