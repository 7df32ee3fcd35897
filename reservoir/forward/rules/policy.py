"""What to claim, what to send next, and what becomes of each event. No I/O and no clock.

An event is acknowledged when it is delivered, and otherwise tried again, however often. It is
dead-lettered for one of three reasons, and each needs a sign that the downstream is not to blame:

1. The downstream rejects it, and has not been rejecting everything (`rejections`).
2. It keeps failing while other events are delivered (`evidence`).
3. The process keeps dying while it alone is being sent (`crashes`).

Anything else is an outage. Then all events are given back to the file, and one at a time is sent
as a *probe*, ever more slowly, until one gets through. `pace` says when, and `planner` which.

A batch is never blamed: it is split until one event stands alone. In strict order no later event
may be tried, so the second reason never applies. In an outbox, none does.
"""

import math
from itertools import groupby, takewhile
from random import Random
from typing import NamedTuple

from reservoir.forward.rules.crashes import SURVIVAL_SECONDS, Crashes
from reservoir.forward.rules.pace import Pace, State, backoff_seconds
from reservoir.forward.rules.planner import Claim, Planner
from reservoir.forward.rules.rejections import Rejections
from reservoir.forward.rules.send_queue import Action, Hand, Verdict
from reservoir.forward.rules.strikes import Evidence
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Failure, Kind, Sink
from reservoir.model.events import Event

SLOW_FAILURE_SECONDS = 2.0


class Send(NamedTuple):
    events: list[Event]
    started_at: float
    timeout_seconds: float
    deliveries_before: int
    rejections_before: int
    probe: bool
    alone: bool


