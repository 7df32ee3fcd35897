"""Decides what to claim, what to send next, and what becomes of each event.

The forwarder tells a `Policy` the time and what has happened (`claimed`, `finished`), and asks it
what to do (`next_claim`, `next_send`, `outcomes`). The policy itself does no I/O.

A delivered event is acknowledged. A failed one is retried, however often, because the downstream
may simply be down. The forwarder dead-letters an event in only these ways, each of which needs a
sign that the fault is the event's:

    reason     when                                                decided in     counted in
    ---------  --------------------------------------------------  -------------  -------------
    rejection  The downstream rejects it, and fewer than           _rejected      rejections.py
               `max_rejections` events were dead-lettered for
               that since the last delivery.
    strikes    It has failed at least `max_strikes` times while    _event_failed  strikes.py
               other events were delivered (more, if good events
               fail too), and it fails again `suspect_seconds`
               later, while the loop is not backing off.
    failures   It has failed `max_failures` times, outages not     _count_failure failures.py
               counted, and the limit on rejections allows it.
               This is off by default. It replaces strikes.
    crashes    The process died with it claimed, and then died     claimed        crashes.py
               in `max_lapses` - 1 crash tests, each of which
               sent this event and nothing else.

A batch is never dead-lettered: it is split until one event stands alone. In strict order there
are no strikes, since no later event may be sent. In an outbox nothing is dead-lettered. Apart
from the forwarder, a pending retention or another consumer can also dead-letter an event.
If a full disk has no room for a dead letter, `forward/leases.py` retries the event instead.

When failures look like an outage, the loop backs off: it gives its events back to the file, and
sends one event (a *probe*) after each wait, until one gets through. `pace.py` says when to send,
`planner.py` which events to claim, and `send_queue.py` holds them in between.
"""

import math
from itertools import groupby, takewhile
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from reservoir.forward.rules import failures
from reservoir.forward.rules.crashes import SURVIVAL_SECONDS, Crashes
from reservoir.forward.rules.pace import Pace, PaceState, backoff_seconds
from reservoir.forward.rules.planner import ClaimPlan, Planner
from reservoir.forward.rules.rejections import Rejections
from reservoir.forward.rules.send_queue import Action, Outcome, SendQueue
from reservoir.forward.rules.strikes import Strikes
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Failure, FailureKind, Sink
from reservoir.model.events import Event

SLOW_FAILURE_SECONDS = 2.0  # a send that takes longer to fail is treated as a hang


class Send(NamedTuple):
    events: list[Event]
    started_at: float
    timeout_seconds: float
    deliveries_before: int  # `Strikes.deliveries` when it started
    rejections_before: int  # `Rejections.total` when it started
    probe: bool
    alone: bool  # no other send may be under way at the same time


