"""Which objects make up an account's state: a snapshot, and every change after it.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ars_adapter.model.errors import ObjectDamaged, ObjectMissing
from ars_adapter.objects.formats import read_epoch
from ars_adapter.objects.layout import Layout, SnapshotId, Tail
from ars_adapter.objects.parallel import in_parallel
from ars_adapter.objects.tails import Changes, Commit, End, read_tail
from reservoir import ReservoirError

_FORKED = (
    "does not carry on from the changes before it: two copies of the database wrote to the account"
)


class Summary(NamedTuple):
    epoch: int
    last: Commit | None  # the newest change that can be read
    handed_over: bool


class History:
    """One listing of an account's objects."""

    def __init__(self, objects: Layout) -> None:
        self.objects = objects
        self._base_seq = cache(lambda epoch: int(read_epoch(objects, epoch)["base_seq"]))
        # List the tail objects last: a snapshot is written after those that lead up to it.
        epochs, self.snapshots, self.tails = objects.epochs(), objects.snapshots(), objects.tails()
        epochs += [epoch for epoch, _, _ in (*self.snapshots, *self.tails)]
        if not epochs:
            raise ReservoirError("not_found", f"there are no objects of account {objects.account}")
        self.newest_epoch = max(epochs)

    def counts(self, snapshot: SnapshotId) -> bool:
        """False for a snapshot of changes that a later epoch left behind."""
        end = self._end(snapshot.epoch)
        return end is None or snapshot.seq_high <= end

    def walk(self, epoch: int, seq: int, at_least: int = 0) -> Iterator[Changes | ObjectDamaged]:
        """Yield each change after `seq` once, in order, and an error wherever that is impossible.

        The history is known to go as far as `at_least`.
        """
        for current in range(epoch, self.newest_epoch + 1):
            end = self._end(current)
            if end is None or seq < end:
                yield from self._walk_epoch(current, seq, end, at_least if end is None else end)
                seq = seq if end is None else end

    def summary(self) -> Summary:
        """Where the history ends, from its last objects alone. It does not look for faults."""
        snapshot = max(filter(self.counts, self.snapshots), default=None)
        last = snapshot and Commit(snapshot.seq_high, snapshot.taken_at_ms)
        epoch, seq = snapshot[:2] if snapshot else (1, 0)
        # The last of them may be an end mark.
        with suppress(IndexError):
            before_last = [tail for tail in self.tails if tail.epoch == self.newest_epoch][-2]
            epoch, seq = max((epoch, seq), (before_last.epoch, before_last.first - 1))
        end: End | None = None
        for found in self.walk(epoch, seq):
            if isinstance(found, Changes):
                last, end = found.commits[-1] if found.commits else last, found.end
        return Summary(self.newest_epoch, last, end is not None and end.by == "owner")

    def _walk_epoch(
        self, epoch: int, seq: int, end: int | None, needed: int
    ) -> Iterator[Changes | ObjectDamaged]:
        tails = [one for one in self.tails if one.epoch == epoch and one.first <= (end or math.inf)]
        # In version 1, objects overlap after a crash, so another may stand in for a damaged one.
        # They also do if two copies wrote, so those that overlap the first are read to compare.
        start = min([seq + 1, *(tail.first for tail in tails if tail.reaches > seq)])
        tails = [tail for tail in tails if tail.reaches >= start]
        damaged: dict[Tail, ObjectDamaged] = {}
        previous: Changes | None = None
        for tail, found in zip(tails, in_parallel(self._read, tails), strict=True):
            if isinstance(found, ObjectDamaged):
                damaged[tail] = found
                continue
            if found.first > seq + 1:
                yield from self._gap(epoch, seq, found.first - 1, damaged)
                seq = found.first - 1
            elif previous and not _carries_on(previous, found):
                yield ObjectDamaged(self.objects.tail_key(tail), _FORKED)
            last = found.last if end is None else min(found.last, end)
            if last > seq or found.end:
                yield _between(found, seq, last)
                seq = last
            if previous is None or found.last > previous.last:
                previous = found
        yield from self._gap(epoch, seq, needed, damaged if seq != end else {})

    def _read(self, tail: Tail) -> Changes | ObjectDamaged:
        try:
            return read_tail(self.objects, tail)
        except ObjectDamaged as error:
            return error

    def _gap(
        self, epoch: int, seq: int, through: int, damaged: dict[Tail, ObjectDamaged]
    ) -> Iterator[ObjectDamaged]:
        """Why no change follows `seq`: an object is missing, or damaged, or both."""
        needed = {tail: damaged.pop(tail) for tail in list(damaged) if tail.reaches > seq}
        through = min(needed).first - 1 if needed else through
        if through > seq:
            is_version_1 = any(tail.last for tail in self.tails if tail.epoch == epoch)
            missing = Tail(epoch, seq + 1, through if is_version_1 else 0)
            yield ObjectMissing(self.objects.tail_key(missing))
        yield from needed.values()

    def _end(self, epoch: int) -> int | None:
        """Where a later epoch took over. What was written past that does not count."""
        return min(map(self._base_seq, range(epoch + 1, self.newest_epoch + 1)), default=None)


def _carries_on(previous: Changes, found: Changes) -> bool:
    if found.follows:
        return found.follows == previous.link
    shared = zip(previous.lines[found.first - previous.first :], found.lines, strict=False)
    return all(earlier == later for earlier, later in shared)


def _between(found: Changes, after: int, last: int) -> Changes:
    """The part of a tail object that counts. An epoch always ends where a commit does."""
    commits = [commit for commit in found.commits if after < commit.last < last]
    commits += [Commit(last, one.at_ms) for one in found.commits if one.last >= last][:1]
    lines = found.lines[after + 1 - found.first : last + 1 - found.first]
    return Changes(after + 1, lines, commits, end=found.end)
