"""Whether new events may enter. No I/O happens here.

The first rule that applies decides. Exactly at a limit is accepted.

    would not fit an empty reservoir                  event_too_large, batch_too_large
    would pass a pending quota, or it is latched      pending_rows, pending_bytes
    dead letters are past a limit                     dead_letters
    the disk reserve is latched                       disk_reserve
    free space is unknown, and that is to refuse      disk_unknown
    the headroom is spent, or the disk is too full    storage_full

A latch keeps admission shut for a while, so that it does not open and shut with every event. If
`resume_ratio` is below its default of 1, a quota latches when it refuses, until usage falls to that
share of it. The reserve latches when free space falls to `reserve_bytes`, until it is back at
`resume_bytes`. While free space is unknown, the reserve's latch stays as it is. The headroom is
space that is held back for draining a full disk.

`storage/queue/ingest.py` applies the rules: `oversize` is the first, and `refusal` has the rest.
It lets a `transaction(draining=True)` past all but `event_too_large`, within an `Allowance`.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from reservoir.model.errors import CapacityRefused, EventTooLarge, ReservoirError, StorageFailed
from reservoir.model.limits import MIB, Limits, resume_bytes

# With less than this free, a commit could reach the WAL and then find no room in the database.
MARGIN_BYTES = MIB
# SQLite holds no row of a billion bytes, whatever the limits say.
LARGEST_EVENT_BYTES = 900 * MIB
# How far a draining transaction's appends may go once admission has shut.
ALLOWANCE_ROWS = 1_000
ALLOWANCE_BYTES = 4 * MIB


class Shortage(IntEnum):
    """Why there is no room. The ledger's `headroom_spent` holds one, so every process knows."""

    DISK = 1
    QUOTA = 2
    FILE_SIZE = 3
    INODES = 4


# These stop the database from growing, whatever the filesystem says is free.
HIDDEN_SHORTAGES = (Shortage.QUOTA, Shortage.FILE_SIZE)

_CAUSES_AND_CURES: dict[int, tuple[str, str]] = {
    Shortage.QUOTA: ("the disk quota is used up (EDQUOT)", "Raise the disk quota"),
    Shortage.FILE_SIZE: (
        "a file has reached the file size limit (RLIMIT_FSIZE)",
        "Raise the file size limit (ulimit -f, LimitFSIZE)",
    ),
    Shortage.INODES: ("the filesystem has no free inodes", "Delete some files to free inodes"),
}


class Usage(Protocol):
    pending_rows: int
    pending_bytes: int
    dead_letter_rows: int
    dead_letter_bytes: int
    quota_latch: str | None
    disk_latch: int
    headroom_spent: int


def oversize(limits: Limits, sizes: Sequence[int]) -> EventTooLarge | None:
    # A pending quota of zero is a pause, which says nothing about what could ever fit.
    max_rows, max_bytes = limits.max_pending_rows or None, limits.max_pending_bytes or None
    largest = max(sizes)
    if limits.max_event_bytes is not None and largest > limits.max_event_bytes:
        return _too_large("event", largest, "bytes", "max_event_bytes", limits.max_event_bytes)
    if largest > LARGEST_EVENT_BYTES:
        return _too_large("event", largest, "bytes", "SQLite's own limit", LARGEST_EVENT_BYTES)
    if max_bytes is not None and largest > max_bytes:
        return _too_large("event", largest, "bytes", "max_pending_bytes", max_bytes)
    if max_bytes is not None and sum(sizes) > max_bytes:
        return _too_large("batch", sum(sizes), "bytes", "max_pending_bytes", max_bytes)
    if max_rows is not None and len(sizes) > max_rows:
        return _too_large("batch", len(sizes), "events", "max_pending_rows", max_rows)
    return None


def exceeds_whole_quota(limits: Limits, rows: int, size: int) -> bool:
    return rows > (limits.max_pending_rows or rows) or size > (limits.max_pending_bytes or size)


def refusal(
    limits: Limits, usage: Usage, available: int | None, rows: int, size: int
) -> ReservoirError | None:
    """Why `rows` events of `size` bytes in all cannot enter now. Call `relatch` first."""
    if over := over_quota(limits, usage, rows, size):
        return over
    if reason := usage.quota_latch:
        limit, used = _quota(limits, usage, reason)
        detail = f"shut until usage ({used}) falls to {limits.resume_ratio:g} of {limit}"
        return CapacityRefused(reason, detail, limit=limit, used=used)
    if (limit := limits.max_dead_letter_rows) is not None and usage.dead_letter_rows > limit:
        return _past_dead_letters("rows", usage.dead_letter_rows, limit)
    if (limit := limits.max_dead_letter_bytes) is not None and usage.dead_letter_bytes > limit:
        return _past_dead_letters("bytes", usage.dead_letter_bytes, limit)
    if usage.disk_latch:
        detail = f"free disk fell to the reserve; shut until {resume_bytes(limits)} bytes are free"
        return CapacityRefused("disk_reserve", detail, limit=limits.reserve_bytes, used=available)
    if available is None and limits.unknown_disk == "refuse":
        return CapacityRefused("disk_unknown", "free disk space cannot be read")
    return no_room(usage, available, size)


