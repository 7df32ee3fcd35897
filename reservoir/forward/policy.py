"""What to claim, what to send next, and what becomes of each event. No I/O and no clock.

    what happened                       the event
    delivered                           is acknowledged
    rejected                            is dead-lettered; a batch is halved first
    failed, and `evidence` blames it    is dead-lettered
    failed                              is tried again: straight after the next delivery while it
                                        lacks strikes, else after its own backoff
    claimed after a lapsed lease        is held and sent alone, so that a crash blames no other
    claimed after `max_lapses` of them  is dead-lettered unsent

`pace` decides how fast the loop goes. In strict order a failure is never blamed on the event,
since no later one may be tried.
"""

import heapq
import math
from collections import deque
from enum import Enum, auto
from itertools import groupby, takewhile
from random import Random
from typing import NamedTuple

from reservoir.events import Event
from reservoir.forward.evidence import Evidence
from reservoir.forward.pace import Pace, State, backoff_seconds
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sink import Failure, Kind, Sink
from reservoir.limits import MIB

CLAIM_BYTES = 4 * MIB
MIN_CLAIM_EVENTS = 32
MAX_CLAIM_EVENTS = 1_000
# Claims are sized to last about this long: each costs a sync, but a crash strands all it holds.
CLAIM_SECONDS = 0.25
SLOW_FAILURE_SECONDS = 2.0


class Action(Enum):
    ACK = auto()
    RETRY = auto()
    DEAD_LETTER = auto()


class Verdict(NamedTuple):
    action: Action
    events: list[Event]
    error: str | None = None
    delay_seconds: float = 0.0


class Claim(NamedTuple):
    limit: int
    depth: float = 0.0  # where in the backlog: 0 is the oldest event, and 1 the newest


class Send(NamedTuple):
    events: list[Event]
    started_at: float
    deliveries_before: int
    probe: bool
    alone: bool


