"""Choosing what to rebuild an account from, and fetching the changes for it.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import math
from datetime import UTC, datetime
from itertools import takewhile
from typing import IO, NamedTuple, Self

from ars_adapter.model.errors import ObjectDamaged, ObjectMissing
from ars_adapter.model.progress import Progress
from ars_adapter.objects.formats import Manifest, read_manifest
from ars_adapter.objects.layout import MANIFEST, SnapshotId
from ars_adapter.objects.tails import Changes, Commit, End
from ars_adapter.recovery.history import History
from reservoir import InvalidRequest, ReservoirError


class Until(NamedTuple):
    """The last change to restore, by its seq or by its time."""

    seq: float = math.inf
    at_ms: float = math.inf

    @classmethod
    def of(cls, until: int | datetime | None) -> Self:
        if until is None:
            return cls()
        if type(until) is int and until > 0:
            return cls(seq=until)
        if isinstance(until, datetime) and until.tzinfo:
            return cls(at_ms=round(until.timestamp() * 1000))
        raise InvalidRequest(
            "until must be a change's number, from 1, or a time with its zone: 2026-01-31T12:00Z"
        )

    def includes(self, seq: int, at_ms: int) -> bool:
        return seq <= self.seq and at_ms <= self.at_ms


class Plan(NamedTuple):
    manifest: Manifest | None  # None if the changes are replayed from an empty store
    last: Commit  # with the snapshot's time, if no change follows the snapshot
    end: End | None  # the mark that follows the last change, if one does
    is_cut: bool  # whether the objects hold later changes
    warnings: list[str]


def time_text(at_ms: float) -> str:
    """Rounded up, so that as `--until` it includes what happened then."""
    return f"{datetime.fromtimestamp(math.ceil(at_ms / 1000), UTC):%Y-%m-%dT%H:%M:%SZ}"


def make_plan(history: History, until: Until, spool: IO[bytes], progress: Progress) -> Plan:
    """Choose a snapshot, and write the changes that follow it to `spool`, one on each line."""
    manifest, passed_over = _newest_manifest(history, until)
    damaged = [error for error in passed_over.values() if type(error) is ObjectDamaged]
    epoch, *taken = manifest.snapshot if manifest else (1, 0, 0)
    start = last = Commit(*taken)
    end, is_cut = None, False
    # Even an unfinished snapshot proves that the history went as far as it does.
    at_least = max((snapshot.seq_high for snapshot in passed_over), default=0)
    for found in history.walk(epoch, last.last, at_least):
        if isinstance(found, ObjectDamaged):
            if is_cut := last.last == until.seq:
                break
            raise _explained(found, history, until, last.last, passed_over)
        included = list(takewhile(lambda commit: until.includes(*commit), found.commits))
        last, end = included[-1] if included else last, found.end
        spool.writelines(line + b"\n" for line in found.lines[: last.last + 1 - found.first])
        progress("fetch changes", last.last - start.last, None)
        if is_cut := included != found.commits:
            break
    if not is_cut and last.last < until.seq < math.inf:
        detail = f"the objects end at change {last.last:,}, before change {until.seq:,}"
        raise ReservoirError("not_found", detail)
    warnings = [f"{error.detail}; an older snapshot was used" for error in damaged if manifest]
    warnings += [f"{error.detail}; the changes stood in" for error in damaged if not manifest]
    if last.last == 0:
        if is_cut and isinstance(found, Changes):
            first = f"change {found.commits[0].last:,}, at {time_text(found.commits[0].at_ms)}"
            raise ReservoirError("not_found", f"that is before the account's first write: {first}")
        warnings.append("the objects hold no snapshot and no change, so the store is empty")
    return Plan(manifest, last, end, is_cut, warnings)


def _newest_manifest(
    history: History, until: Until
) -> tuple[Manifest | None, dict[SnapshotId, ObjectDamaged]]:
    passed_over: dict[SnapshotId, ObjectDamaged] = {}
    for snapshot, files in reversed(history.snapshots.items()):
        if not (until.includes(*snapshot[1:]) and history.counts(snapshot)):
            continue
        try:
            if MANIFEST not in files:
                raise ObjectMissing(history.objects.snapshot_key(snapshot, MANIFEST))
            return read_manifest(history.objects, snapshot), passed_over
        except ObjectDamaged as error:
            passed_over[snapshot] = error
    return None, passed_over


def _explained(
    fault: ObjectDamaged,
    history: History,
    until: Until,
    reached: int,
    passed_over: dict[SnapshotId, ObjectDamaged],
) -> ReservoirError:
    """The error for a history that cannot be followed past the change `reached`."""
    oldest = min(filter(history.counts, history.snapshots), default=None)
    if not reached and oldest and not until.includes(*oldest[1:]):
        since = f"change {oldest.seq_high:,}, as of {time_text(oldest.taken_at_ms)}"
        return ReservoirError("not_found", f"that is not kept: the objects go back to {since}")
    for snapshot, error in passed_over.items():
        if snapshot.seq_high > reached:
            fault.concerning(f"{error.detail}, and the tail cannot stand in for it")
    if reached:
        fault.action = (
            f"`ars restore --until {reached}` restores up to the fault, and gives up what came "
            "later. If the owner's database is still there, `ars snapshot` mends it without loss."
        )
    return fault