def over_quota(limits: Limits, usage: Usage, rows: int, size: int) -> CapacityRefused | None:
    limit, used = limits.max_pending_rows, usage.pending_rows
    if limit is not None and used + rows > limit:
        detail = f"{used} events are pending, and {rows} more would pass the limit of {limit}"
        return CapacityRefused("pending_rows", detail, limit=limit, used=used)
    limit, used = limits.max_pending_bytes, usage.pending_bytes
    if limit is not None and (used + size > limit or limit == 0):
        detail = f"{used} bytes are pending, and {size} more would pass the limit of {limit}"
        return CapacityRefused("pending_bytes", detail, limit=limit, used=used)
    return None


def no_room(usage: Usage, available: int | None, size: int) -> StorageFailed | None:
    if usage.headroom_spent:
        return storage_full(usage.headroom_spent)
    if available is not None and available < disk_cost(size) + MARGIN_BYTES:
        return StorageFailed("storage_full", f"the disk has only {available} bytes free")
    return None


def storage_full(shortage: int, prefix: str = "") -> StorageFailed:
    if shortage not in _CAUSES_AND_CURES:
        return StorageFailed("storage_full", "the headroom for draining is not restored yet")
    cause, cure = _CAUSES_AND_CURES[shortage]
    error = StorageFailed("storage_full", prefix + cause)
    error.action = f"{cure}; the backlog still drains, and admission reopens by itself."
    return error


def disk_cost(size: int) -> int:
    """An event is written twice: to the WAL, then to the database."""
    return 2 * size


class Allowance:
    """What one draining transaction may still append after admission has refused it."""

    def __init__(self) -> None:
        self._rows = ALLOWANCE_ROWS
        self._bytes = ALLOWANCE_BYTES

    def take(self, limits: Limits, usage: Usage, rows: int, size: int) -> bool:
        # All transactions together may pass a quota by only one allowance. Otherwise a series of
        # them could grow the backlog without end.
        if rows > self._rows or size > self._bytes:
            return False
        max_rows, max_bytes = limits.max_pending_rows, limits.max_pending_bytes
        if max_rows is not None and usage.pending_rows + rows > max_rows + ALLOWANCE_ROWS:
            return False
        if max_bytes is not None and usage.pending_bytes + size > max_bytes + ALLOWANCE_BYTES:
            return False
        self._rows -= rows
        self._bytes -= size
        return True


def relatch(limits: Limits, usage: Usage, available: int | None) -> None:
    """Bring both latches up to date with usage and free space."""
    if usage.quota_latch:
        limit, used = _quota(limits, usage, usage.quota_latch)
        if (
            limit is None
            or limits.resume_ratio == 1
            or used <= round(limit * limits.resume_ratio, 6)
        ):
            usage.quota_latch = None
    if limits.reserve_bytes is None:
        usage.disk_latch = 0
    elif available is not None:
        if available <= limits.reserve_bytes:
            usage.disk_latch = 1
        elif usage.disk_latch and available >= (resume_bytes(limits) or 0):
            usage.disk_latch = 0


def latch(limits: Limits, usage: Usage, refused: ReservoirError) -> None:
    if limits.resume_ratio < 1 and refused.reason in ("pending_rows", "pending_bytes"):
        usage.quota_latch = refused.reason
        relatch(limits, usage, None)


def disk_is_full(available: int | None) -> bool:
    return available is not None and available < MARGIN_BYTES


def _quota(limits: Limits, usage: Usage, reason: str) -> tuple[int | None, int]:
    if reason == "pending_rows":
        return limits.max_pending_rows, usage.pending_rows
    return limits.max_pending_bytes, usage.pending_bytes


def _too_large(what: str, used: int, unit: str, name: str, limit: int) -> EventTooLarge:
    detail = f"the {what} has {used} {unit}, and {name} is {limit}"
    return EventTooLarge(f"{what}_too_large", detail, limit=limit, used=used)


def _past_dead_letters(unit: str, used: int, limit: int) -> CapacityRefused:
    detail = f"dead letters hold {used} {unit}, and max_dead_letter_{unit} is {limit}"
    return CapacityRefused("dead_letters", detail, limit=limit, used=used)
