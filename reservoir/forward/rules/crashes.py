"""Finds an event that crashes the process that sends it.

A crash makes the lease of every claimed event lapse (run out), so a lapse proves nothing. It only
earns the event a *crash test*: straight after another event was delivered, a marker is stored as
its error, and it is sent with nothing else claimed. If it is claimed again with that marker and
one more lapse, the process died in the test. An ordinary failure overwrites the marker.

Tests are slow, so after a restart they get only `TEST_SECONDS_PER_LAPSE` for each lapse, and the
other events are sent untested. If one of those crashes the process, it is nearer the front after
the next restart, and its extra lapse allows more time for tests.

Sometimes no other event can be delivered first: in strict order, or with nothing else pending.
With a remote downstream there is then no test, since it is far likelier to hang than an event is
to crash its sender. A function runs in this process, so it is tested anyway. Its last test is cut
off after `SURVIVAL_SECONDS`, so that killing a process that only hangs dead-letters nothing.
"""

import re

from reservoir.forward.rules.failures import without_count
from reservoir.model.events import Event

TEST_SECONDS_PER_LAPSE = 0.5
MIN_TEST_SECONDS = 0.01  # the least that a test counts as, because of the commits around its send
SURVIVAL_SECONDS = 1.0
# If every claimed event has lapsed this many times `max_lapses`, expect none to be delivered.
HOPELESS_FACTOR = 3

# Existing databases hold this text, so it cannot be reworded.
_MARKER = "sent alone after {} lapsed leases and {} crashes of its own"
_MARKER_PATTERN = re.compile(_MARKER.format(r"(\d{1,18})", r"(\d{1,18})"))


class Crashes:
    def __init__(self, max_lapses: int | None, *, remote: bool) -> None:
        self._max_lapses = max_lapses or 0
        self._remote = remote
        self._spent_seconds = 0.0
        self._survived: set[int] = set()  # lapsed events that have since failed without a crash

    def at_limit(self, event: Event) -> bool:
        # The 1 is the first crash, at which other events were claimed too.
        return 0 < self._max_lapses <= 1 + _crashes_in_tests(event)

    def needs_test(self, event: Event) -> bool:
        if not event.lapses or not self._max_lapses or event.seq in self._survived:
            return False
        has_time = self._spent_seconds < TEST_SECONDS_PER_LAPSE * event.lapses
        return has_time or _crashes_in_tests(event) > 0

    def choose(self, events: list[Event], *, just_delivered: bool) -> tuple[Event, str | None]:
        """The first event needs a test. Returns the event to send alone now, and its marker.

        With no marker, the send is not a test: it is for the delivery that must come before one.
        """
        event = events[0]
        if not just_delivered:
            event = min(reversed(events), key=lambda other: other.lapses)
            may_be_delivered = len(events) > 1 and event.lapses < HOPELESS_FACTOR * self._max_lapses
            if self._remote or may_be_delivered:
                return event, None
        return event, _MARKER.format(event.lapses, _crashes_in_tests(event))

    def is_last_test(self, event: Event) -> bool:
        return without_count(event) == _MARKER.format(event.lapses, self._max_lapses - 2)

    def spent(self, seconds: float) -> None:
        self._spent_seconds += max(seconds, MIN_TEST_SECONDS)

    def survived(self, events: list[Event]) -> None:
        self._survived.update(event.seq for event in events if event.lapses)

    def forget(self, seq: int) -> None:
        self._survived.discard(seq)


def _crashes_in_tests(event: Event) -> int:
    marker = _MARKER_PATTERN.fullmatch(without_count(event)) if event.lapses else None
    return int(marker[2]) + (event.lapses > int(marker[1])) if marker else 0
