"""What a handle remembers of the file, so as not to walk over the same rows again and again.

None of it is stored, and forgetting it costs only time. Each transaction works on a copy, taken
before it first reads and kept only if it commits. So a rollback teaches nothing, and a reader is
never told of a change that its own view does not have.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter

from msgspec import Struct

from reservoir.model.limits import MAX_INTEGER

SeqRange = tuple[int, int]
"""The seqs after the first number, up to and including the second."""

_MAX_RUNS = 128


class Bookmarks(Struct, gc=False):
    # Where no event is fresh, in order. An event never becomes fresh again, whoever writes.
    touched: tuple[SeqRange, ...] = ()
    # The first seqs of the keys that the sweep has got to, and has got to in revisiting.
    keys_front: int = 0
    keys_revisited: int = 0
    # No key, delivered event or dead letter has an earlier `since` than these.
    keys_since: float = -math.inf
    delivered_since: float = -math.inf
    dead_letter_since: float = -math.inf

    def note_touched(self, after: int, last: int) -> None:
        if last <= after:
            return
        runs = self.touched
        start = bisect_left(runs, after, key=itemgetter(1))
        end = bisect_right(runs, last, key=itemgetter(0))
        if start < end:
            after, last = min(after, runs[start][0]), max(last, runs[end - 1][1])
        others = [*runs[:start], *runs[end:]]
        if len(others) >= _MAX_RUNS:  # the shortest is the cheapest to find again
            others.remove(min(others, key=lambda run: run[1] - run[0]))
        self.touched = tuple(sorted([*others, (after, last)]))

    def maybe_fresh(self, after: int) -> Iterator[SeqRange]:
        """What lies between the touched runs, from `after` on."""
        runs = self.touched
        for start, last in runs[bisect_right(runs, after, key=itemgetter(1)) :]:
            if after < start:
                yield after, start
            after = last
        yield after, MAX_INTEGER

    def learn_from(self, other: "Bookmarks") -> None:
        """Take in the runs that a transaction found, and keep those found by others meanwhile."""
        if other.touched is not self.touched:
            for run in set(other.touched).difference(self.touched):
                self.note_touched(*run)
