"""Which events to claim: many while the downstream works, and one as a probe while it does not.

A probe is the newest event, which is the least likely to share a fault with the oldest. In case
both ends of the backlog are bad, every other probe is picked at random.

A rejected probe shows that the downstream is at least there, and rejections are cheap. So instead
of the random probe a *search* follows: up to `SEARCH_EVENTS` more probes, in order of seq, from
where the last search stopped. That finds even a single good event among thousands of bad ones.
"""

import math
from random import Random
from typing import NamedTuple

from reservoir.forward.rules.pace import Pace, PaceState
from reservoir.model.events import Event
from reservoir.model.limits import MIB

CLAIM_BYTES = 4 * MIB
MIN_CLAIM_EVENTS = 32
MAX_CLAIM_EVENTS = 1_000
# Claims are sized to last about this long. Each costs a sync, so small ones are slow, but after
# a crash every claimed event waits for its lease to run out.
CLAIM_SECONDS = 0.25
SEARCH_EVENTS = 100


class ClaimPlan(NamedTuple):
    """Claim one event at `depth` or after the seq `after`, or else up to `limit` of the oldest."""

    limit: int
    depth: float = 0.0  # where in the backlog: 0 is the oldest event, and 1 the newest
    after: int = 0


class Planner:
    def __init__(self, events_in_flight: int, random: Random) -> None:
        self._random = random
        self._min_size = self.bulk_size = min(max(2 * events_in_flight, MIN_CLAIM_EVENTS), 10_000)
        self._claimed_at = -math.inf
        self.backlog_is_short = False
        self._depth = self._delivered_depth = 1.0
        self._search_left = self._searched_to = 0

    def claimed_bulk(self, was_full: bool, now: float) -> None:
        went_quickly = was_full and now - self._claimed_at < CLAIM_SECONDS
        size = min(2 * self.bulk_size, MAX_CLAIM_EVENTS) if went_quickly else self.bulk_size // 2
        self.bulk_size = max(size, self._min_size)
        self._claimed_at = now
        self.backlog_is_short = not was_full

    def probe(self, pace: Pace, *, rejects_all: bool) -> ClaimPlan:
        if self._search_left:
            return ClaimPlan(1, after=self._searched_to)
        if pace.state is PaceState.CHECKING:
            self._depth = self._delivered_depth  # where a good event was last found
        else:
            self._depth = self._random.random() if pace.waits % 2 and not rejects_all else 1.0
        return ClaimPlan(1, depth=self._depth)

    def probed(self, *, delivered: bool) -> None:
        self._delivered_depth = self._depth if delivered else 1.0
        self._search_left = 0

    def search_continues(self, rejected: Event) -> bool:
        """Record a rejected probe, and say whether another follows it without a wait."""
        if self._search_left:
            came_round = rejected.seq <= self._searched_to
            self._search_left = 0 if came_round else self._search_left - 1
            self._searched_to = rejected.seq
        else:
            self._search_left = SEARCH_EVENTS
        return self._search_left > 0