class Policy:
    """Holds claimed events until it has added an outcome for each to `outcomes`."""

    def __init__(
        self,
        settings: ForwardSettings,
        sink: Sink,
        random: Random,
        *,
        outbox: bool = False,
        remote: bool = False,  # whether the downstream runs outside this process
        earlier_rejections: int = 0,
    ) -> None:
        self.settings = settings
        self._sink = sink
        self._random = random
        self._outbox = outbox
        self._max_failures = None if outbox else settings.max_failures
        self.rejections = Rejections(settings.max_rejections, earlier_rejections)
        self._strikes = Strikes(settings)
        self._crashes = Crashes(None if outbox else settings.max_lapses, remote=remote)
        self._planner = Planner(settings.concurrency * sink.batch_events, random)
        self.pace = Pace(settings, random)
        self._queue = SendQueue()
        self.outcomes = self._queue.outcomes
        self.in_flight = 0

        self._refill_at_sends = 0  # claim more when no more than this many sends are ready
        self._isolated_seq: int | None = None  # the event to claim and send alone after a crash
        self._probing = self._sending_alone = self._just_delivered = self.stopped = False

    # Claiming

    def next_claim(self, now: float, *, recorded: bool) -> ClaimPlan | None:
        """The claim to make now, if any. `recorded` is whether all outcomes are on disk."""
        if self.stopped or self._sending_alone or now < self.pace.paused_until:
            return None
        flowing = self.pace.state is PaceState.FLOWING
        may_probe = recorded and not self._queue.ready and not self._probing
        idle = may_probe and not self.in_flight
        if self.settings.ordered:
            limit = self._planner.bulk_size if flowing and not self._isolated_seq else 1
            return ClaimPlan(limit) if idle else None
        if self._isolated_seq:
            return ClaimPlan(1, after=self._isolated_seq - 1) if idle else None
        if flowing:
            runs_low = len(self._queue.ready) <= self._refill_at_sends
            return ClaimPlan(self._planner.bulk_size) if runs_low else None
        rejects_all = self.rejections.at_limit()
        return self._planner.probe(self.pace, rejects_all=rejects_all) if may_probe else None

    def claimed(self, plan: ClaimPlan, events: list[Event], now: float) -> None:
        in_bulk, was_full = plan.limit > 1, len(events) == plan.limit
        if self.stopped or (in_bulk and self.pace.state is not PaceState.FLOWING):
            self._queue.give_back(events)
            return
        for event in filter(self._crashes.at_limit, events):
            error = f"its lease ran out {event.lapses} times: it may be killing its consumer"
            self._settle(Action.DEAD_LETTER, [event], error)
        events = [event for event in events if not self._crashes.at_limit(event)]
        if not in_bulk:  # a probe, or the event that `_isolate_one` chose
            if [event.seq for event in events] != [self._isolated_seq]:
                self._isolated_seq = None  # another consumer claimed it first
            self._enqueue(events)
        elif events and self._crashes.needs_test(events[0]):
            self._isolate_one(events)
        else:
            self._planner.claimed_bulk(was_full, now)
            # Stop at the first event that needs a crash test, so that a later claim begins with it.
            ordinary = list(takewhile(lambda event: not self._crashes.needs_test(event), events))
            self._queue.give_back(events[len(ordinary) :])
            self._enqueue(ordinary)

    def _isolate_one(self, events: list[Event]) -> None:
        """Give all back, to claim one again by itself. A crash then touches only that event."""
        candidates = events[:1] if self.settings.ordered else events
        chosen, marker = self._crashes.choose(candidates, just_delivered=self._just_delivered)
        self._isolated_seq = chosen.seq
        self._queue.give_back([chosen], marker)
        self._queue.give_back([event for event in events if event is not chosen])

    def _enqueue(self, events: list[Event]) -> None:
        needs_two_deliveries = self._strikes.needs_two_deliveries
        if events and needs_two_deliveries(events[0].seq):
            # The first event can get its next strike only after two deliveries in a row (see
            # `strikes.py`). The probe that ended the backoff was one, so send another event first.
            others = (n for n, event in enumerate(events) if not needs_two_deliveries(event.seq))
            events.insert(0, events.pop(next(others, 0)))
        sends: list[list[Event]] = []
        for failed_before, run in groupby(events, self._has_failed):
            alike = list(run)
            sends += [[event] for event in alike] if failed_before else self._sink.group(alike)
        self._queue.ready += sends
        self._refill_at_sends = len(sends) // 2

    def _has_failed(self, event: Event) -> bool:
        return event.seq in self._strikes.suspects or failures.count(event) > 0

    # Sending

    def next_send(self, now: float) -> Send | None:
        self._queue.end_waits(now)
        if now < self._next_send_at():
            return None
        events = self._queue.ready.popleft()
        self._probing = self.pace.state is not PaceState.FLOWING
        self._sending_alone = self._goes_alone(events[0])
        self.in_flight += 1
        self.pace.sent(now)
        timeout = self.settings.timeout_seconds
        downstream_may_hang = self._sending_alone and not self._just_delivered
        if downstream_may_hang and self._crashes.is_last_test(events[0]):
            timeout = min(timeout, SURVIVAL_SECONDS)
        before = self._strikes.deliveries, self.rejections.total
        return Send(events, now, timeout, *before, self._probing, self._sending_alone)

    def wake_at(self, now: float) -> float:
        """When to ask again for a send or a claim, if nothing else happens before then."""
        pause_ends_at = self.pace.paused_until if now < self.pace.paused_until else math.inf
        return min(self._next_send_at(), self._queue.wait_ends_at(), pause_ends_at)

    def _next_send_at(self) -> float:
        if not self._queue.ready or self._sending_alone:
            return math.inf
        event = self._queue.ready[0][0]
        if self.in_flight and self._goes_alone(event):
            return math.inf
        # While failed events wait for a delivery and few others are left, send those one by one.
        # Each delivery can then give a strike, where a burst of them would give only one.
        scarce = self._planner.backlog_is_short and bool(self._queue.kept_bytes)
        one_by_one = scarce and event.seq not in self._queue.kept_bytes
        return self.pace.next_send_at(
            self.in_flight, self._sink._stuck_sends, one_by_one=one_by_one
        )

    def _goes_alone(self, event: Event) -> bool:
        """Whether it may crash this process or the downstream, failing any send beside it."""
        suspect = self._strikes.suspects.get(event.seq)
        return event.seq == self._isolated_seq or (suspect is not None and suspect.drops > 1)

    # What becomes of an event

    def finished(self, send: Send, failure: Failure | None, now: float) -> None:
        self.in_flight -= 1
        self._probing &= not send.probe
        self._sending_alone &= not send.alone
        self._just_delivered = failure is None
        if send.events[0].seq == self._isolated_seq:
            self._isolated_seq = None
            self._crashes.spent(now - send.started_at)
        if failure is None:
            self._delivered(send)
        elif not self._blames_events(send, failure):
            self._failed(send, failure, now)
        elif self.rejections.at_limit():
            self._rejected_past_limit(send, failure.error, now)
        elif failure.kind is FailureKind.REJECTED or len(send.events) > 1:
            self._rejected(send, failure.error)
        else:
            self._count_failure(send, failure, now)
        if self.stopped:
            self.stop()

    def stop(self) -> None:
        """Give back whatever is not being sent, and claim no more."""
        self.stopped = True
        self.give_back()

    def give_back(self) -> None:
        self._queue.give_back_ready()
        self._queue.give_back_waiting()

    def _delivered(self, send: Send) -> None:
        self.pace.answered()
        if send.probe:
            self._planner.probed(delivered=True)
        self.rejections.delivered(send.rejections_before)
        for event in send.events:
            self._strikes.delivered(event.seq)
        self._settle(Action.ACK, send.events)
        self._queue.resend_waiting()

    def _blames_events(self, send: Send, failure: Failure) -> bool:
        """Whether the failure counts against what was sent, with no need for strikes."""
        if failure.kind is FailureKind.REJECTED:
            return not self._outbox or len(send.events) > 1  # an outbox retries even those
        return self._max_failures is not None and failure.kind is not FailureKind.OUTAGE

    def _count_failure(self, send: Send, failure: Failure, now: float) -> None:
        [event] = send.events
        count = failures.count(event) + 1
        if count >= (self._max_failures or 0):
            self._rejected(send, f"failed {count} time{'s' * (count > 1)}: {failure.error}")
            return
        # `give_back` stores the count that it finds on the event.
        counted = [replace(event, error=failures.with_count("", count))]
        if self.settings.ordered:  # the rest must wait for it, so the whole loop backs off
            self._failed(send._replace(events=counted), failure, now)
            return
        self._answered(send)
        self._crashes.survived(counted)
        delay = backoff_seconds(self.settings, count - 1, self._random)
        self._queue.give_back(counted, failure.error, delay)

    def _answered(self, send: Send) -> None:
        """The downstream is there, though it did not take these events."""
        self.pace.answered()
        if send.probe:
            self._planner.probed(delivered=False)

    def _rejected(self, send: Send, error: str) -> None:
        self._answered(send)
        if half := len(send.events) // 2:  # a batch: send each half again
            self._queue.ready.extendleft([send.events[half:], send.events[:half]])
        else:
            self.rejections.total += 1
            self._settle(Action.DEAD_LETTER, send.events, error)

    def _rejected_past_limit(self, send: Send, error: str, now: float) -> None:
        """Treat the rejection as an outage: the events stay pending."""
        was = self.pace.state
        may_search = send.probe and was is PaceState.BACKOFF and not self.settings.ordered
        if may_search and self._planner.search_continues(send.events[0]):
            self.pace.searching()
        else:
            self.pace.rejected_past_limit(now, probe=send.probe)
            if send.probe:
                self._planner.probed(delivered=False)
        self._crashes.survived(send.events)
        self._queue.give_back(send.events, error)
        self._follow_pace(was)

    def _failed(self, send: Send, failure: Failure, now: float) -> None:
        was = self.pace.state
        slow = now - send.started_at > SLOW_FAILURE_SECONDS
        untried = send.events[0].seq not in self._strikes.suspects
        self.pace.failed(failure, now, untried=untried, probe=send.probe)
        self._crashes.survived(send.events)
        if send.probe:
            self._planner.probed(delivered=False)
        if self.settings.ordered or (send.probe and was is PaceState.BACKOFF and not slow):
            # These events get no delay of their own, so they are due when the downstream is back.
            self._queue.give_back(send.events, failure.error)
        elif len(send.events) == 1:
            self._event_failed(send, failure, now)
        elif self.pace.state is PaceState.FLOWING:  # a batch: send each event by itself
            self._queue.ready.extendleft([event] for event in reversed(send.events))
        else:
            self._queue.give_back(send.events, failure.error)
        self._follow_pace(was)

    def _event_failed(self, send: Send, failure: Failure, now: float) -> None:
        [event] = send.events
        struck = self._strikes.failed(event.seq, failure.kind, send.deliveries_before)
        suspect = self._strikes.suspects[event.seq]
        backing_off = self.pace.state is PaceState.BACKOFF
        if not backing_off and self._strikes.is_at_fault(suspect):
            error = f"failed {suspect.strikes} times while others were delivered: {failure.error}"
            self._settle(Action.DEAD_LETTER, [event], error)
            return

        delay = backoff_seconds(self.settings, suspect.backoffs, self._random)
        if failure.retry_after_seconds:
            # Only this event may have been told to wait, so the others go first after the pause.
            delay += self.pace.paused_until - now
        suspect.backoffs += 1
        took_seconds = now - send.started_at
        if not backing_off:
            suspect.failing_seconds += max(delay, took_seconds)
        # A lapsed event's stored error may mark a crash test. Only giving it back overwrites that.
        may_keep = self._strikes.has_too_few(suspect) and not (backing_off or event.lapses)
        if took_seconds > SLOW_FAILURE_SECONDS:
            # An event that hangs stays away for as long as it hung, or it would crowd others out.
            self._queue.give_back([event], failure.error, max(delay, took_seconds))
        elif not (may_keep and self._queue.keep(event)):
            self._queue.give_back([event], failure.error, delay)
        elif struck and self.pace.state is PaceState.FLOWING:  # others are getting through
            self._queue.ready.appendleft([event])
        else:
            self._queue.wait_for_delivery(event, failure.error, now + delay)

    def _follow_pace(self, was: PaceState) -> None:
        """After a failure, give back the events that will not be sent soon."""
        if self.pace.state is not was or self.settings.ordered:
            self._queue.give_back_ready()
        if self.pace.state is PaceState.BACKOFF:
            self._queue.give_back_waiting()
            self._strikes.backed_off()

    def _settle(self, action: Action, events: list[Event], error: str | None = None) -> None:
        for event in events:
            self._strikes.forget(event.seq)
            self._crashes.forget(event.seq)
        self._queue.add_outcome(Outcome(action, events, error))
