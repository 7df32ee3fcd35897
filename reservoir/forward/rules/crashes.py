"""Whether an event is what kills the process. No I/O.

A crash makes the lease of every claimed event lapse, so a lapse proves nothing. It only earns the
event a *trial*: straight after another event was delivered, a note is stored as its error, and it
is sent with nothing else claimed. If it comes back with that note and one more lapse, it has lost
the trial. An ordinary failure overwrites the note, and so clears it.

Trials are slow, so each start spends only a moment on them and sends the rest as usual. If one of
those is a killer, the next start has fewer events in front of it, and more time.

Sometimes no other event can go first: in strict order, or with nothing else waiting. A remote
downstream then gets the blame, since it is far likelier to hang than an event is to kill its
sender. A function runs in this process, so there the trial goes ahead, but a last one that the
process survives for `SURVIVAL_SECONDS` is called off: that is a hang.
"""

import re

from reservoir.model.events import Event

TRIAL_SECONDS_PER_LAPSE = 0.5
MIN_TRIAL_SECONDS = 0.01  # for the commits around a send, however quick that is
SURVIVAL_SECONDS = 1.0
# After this many times `max_lapses` with no delivery, every event at hand may be a killer.
HOPELESS = 3

_NOTE = "sent alone after {} lapsed leases and {} crashes of its own"
_NOTE_PATTERN = re.compile(_NOTE.format(r"(\d{1,18})", r"(\d{1,18})"))


class Crashes:
    def __init__(self, max_lapses: int | None, *, remote: bool) -> None:
        self._max_lapses = max_lapses or 0
        self._remote = remote
        self._spent_seconds = 0.0
        self._survived: set[int] = set()  # lapsed events that have since failed without a crash

    def guilty(self, event: Event) -> bool:
        # The first lapse is the one that it shared with others.
        return 0 < self._max_lapses <= 1 + _trials_lost(event)

    def needs_trial(self, event: Event) -> bool:
        if not event.lapses or not self._max_lapses or event.seq in self._survived:
            return False
        has_time = self._spent_seconds < TRIAL_SECONDS_PER_LAPSE * event.lapses
        return has_time or _trials_lost(event) > 0

    def choose(self, events: list[Event], *, just_delivered: bool) -> tuple[Event, str | None]:
        """The first of `events` needs a trial. Which to send alone, and its note if it is tried."""
        event = events[0]
        if not just_delivered:
            event = min(reversed(events), key=lambda other: other.lapses)
            has_no_witness = len(events) == 1 or event.lapses >= HOPELESS * self._max_lapses
            if self._remote or not has_no_witness:
                return event, None
        return event, _NOTE.format(event.lapses, _trials_lost(event))

    def is_last_trial(self, event: Event) -> bool:
        return event.error == _NOTE.format(event.lapses, self._max_lapses - 2)

    def spent(self, seconds: float) -> None:
        self._spent_seconds += max(seconds, MIN_TRIAL_SECONDS)

    def survived(self, events: list[Event]) -> None:
        self._survived.update(event.seq for event in events if event.lapses)

    def forget(self, seq: int) -> None:
        self._survived.discard(seq)


def _trials_lost(event: Event) -> int:
    note = _NOTE_PATTERN.fullmatch(event.error or "") if event.lapses else None
    return int(note[2]) + (event.lapses > int(note[1])) if note else 0