class Policy:
    """Holds claimed events until it has added a verdict on each to `verdicts`."""

    def __init__(
        self,
        settings: ForwardSettings,
        sink: Sink,
        random: Random,
        *,
        outbox: bool = False,
        remote: bool = False,
        earlier_rejections: int = 0,
    ) -> None:
        self._settings = settings
        self._sink = sink
        self._random = random
        self._outbox = outbox
        self._rejections = Rejections(settings.max_rejections, earlier_rejections)
        self._evidence = Evidence(settings)
        self._crashes = Crashes(None if outbox else settings.max_lapses, remote=remote)
        self._planner = Planner(settings.concurrency * sink.batch_events, random)
        self.pace = Pace(settings, random)
        self._hand = Hand()
        self.verdicts = self._hand.verdicts
        self.in_flight = 0

        self._refill_at_sends = 0
        self._singled_out: int | None = None  # the seq that `crashes` wants sent by itself
        self._probe_out = self._alone_out = self._just_delivered = self._stopped = False

    @property
    def rejects_all(self) -> bool:
        """Whether the downstream has rejected so many in a row that it counts as an outage."""
        return not self._rejections.believable()

    # Claiming

    def wanted(self, now: float, *, settled: bool) -> Claim | None:
        """The claim to make now, if any. `settled` is whether all verdicts are on disk."""
        if self._stopped or self._alone_out or now < self.pace.paused_until:
            return None
        flowing = self.pace.state is State.FLOWING
        may_probe = settled and not self._hand.ready and not self._probe_out
        idle = may_probe and not self.in_flight
        if self._settings.ordered:
            in_bulk = flowing and not self._singled_out
            return (self._planner.bulk() if in_bulk else Claim(1)) if idle else None
        if self._singled_out:
            return Claim(1, after=self._singled_out - 1) if idle else None
        if flowing:
            return self._planner.bulk() if len(self._hand.ready) <= self._refill_at_sends else None
        return self._planner.probe(self.pace, rejects_all=self.rejects_all) if may_probe else None

    def claimed(self, claim: Claim, events: list[Event], now: float) -> None:
        in_bulk, was_full = claim.limit > 1, len(events) == claim.limit
        if self._stopped or (in_bulk and self.pace.state is not State.FLOWING):
            self._hand.give_back(events)
            return
        for event in filter(self._crashes.guilty, events):
            error = f"its lease ran out {event.lapses} times: it may be killing its consumer"
            self._end(Action.DEAD_LETTER, [event], error)
        events = [event for event in events if not self._crashes.guilty(event)]
        if not in_bulk:
            if [event.seq for event in events] != [self._singled_out]:
                self._singled_out = None  # another consumer was quicker
            self._queue(events)
        elif events and self._crashes.needs_trial(events[0]):
            self._single_out(events)
        else:
            self._planner.claimed_bulk(was_full, now)
            usual = list(takewhile(lambda event: not self._crashes.needs_trial(event), events))
            self._hand.give_back(events[len(usual) :])
            self._queue(usual)

    def _single_out(self, events: list[Event]) -> None:
        """Give all back and then claim one again, so that the file is up to date if it crashes."""
        candidates = events[:1] if self._settings.ordered else events
        chosen, note = self._crashes.choose(candidates, just_delivered=self._just_delivered)
        self._singled_out = chosen.seq
        self._hand.give_back([chosen], note)
        self._hand.give_back([event for event in events if event is not chosen])

    def _queue(self, events: list[Event]) -> None:
        needs_two_before = self._evidence.needs_two_before
        if events and needs_two_before(events[0].seq):
            # Its next strike takes two deliveries. The probe was one; another event makes two.
            others = (n for n, event in enumerate(events) if not needs_two_before(event.seq))
            events.insert(0, events.pop(next(others, 0)))
        sends: list[list[Event]] = []
        for failed_before, run in groupby(events, lambda e: e.seq in self._evidence.suspects):
            alike = list(run)
            sends += [[event] for event in alike] if failed_before else self._sink.group(alike)
        self._hand.ready += sends
        self._refill_at_sends = len(sends) // 2

    # Sending

    def next_send(self, now: float) -> Send | None:
        self._hand.end_rests(now)
        if now < self._next_send_at():
            return None
        events = self._hand.ready.popleft()
        self._probe_out = self.pace.state is not State.FLOWING
        self._alone_out = self._goes_alone(events[0])
        self.in_flight += 1
        self.pace.sent(now)
        timeout = self._settings.timeout_seconds
        if self._alone_out and not self._just_delivered and self._crashes.is_last_trial(events[0]):
            timeout = min(timeout, SURVIVAL_SECONDS)
        before = self._evidence.deliveries, self._rejections.total
        return Send(events, now, timeout, *before, self._probe_out, self._alone_out)

    def wake_at(self, now: float) -> float:
        """When the passing of time alone will next change an answer."""
        pause_ends_at = self.pace.paused_until if now < self.pace.paused_until else math.inf
        return min(self._next_send_at(), self._hand.rest_ends_at(), pause_ends_at)

    def _next_send_at(self) -> float:
        if not self._hand.ready or self._alone_out:
            return math.inf
        event = self._hand.ready[0][0]
        if self.in_flight and self._goes_alone(event):
            return math.inf
        # With few events left to deliver, they go one by one, so that each can give a strike.
        scarce = self._planner.backlog_is_short and bool(self._hand.kept_bytes)
        one_by_one = scarce and event.seq not in self._hand.kept_bytes
        return self.pace.next_send_at(self.in_flight, one_by_one=one_by_one)

    def _goes_alone(self, event: Event) -> bool:
        """Whether it may kill this process or the downstream, and get others blamed with it."""
        suspect = self._evidence.suspects.get(event.seq)
        return event.seq == self._singled_out or (suspect is not None and suspect.drops > 1)

    # Judging

    def finished(self, send: Send, failure: Failure | None, now: float) -> None:
        self.in_flight -= 1
        self._probe_out &= not send.probe
        self._alone_out &= not send.alone
        self._just_delivered = failure is None
        if send.events[0].seq == self._singled_out:
            self._singled_out = None
            self._crashes.spent(now - send.started_at)
        if failure is None:
            self._delivered(send)
        elif failure.kind is not Kind.REJECTED or (self._outbox and len(send.events) == 1):
            self._failed(send, failure, now)
        elif self.rejects_all:
            self._rejected_like_all_others(send, failure.error, now)
        else:
            self._rejected(send, failure.error)
        if self._stopped:
            self.stop()

    def stop(self) -> None:
        """Give back whatever is not being sent, and want no more."""
        self._stopped = True
        self._hand.give_back_ready()
        self._hand.give_back_resting()

    def _delivered(self, send: Send) -> None:
        self.pace.answered()
        if send.probe:
            self._planner.probed(delivered=True)
        self._rejections.delivered(send.rejections_before)
        for event in send.events:
            self._evidence.delivered(event.seq)
        self._end(Action.ACK, send.events)
        self._hand.wake_resting()

    def _rejected(self, send: Send, error: str) -> None:
        self.pace.answered()
        if send.probe:
            self._planner.probed(delivered=False)
        if half := len(send.events) // 2:
            self._hand.ready.extendleft([send.events[half:], send.events[:half]])
        else:
            self._rejections.believed()
            self._end(Action.DEAD_LETTER, send.events, error)

    def _rejected_like_all_others(self, send: Send, error: str, now: float) -> None:
        was = self.pace.state
        may_search = send.probe and was is State.BACKOFF and not self._settings.ordered
        if may_search and self._planner.searches_on(send.events[0]):
            self.pace.skip_wait()
        else:
            self.pace.doubted(now, probe=send.probe)
            if send.probe:
                self._planner.probed(delivered=False)
        self._crashes.survived(send.events)
        self._hand.give_back(send.events, error)
        self._follow_pace(was)

    def _failed(self, send: Send, failure: Failure, now: float) -> None:
        was = self.pace.state
        slow = now - send.started_at > SLOW_FAILURE_SECONDS
        untried = send.events[0].seq not in self._evidence.suspects
        self.pace.failed(failure, now, untried=untried, probe=send.probe)
        self._crashes.survived(send.events)
        if send.probe:
            self._planner.probed(delivered=False)
        if self._settings.ordered or (send.probe and was is State.BACKOFF and not slow):
            # No backoff of its own, so that it is ready as soon as the downstream is.
            self._hand.give_back(send.events, failure.error)
        elif len(send.events) == 1:
            self._failed_by_itself(send, failure, now)
        elif self.pace.state is State.FLOWING:
            self._hand.ready.extendleft([event] for event in reversed(send.events))
        else:
            self._hand.give_back(send.events, failure.error)
        self._follow_pace(was)

    def _failed_by_itself(self, send: Send, failure: Failure, now: float) -> None:
        [event] = send.events
        struck = self._evidence.failed(event.seq, failure.kind, send.deliveries_before)
        suspect = self._evidence.suspects[event.seq]
        backing_off = self.pace.state is State.BACKOFF
        if not backing_off and self._evidence.guilty(suspect):
            error = f"failed {suspect.strikes} times while others were delivered: {failure.error}"
            self._end(Action.DEAD_LETTER, [event], error)
            return

        rest_seconds = backoff_seconds(self._settings, suspect.rests, self._random)
        if failure.retry_after_seconds:
            # If it is the only event that is told to wait, the others get a turn after the pause.
            rest_seconds += self.pace.paused_until - now
        suspect.rests += 1
        took_seconds = now - send.started_at
        if not backing_off:
            suspect.rested_seconds += max(rest_seconds, took_seconds)
        # A lapsed event may carry the note of a trial, which only giving it back overwrites.
        worth_keeping = self._evidence.needs_witnesses(suspect) and not (
            backing_off or event.lapses
        )
        if took_seconds > SLOW_FAILURE_SECONDS:
            # An event that hangs must leave its place to the others for as long as it took it.
            self._hand.give_back([event], failure.error, max(rest_seconds, took_seconds))
        elif not (worth_keeping and self._hand.keep(event)):
            self._hand.give_back([event], failure.error, rest_seconds)
        elif struck and self.pace.state is State.FLOWING:
            self._hand.ready.appendleft([event])
        else:
            self._hand.rest(event, failure.error, now + rest_seconds)

    def _follow_pace(self, was: State) -> None:
        """Let go of the events that a failure has put off."""
        if self.pace.state is not was or self._settings.ordered:
            self._hand.give_back_ready()
        if self.pace.state is State.BACKOFF:
            self._hand.give_back_resting()
            self._evidence.backed_off()

    def _end(self, action: Action, events: list[Event], error: str | None = None) -> None:
        for event in events:
            self._evidence.forget(event.seq)
            self._crashes.forget(event.seq)
        self._hand.decide(Verdict(action, events, error))
