"""Whether an event that fails is itself at fault. No I/O.

Failing proves nothing, since everything fails in an outage. A failure is a *strike* only if
another event shows that the downstream was working at the time:

    kind      a strike if another event was delivered
    outage    never
    failed    during the send, or after it with no backoff in between
    dropped   the same, or just before it: an event that kills the downstream leaves no witness

A delivery just before is otherwise not enough, because an overloaded service often takes one
request after a rest and fails the next, whichever events they are. For the same reason, every
second strike of that kind takes two deliveries in a row.

An event is guilty once it has more strikes than bad luck explains, and then goes on failing for
`suspect_seconds`. Luck is measured on the events that did arrive: the more strikes they collected
on their way, the more it takes. It is measured twice, over the recent past and since the event
first failed, and the worse figure counts: a downstream that was healthy until now may not be.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.base import Kind

BAD_LUCK = 1e-12  # the chance that is accepted of a good event collecting enough strikes
SAMPLE_DELIVERIES = 200
MAX_SUSPECTS = 50_000  # forgetting one only gives it a fresh start


@dataclass(slots=True)
class Suspect:
    """An event that has failed and has not been delivered since."""

    deliveries_before: int  # of other events, when it first failed
    strikes: int = 0
    rests: int = 0  # the exponent of its own backoff
    drops: int = 0
    rested_seconds: float = 0.0  # between its tries since `max_strikes`, outages not counted


class Evidence:
    def __init__(self, settings: ForwardSettings) -> None:
        self._settings = settings
        self.suspects: OrderedDict[int, Suspect] = OrderedDict()
        self.deliveries = 0
        self._unwitnessed: set[int] = set()
        self._deliveries_in_a_row = 0
        self._strikes_of_delivered: deque[int] = deque(maxlen=SAMPLE_DELIVERIES)

    def delivered(self, seq: int) -> None:
        suspect = self.forget(seq)
        self._strikes_of_delivered.append(suspect.strikes if suspect else 0)
        self.deliveries += 1
        self._deliveries_in_a_row += 1
        while self._unwitnessed:
            self._strike(self.suspects[self._unwitnessed.pop()])

    def failed(self, seq: int, kind: Kind, deliveries_at_send: int) -> bool:
        """Record a failure, and say whether it is a strike already."""
        suspect = self.suspects.setdefault(seq, Suspect(self.deliveries))
        self.suspects.move_to_end(seq)
        if len(self.suspects) > MAX_SUSPECTS:
            self.forget(next(iter(self.suspects)))
        was_healthy = self._deliveries_in_a_row > suspect.strikes % 2
        self._deliveries_in_a_row = 0
        self._unwitnessed.discard(seq)
        if kind is Kind.OUTAGE:
            return False
        suspect.drops += kind is Kind.DROPPED
        if self.deliveries > deliveries_at_send or (kind is Kind.DROPPED and was_healthy):
            self._strike(suspect)
            return True
        self._unwitnessed.add(seq)
        return False

    def backed_off(self) -> None:
        """The next delivery may be a recovery, which says nothing of what failed before it."""
        self._unwitnessed.clear()

    def forget(self, seq: int) -> Suspect | None:
        self._unwitnessed.discard(seq)
        return self.suspects.pop(seq, None)

    def needs_witnesses(self, suspect: Suspect) -> bool:
        return suspect.strikes < (self._settings.max_strikes or 0)

    def needs_two_before(self, seq: int) -> bool:
        suspect = self.suspects.get(seq)
        return suspect is not None and suspect.drops > 0 and suspect.strikes % 2 == 1

    def guilty(self, suspect: Suspect) -> bool:
        if self._settings.max_strikes is None or self.needs_witnesses(suspect):
            return False
        if suspect.rested_seconds < self._settings.suspect_seconds:
            return False
        recent = list(self._strikes_of_delivered)
        since = recent[-max(self.deliveries - suspect.deliveries_before, 1) :]
        chance = max(sum(sample) / (sum(sample) + len(sample)) for sample in (recent, since))
        return chance**suspect.strikes <= BAD_LUCK

    def _strike(self, suspect: Suspect) -> None:
        suspect.strikes += 1
        if suspect.strikes == self._settings.max_strikes:
            suspect.rests, suspect.rested_seconds = 0, 0.0