class Policy:
    """Holds claimed events until it has added a verdict on each to `verdicts`."""

    def __init__(
        self, settings: ForwardSettings, sink: Sink, random: Random, *, outbox: bool = False
    ) -> None:
        self._settings = settings
        self._sink = sink
        self._random = random
        self._outbox = outbox  # nothing may be dead-lettered there
        self._evidence = Evidence(settings)
        self.pace = Pace(settings, random)
        self.verdicts: list[Verdict] = []
        self.in_flight = 0

        self._ready: deque[list[Event]] = deque()
        # Failed events that are kept at hand for the next delivery: (due, seq, event, error).
        self._resting: list[tuple[float, int, Event, str]] = []
        self._trial_bytes: dict[int, int] = {}  # by seq: those, and the same ones being resent
        self._probe_depth = self._answered_depth = 1.0
        self._probe_out = self._alone_out = self._lapsed_is_next = self._stopped = False

        busy_events = 2 * settings.concurrency * sink.batch_events
        self._least_claim = min(max(busy_events, MIN_CLAIM_EVENTS), 10_000)
        self._claim_events = self._least_claim
        self._claimed_at = -math.inf
        self._refill_at_sends = 0
        self._backlog_is_short = False

    # Claiming

    def wanted(self, now: float, *, settled: bool) -> Claim | None:
        """The claim to make now, if any. `settled` is whether all verdicts are on disk."""
        if self._stopped or self._alone_out or now < self.pace.paused_until:
            return None
        probing = self.pace.state is not State.FLOWING
        if not (probing or self._lapsed_is_next or self._settings.ordered):
            return Claim(self._claim_events) if len(self._ready) <= self._refill_at_sends else None
        must_be_idle = self._lapsed_is_next or self._settings.ordered
        if self._ready or self._probe_out or not settled or (must_be_idle and self.in_flight):
            return None
        if probing and not self._settings.ordered:
            return Claim(1, depth=self._next_probe_depth())
        return Claim(1 if probing or self._lapsed_is_next else self._claim_events)

    def claimed(self, claim: Claim, events: list[Event], now: float) -> None:
        self._probe_depth = claim.depth or self._probe_depth
        if claim.limit > 1:
            self._size_next_claim(len(events) == claim.limit, now)
        if self._stopped or (claim.limit > 1 and self.pace.state is not State.FLOWING):
            self._hand_back(events)
            return
        events = [event for event in events if not self._condemned_by_lapses(event)]
        by_itself = claim.limit == 1 and not self.in_flight and not self._ready
        kept = events if by_itself else list(takewhile(lambda e: not self._lapsed(e), events))
        self._lapsed_is_next = len(kept) < len(events)
        self._hand_back(events[len(kept) :])

        if kept and self._evidence.needs_two_before(kept[0].seq):
            # The probe was one delivery. Another event goes first, to make the second.
            others = (n for n, e in enumerate(kept) if not self._evidence.needs_two_before(e.seq))
            kept.insert(0, kept.pop(next(others, 0)))
        sends: list[list[Event]] = []
        for suspected, run in groupby(kept, lambda event: event.seq in self._evidence.suspects):
            alike = list(run)
            sends += [[event] for event in alike] if suspected else self._sink.group(alike)
        self._ready += sends
        self._refill_at_sends = len(sends) // 2
        # Lapsed events come in runs, and a large claim would only be handed back again.
        self._lapsed_is_next |= any(map(self._lapsed, kept))

    def _next_probe_depth(self) -> float:
        """The newest event is the least likely to share a fault with the oldest.

        In case both ends are bad, every other probe goes anywhere, and a check goes back to the
        place where one of those was answered.
        """
        if self.pace.state is State.CHECKING:
            return self._answered_depth
        return self._random.random() if self.pace.waits % 2 else 1.0

    def _size_next_claim(self, was_full: bool, now: float) -> None:
        if was_full and now - self._claimed_at < CLAIM_SECONDS:
            wanted = min(2 * self._claim_events, MAX_CLAIM_EVENTS)
        else:
            wanted = self._claim_events // 2
        self._claim_events = max(wanted, self._least_claim)
        self._claimed_at = now
        self._backlog_is_short = not was_full

    def _lapsed(self, event: Event) -> bool:
        return event.lapses > 0 and self._settings.max_lapses is not None and not self._outbox

    def _condemned_by_lapses(self, event: Event) -> bool:
        if not self._lapsed(event) or event.lapses < (self._settings.max_lapses or 0):
            return False
        error = f"its lease ran out {event.lapses} times: it may be killing its consumer"
        self._decide(Action.DEAD_LETTER, [event], error)
        return True

    # Sending

    def next_send(self, now: float) -> Send | None:
        while self._rest_ends_at() <= now:
            # No witness came. By way of the file, so that operators can read the error.
            *_, event, error = heapq.heappop(self._resting)
            self._decide(Action.RETRY, [event], error)
        if now < self._next_send_at():
            return None
        events = self._ready.popleft()
        self._probe_out = self.pace.state is not State.FLOWING
        self._alone_out = self._goes_alone(events[0])
        self.in_flight += 1
        self.pace.sent(now)
        return Send(events, now, self._evidence.deliveries, self._probe_out, self._alone_out)

    def wake_at(self, now: float) -> float:
        """When the passing of time alone will next change an answer."""
        pause_ends_at = self.pace.paused_until if now < self.pace.paused_until else math.inf
        return min(self._next_send_at(), self._rest_ends_at(), pause_ends_at)

    def _rest_ends_at(self) -> float:
        return self._resting[0][0] if self._resting and not self._ready else math.inf

    def _next_send_at(self) -> float:
        if not self._ready or self._alone_out:
            return math.inf
        event = self._ready[0][0]
        if self.in_flight and self._goes_alone(event):
            return math.inf
        # The last few events are the only witnesses that there may be, so each is made to count.
        scarce = self._backlog_is_short and bool(self._trial_bytes)
        one_by_one = scarce and event.seq not in self._trial_bytes
        return self.pace.next_send_at(self.in_flight, one_by_one=one_by_one)

    def _goes_alone(self, event: Event) -> bool:
        suspect = self._evidence.suspects.get(event.seq)
        # If it kills the downstream, whatever is sent beside it would collect the same strikes.
        return self._lapsed(event) or (suspect is not None and suspect.drops > 1)

    # Judging

    def finished(self, send: Send, failure: Failure | None, now: float) -> None:
        self.in_flight -= 1
        self._probe_out &= not send.probe
        self._alone_out &= not send.alone
        if send.probe:
            self._answered_depth = 1.0 if failure else self._probe_depth
        if failure is None:
            self._delivered(send.events)
        elif failure.kind is Kind.REJECTED and (len(send.events) > 1 or not self._outbox):
            self._rejected(send.events, failure.error)
        else:
            self._failed(send, failure, now)
        if self._stopped:
            self.stop()

    def stop(self) -> None:
        """Hand back whatever is not being sent, and want no more."""
        self._stopped = True
        self._hand_back_ready()
        self._hand_back_resting()

    def _delivered(self, events: list[Event]) -> None:
        self.pace.answered()
        for event in events:
            self._evidence.delivered(event.seq)
        self._decide(Action.ACK, events)
        self._ready.extendleft([event] for *_, event, _ in self._resting)
        self._resting.clear()

    def _rejected(self, events: list[Event], error: str) -> None:
        self.pace.answered()
        if half := len(events) // 2:
            self._ready.extendleft([events[half:], events[:half]])
        else:
            self._decide(Action.DEAD_LETTER, events, error)

    def _failed(self, send: Send, failure: Failure, now: float) -> None:
        was = self.pace.state
        slow = now - send.started_at > SLOW_FAILURE_SECONDS
        untried = send.events[0].seq not in self._evidence.suspects
        self.pace.failed(failure, now, untried=untried, probe=send.probe)
        if self._settings.ordered:
            self._decide(Action.RETRY, send.events, failure.error)
        elif send.probe and was is State.BACKOFF and not slow:
            # No backoff of its own, so that it is ready as soon as the downstream is.
            self._decide(Action.RETRY, send.events, failure.error)
        elif len(send.events) == 1:
            self._try_suspect(send, failure, now)
        elif self.pace.state is State.FLOWING:
            self._ready.extendleft([event] for event in reversed(send.events))
        else:
            self._decide(Action.RETRY, send.events, failure.error)
        if self.pace.state is not was or self._settings.ordered:
            self._hand_back_ready()
        if self.pace.state is State.BACKOFF:
            self._hand_back_resting()
            self._evidence.backed_off()

    def _try_suspect(self, send: Send, failure: Failure, now: float) -> None:
        [event] = send.events
        struck = self._evidence.failed(event.seq, failure.kind, send.deliveries_before)
        suspect = self._evidence.suspects[event.seq]
        backing_off = self.pace.state is State.BACKOFF
        if not backing_off and self._evidence.guilty(suspect):
            error = f"failed {suspect.strikes} times while others were delivered: {failure.error}"
            self._decide(Action.DEAD_LETTER, [event], error)
            return

        rest_seconds = backoff_seconds(self._settings, suspect.rests, self._random)
        if failure.retry_after_seconds:
            # If it is the only event that is told to wait, the others get a turn after the pause.
            rest_seconds += self.pace.paused_until - now
        suspect.rests += 1
        took_seconds = now - send.started_at
        if not backing_off:
            suspect.rested_seconds += max(rest_seconds, took_seconds)
        if took_seconds > SLOW_FAILURE_SECONDS:
            # An event that hangs must leave its place to the others for as long as it took it.
            self._decide(Action.RETRY, [event], failure.error, max(rest_seconds, took_seconds))
        elif backing_off or not self._evidence.needs_witnesses(suspect) or not self._keep(event):
            self._decide(Action.RETRY, [event], failure.error, rest_seconds)
        elif struck and self.pace.state is State.FLOWING:
            self._ready.appendleft([event])
        else:
            heapq.heappush(self._resting, (now + rest_seconds, event.seq, event, failure.error))

    def _keep(self, event: Event) -> bool:
        """Put a failed event on trial, if there is room."""
        sizes = self._trial_bytes
        has_room = len(sizes) < MAX_CLAIM_EVENTS and sum(sizes.values()) < CLAIM_BYTES
        if self._lapsed(event) or not (has_room or event.seq in sizes):
            return False
        sizes[event.seq] = event.size
        return True

    def _hand_back_ready(self) -> None:
        self._hand_back([event for events in self._ready for event in events])
        self._ready.clear()

    def _hand_back_resting(self) -> None:
        for *_, event, error in self._resting:
            self._decide(Action.RETRY, [event], error)
        self._resting.clear()

    def _hand_back(self, events: list[Event]) -> None:
        if events:
            self._decide(Action.RETRY, events)

    def _decide(
        self, action: Action, events: list[Event], error: str | None = None, delay: float = 0.0
    ) -> None:
        for event in events:
            self._trial_bytes.pop(event.seq, None)
            if action is Action.DEAD_LETTER:
                self._evidence.forget(event.seq)
        self.verdicts.append(Verdict(action, events, error, delay))
