"""Which objects make up an account's state: a snapshot, and every change after it.

klappy://canon/constraints/ars-bounded-storage#P5
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ars_adapter.model.errors import ObjectDamaged, ObjectMissing
from ars_adapter.objects.formats import Manifest, read_epoch, read_manifest
from ars_adapter.objects.layout import MANIFEST, Layout, SnapshotId, Tail
from reservoir import ReservoirError


class Step(NamedTuple):
    """The part of a tail object to replay. Objects overlap after a crash."""

    tail: Tail
    first: int
    last: int


class Plan(NamedTuple):
    manifest: Manifest | None  # None if the changes are replayed from an empty store
    steps: list[Step]
    epoch: int
    last_seq: int
    warnings: list[str]


class History:
    """One listing of an account's objects, seen only as far as `until_seq` if that is given."""

    def __init__(self, objects: Layout, until_seq: int | None = None) -> None:
        self._objects = objects
        self._until_seq = until_seq
        self._base_seq = cache(lambda epoch: int(read_epoch(objects, epoch)["base_seq"]))
        # List the tail objects last: a snapshot is written after those that lead up to it.
        epochs, self._snapshots, self.tails = objects.epochs(), objects.snapshots(), objects.tails()
        epochs += [epoch for epoch, _, _ in (*self._snapshots, *self.tails)]
        if not epochs:
            raise ReservoirError("not_found", f"there are no objects of account {objects.account}")
        self._newest_epoch = max(epochs)

    def plan(self) -> Plan:
        manifest, passed_over = self._newest_manifest()
        damaged = [error for error in passed_over.values() if type(error) is ObjectDamaged]
        if damaged and manifest is None:
            raise damaged[0]
        epoch, seq = manifest.snapshot[:2] if manifest else (1, 0)
        steps = []
        # Even an unfinished snapshot proves that the history went as far as it does.
        at_least = max((snapshot.seq_high for snapshot in passed_over), default=0)
        for step in self.trace(epoch, seq, at_least):
            if isinstance(step, ObjectMissing):
                for snapshot, error in passed_over.items():
                    if snapshot.seq_high > seq:
                        step.concerning(f"{error.detail}, and the tail cannot stand in for it")
                raise step
            steps.append(step)
            seq = step.last
        warnings = [f"{error.detail}; an older snapshot was used" for error in damaged]
        if seq == 0:
            warnings.append("the objects hold no snapshot and no change, so the store is empty")
        return Plan(manifest, steps, self._newest_epoch, seq, warnings)

    def trace(self, epoch: int, seq: int, at_least: int = 0) -> Iterator[Step | ObjectMissing]:
        """Yield the steps that replay the changes after `seq`, and an error for each gap."""
        for current in range(epoch, self._newest_epoch + 1):
            end, reached = self._end(current), None
            tails = (tail for tail in self.tails if tail.epoch == current)
            for tail in sorted(tails, key=lambda tail: (tail.first, -tail.last)):
                if end is not None and (seq >= end or tail.first > end):
                    break
                if tail.first > seq + 1:
                    yield self._hole(current, reached or seq, tail.first - 1)
                    seq = tail.first - 1
                if tail.last > seq:
                    last = tail.last if end is None else min(tail.last, end)
                    yield Step(tail, seq + 1, last)
                    seq = last
                reached = max(reached or 0, tail.last)
            if seq < (needed := at_least if end is None else end):
                yield self._hole(current, reached or seq, needed)
                seq = needed

    def _hole(self, epoch: int, after: int, through: int) -> ObjectMissing:
        return ObjectMissing(self._objects.tail_key(Tail(epoch, after + 1, through)))

    def _end(self, epoch: int) -> int | None:
        """Where the next epoch took over. What a stale store wrote past that does not count."""
        taken_over = self._base_seq(epoch + 1) if epoch < self._newest_epoch else None
        return min((seq for seq in (taken_over, self._until_seq) if seq is not None), default=None)

    def _newest_manifest(self) -> tuple[Manifest | None, dict[SnapshotId, ObjectDamaged]]:
        passed_over: dict[SnapshotId, ObjectDamaged] = {}
        for snapshot in reversed(self._snapshots):
            if (end := self._end(snapshot.epoch)) is not None and snapshot.seq_high > end:
                continue
            if MANIFEST not in self._snapshots[snapshot]:
                key = self._objects.snapshot_key(snapshot, MANIFEST)
                passed_over[snapshot] = ObjectMissing(key)
                continue
            try:
                return read_manifest(self._objects, snapshot), passed_over
            except ObjectDamaged as error:
                passed_over[snapshot] = error
        return None, passed_over
