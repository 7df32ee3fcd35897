"""Finds an event that keeps failing while the downstream works: a poison message.

Failing proves nothing, since everything fails in an outage. A failure is a *strike* only if the
delivery of another event shows that the downstream was working at the time:

    FailureKind   It is a strike if another event is delivered...
    FAILED        during the send, or after it with no backoff in between
    DROPPED       then, or just before the send: no delivery follows if the downstream has crashed
    OUTAGE        (it is never a strike)

A delivery just before is otherwise not enough, because an overloaded service often takes one
request after a pause and fails the next, whichever events they are. For the same reason, every
second strike for a dropped connection needs two deliveries in a row before it.

An event is at fault once it has `max_strikes`, has gone on failing for `suspect_seconds`, and has
more strikes than bad luck explains. The chance of an unlucky strike is measured on the events that
were delivered in the end. It is measured over the recent past and since the event first failed,
and the higher figure counts, because a downstream that was healthy may have just begun to falter.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import FailureKind

BAD_LUCK = 1e-12  # the accepted chance that a good event collects enough strikes
SAMPLE_DELIVERIES = 200
MAX_SUSPECTS = 50_000  # beyond this the oldest is forgotten, which only resets its strikes


@dataclass(slots=True)
class Suspect:
    """An event that has failed and has not been delivered since."""

    deliveries_before: int  # of other events, when it first failed
    strikes: int = 0
    backoffs: int = 0  # how often its own retry delay has doubled
    drops: int = 0  # failures in which the connection broke
    failing_seconds: float = 0.0  # since it reached `max_strikes`, outages not counted


class Strikes:
    def __init__(self, settings: ForwardSettings) -> None:
        self._settings = settings
        self.suspects: OrderedDict[int, Suspect] = OrderedDict()
        self.deliveries = 0
        self._unconfirmed: set[int] = set()  # failed events that get a strike at the next delivery
        self._deliveries_in_a_row = 0
        self._strikes_of_delivered: deque[int] = deque(maxlen=SAMPLE_DELIVERIES)

    def delivered(self, seq: int) -> None:
        suspect = self.forget(seq)
        self._strikes_of_delivered.append(suspect.strikes if suspect else 0)
        self.deliveries += 1
        self._deliveries_in_a_row += 1
        while self._unconfirmed:
            self._strike(self.suspects[self._unconfirmed.pop()])

    def failed(self, seq: int, kind: FailureKind, deliveries_at_send: int) -> bool:
        """Record a failure, and say whether it is a strike already."""
        suspect = self.suspects.setdefault(seq, Suspect(self.deliveries))
        self.suspects.move_to_end(seq)
        if len(self.suspects) > MAX_SUSPECTS:
            self.forget(next(iter(self.suspects)))
        was_healthy = self._deliveries_in_a_row > suspect.strikes % 2
        self._deliveries_in_a_row = 0
        self._unconfirmed.discard(seq)
        if kind is FailureKind.OUTAGE:
            return False
        suspect.drops += kind is FailureKind.DROPPED
        if self.deliveries > deliveries_at_send or (kind is FailureKind.DROPPED and was_healthy):
            self._strike(suspect)
            return True
        self._unconfirmed.add(seq)
        return False

    def backed_off(self) -> None:
        """The next delivery may be a recovery, which says nothing of what failed before it."""
        self._unconfirmed.clear()

    def forget(self, seq: int) -> Suspect | None:
        self._unconfirmed.discard(seq)
        return self.suspects.pop(seq, None)

    def has_too_few(self, suspect: Suspect) -> bool:
        return suspect.strikes < (self._settings.max_strikes or 0)

    def needs_two_deliveries(self, seq: int) -> bool:
        suspect = self.suspects.get(seq)
        return suspect is not None and suspect.drops > 0 and suspect.strikes % 2 == 1

    def is_at_fault(self, suspect: Suspect) -> bool:
        if self._settings.max_strikes is None or self.has_too_few(suspect):
            return False
        if suspect.failing_seconds < self._settings.suspect_seconds:
            return False
        recent = list(self._strikes_of_delivered)
        since = recent[-max(self.deliveries - suspect.deliveries_before, 1) :]
        chance = max(sum(sample) / (sum(sample) + len(sample)) for sample in (recent, since))
        return chance**suspect.strikes <= BAD_LUCK

    def _strike(self, suspect: Suspect) -> None:
        suspect.strikes += 1
        if suspect.strikes == self._settings.max_strikes:
            suspect.backoffs, suspect.failing_seconds = 0, 0.0
