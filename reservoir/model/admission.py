"""Whether new events may enter. No I/O happens here.

The first rule that applies decides. Exactly at a limit is accepted.

    would not fit an empty reservoir                  event_too_large, batch_too_large
    an operator has paused ingress                    paused
    would pass a pending quota, or it is latched      pending_rows, pending_bytes
    dead letters are past a limit                     dead_letters
    the disk reserve is latched                       disk_reserve
    free space is unknown, and that is to refuse      disk_unknown
    the headroom is spent, or the disk is too full    storage_full

The first four are about a *family*: the stream that is appended to, and then its copies, which
must all have room. A stream's quota is what the other streams leave it (`usage.py`).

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
from reservoir.model.streams import BOUNDED, Terms
from reservoir.model.usage import Usage

# With less than this free, a commit could reach the WAL and then find no room in the database.
MARGIN_BYTES = MIB
# SQLite holds no row of a billion bytes, whatever the limits say.
LARGEST_EVENT_BYTES = 900 * MIB
# How far a draining transaction's appends may go once admission has shut.
ALLOWANCE_ROWS = 1_000
ALLOWANCE_BYTES = 4 * MIB

# What the file takes beyond an event's size: for its row and a key's, and for a copy's pages.
_ROW_BYTES = 200
_COPY_BYTES = 8 * 1024

_UNITS = {"pending_rows": "events", "pending_bytes": "bytes"}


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


class DiskState(Protocol):
    disk_latch: int
    headroom_spent: int


def oversize(terms: Terms, sizes: Sequence[int]) -> EventTooLarge | None:
    max_rows, max_bytes = terms.max_batch_rows, terms.max_batch_bytes
    largest, max_event_bytes = max(sizes), terms.limits.max_event_bytes
    if max_event_bytes is not None and largest > max_event_bytes:
        return _too_large(terms, "event", largest, "max_event_bytes", max_event_bytes)
    if largest > LARGEST_EVENT_BYTES:
        return _too_large(terms, "event", largest, "SQLite's own limit", LARGEST_EVENT_BYTES)
    if max_bytes is not None and largest > max_bytes:
        return _too_large(terms, "event", largest, "max_pending_bytes", max_bytes)
    if max_bytes is not None and sum(sizes) > max_bytes:
        return _too_large(terms, "batch", sum(sizes), "max_pending_bytes", max_bytes)
    if max_rows is not None and len(sizes) > max_rows:
        return _too_large(terms, "batch", len(sizes), "max_pending_rows", max_rows)
    return None


def exceeds_whole_quota(terms: Terms, rows: int, size: int) -> bool:
    return rows > (terms.max_batch_rows or rows) or size > (terms.max_batch_bytes or size)


def refusal(
    family: Sequence[Usage],
    disk: DiskState,
    available: int | None,
    rows: int,
    size: int,
    heeds_pause: bool = True,
) -> ReservoirError | None:
    """Why `rows` events of `size` bytes in all cannot enter now. Call `relatch_disk` first."""
    terms = family[0].terms
    if terms.ingress_paused_at and heeds_pause:
        detail = "an operator has paused ingress" + ("" if terms.is_alone else f" to {terms.name}")
        return CapacityRefused("paused", detail, stream=terms.name)
    if over := over_quota(family, rows, size):
        return over
    for stream in family:
        may_be_shut = stream.quota_latch or stream.dead_letter_rows
        if may_be_shut and (shut := _latched(stream) or past_dead_letters(stream)):
            return shut
    return disk_refusal(terms.limits, disk, available, disk_cost(rows, size, len(family)))


def disk_refusal(
    limits: Limits, disk: DiskState, available: int | None, cost: int
) -> ReservoirError | None:
    if disk.disk_latch:
        detail = f"free disk fell to the reserve; shut until {resume_bytes(limits)} bytes are free"
        return CapacityRefused("disk_reserve", detail, limit=limits.reserve_bytes, used=available)
    if available is None and limits.unknown_disk == "refuse":
        return CapacityRefused("disk_unknown", "free disk space cannot be read")
    return no_room(disk, available, cost)


def over_quota(
    family: Sequence[Usage], rows: int, size: int, spare_rows: int = 0, spare_bytes: int = 0
) -> CapacityRefused | None:
    if len(family) == 1 and _has_plenty(family[0], rows, size):
        return None
    return _over(family, "pending_rows", rows, spare_rows) or _over(
        family, "pending_bytes", size, spare_bytes
    )


def crowds_out_senders(stream: Usage, size: int) -> CapacityRefused | None:
    """A replay is faster than any downstream. If it filled the quota, senders would be refused."""
    for figure, wanted in (("pending_rows", 1), ("pending_bytes", size)):
        limit, used = stream.quota(figure), getattr(stream, figure)
        if limit is not None and used and 2 * (used + wanted) > limit:
            detail = f"{used} {_UNITS[figure]} are pending, and a replay stops at half of the limit"
            return _refused(stream, figure, f"{detail} of {limit}, to leave room", limit, used)
    return None


def no_room(disk: DiskState, available: int | None, cost: int) -> StorageFailed | None:
    if disk.headroom_spent:
        return storage_full(disk.headroom_spent)
    if available is not None and available < cost + MARGIN_BYTES:
        return StorageFailed("storage_full", f"the disk has only {available} bytes free")
    return None


def storage_full(shortage: int, prefix: str = "") -> StorageFailed:
    if shortage not in _CAUSES_AND_CURES:
        return StorageFailed("storage_full", "the headroom for draining is not restored yet")
    cause, cure = _CAUSES_AND_CURES[shortage]
    error = StorageFailed("storage_full", prefix + cause)
    error.action = f"{cure}; the backlog still drains, and admission reopens by itself."
    return error


def disk_cost(rows: int, size: int, streams: int = 1) -> int:
    """Each stream's events are written twice: to the WAL, then to the database.

    Compression is not counted on. Each copy has its own pages to begin, however little it gets.
    """
    return 2 * (streams * (size + rows * _ROW_BYTES) + (streams - 1) * _COPY_BYTES)


class Allowance:
    """What one draining transaction may still append after admission has refused it."""

    def __init__(self) -> None:
        self._rows = ALLOWANCE_ROWS
        self._bytes = ALLOWANCE_BYTES

    def take(self, family: Sequence[Usage], rows: int, size: int) -> bool:
        if rows * len(family) > self._rows or size * len(family) > self._bytes:
            return False
        # All transactions together may pass a quota by only one allowance. Otherwise a series of
        # them could grow the backlog without end.
        if over_quota(family, rows, size, ALLOWANCE_ROWS, ALLOWANCE_BYTES):
            return False
        self._rows -= rows * len(family)
        self._bytes -= size * len(family)
        return True


def relatch_disk(limits: Limits, disk: DiskState, available: int | None) -> None:
    if limits.reserve_bytes is None:
        disk.disk_latch = 0
    elif available is not None:
        if available <= limits.reserve_bytes:
            disk.disk_latch = 1
        elif disk.disk_latch and available >= (resume_bytes(limits) or 0):
            disk.disk_latch = 0


def relatch(stream: Usage) -> None:
    """Clear a quota's latch if usage has fallen far enough. Call it before usage rises again."""
    if stream.quota_latch and not _latched(stream):
        stream.set_latch(None)


def latch(stream: Usage, reason: str) -> None:
    """A stream has been refused for that reason."""
    if reason in _UNITS and _holds_latch(stream, reason):
        stream.set_latch(reason)


def drain_to(stream: Usage, refusal: ReservoirError, rows: int, size: int) -> dict[str, int]:
    """Which figure of the stream that a refusal names must fall, and how far, to admit so much."""
    figure, limit = refusal.reason, refusal.limit or 0
    if figure == "dead_letters":
        caps = {name: stream.cap(name) for name in ("dead_letter_rows", "dead_letter_bytes")}
        return {n: cap for n, cap in caps.items() if cap is not None and getattr(stream, n) > cap}
    if figure not in _UNITS:
        return {}
    level = limit - (rows if figure == "pending_rows" else size)
    if stream.quota_latch == figure:
        level = min(level, int(_latch_level(stream, stream.quota(figure) or 0)))
    return {figure: level} if level >= 0 else {}


def disk_is_full(available: int | None) -> bool:
    return available is not None and available < MARGIN_BYTES


def _has_plenty(stream: Usage, rows: int, size: int) -> bool:
    """The usual case, decided quickly: it would still be short of both quotas."""
    max_rows, max_bytes = stream.quota("pending_rows"), stream.quota("pending_bytes")
    return (max_rows is None or stream.pending_rows + rows < max_rows) and (
        max_bytes is None or stream.pending_bytes + size < max_bytes
    )


def _over(family: Sequence[Usage], figure: str, wanted: int, spare: int) -> CapacityRefused | None:
    by_all = 0
    if has_copies := len(family) > 1:
        by_all = sum(stream.would_take(figure, wanted) for stream in family)
        # When they run out of room together, name the one that is furthest past its floor. To
        # drain one that is within its floor would make no room for the others.
        family = sorted(family, key=lambda s: s.terms.bounds[figure].floor - getattr(s, figure))
    for stream in family:
        by_the_rest = by_all - stream.would_take(figure, wanted) if has_copies else 0
        limit, used = stream.quota(figure, by_the_rest), getattr(stream, figure)
        # A quota of zero is a pause, even for events of no bytes.
        if limit is not None and (used + wanted > limit + spare or limit + spare == 0):
            limit = max(limit, 0)
            detail = f"{used} {_UNITS[figure]} are pending, and {wanted} more would pass the limit"
            return _refused(stream, figure, f"{detail} of {limit}", limit, used)
    return None


def _holds_latch(stream: Usage, figure: str) -> bool:
    limit, ratio = stream.quota(figure), stream.terms.limits.resume_ratio
    if limit is None or ratio == 1:
        return False
    return bool(getattr(stream, figure) > _latch_level(stream, limit))


def _latch_level(stream: Usage, limit: int) -> float:
    return round(max(limit, 0) * stream.terms.limits.resume_ratio, 6)


def _latched(stream: Usage) -> CapacityRefused | None:
    if not (figure := stream.quota_latch) or not _holds_latch(stream, figure):
        return None
    limit, used = max(stream.quota(figure) or 0, 0), getattr(stream, figure)
    detail = f"shut until usage ({used}) falls to {stream.terms.limits.resume_ratio:g} of {limit}"
    return _refused(stream, figure, detail, limit, used)


def past_dead_letters(stream: Usage, rows: int = 0, size: int = 0) -> CapacityRefused | None:
    for unit, more in (("rows", rows), ("bytes", size)):
        limit, used = stream.cap(f"dead_letter_{unit}"), getattr(stream, f"dead_letter_{unit}")
        if limit is not None and used + more > limit:
            setting = _setting(stream.terms, f"max_dead_letter_{unit}")
            detail = f"dead letters hold {used} {unit}, and {setting} is {limit}"
            return _refused(stream, "dead_letters", detail, limit, used)
    return None


def _refused(stream: Usage, reason: str, detail: str, limit: int, used: int) -> CapacityRefused:
    if not stream.terms.is_alone:
        detail = f"in the stream {stream.name}, {detail}"
    if original := stream.terms.own.copy_of:
        detail += (
            f". It is a copy of {original}, which it shuts until it is drained, "
            'or detached with copy_of = "off"'
        )
    return CapacityRefused(reason, detail, limit=limit, used=used, stream=stream.name)


def _too_large(terms: Terms, what: str, used: int, setting: str, limit: int) -> EventTooLarge:
    unit = "events" if setting.endswith("_rows") else "bytes"
    detail = f"the {what} has {used} {unit}, and {_setting(terms, setting)} is {limit}"
    return EventTooLarge(f"{what}_too_large", detail, limit=limit, used=used, stream=terms.name)


def _setting(terms: Terms, setting: str) -> str:
    """With several streams, a stream's limit is seldom the very number that the operator set."""
    if terms.is_alone or setting not in BOUNDED.values():
        return setting
    return f"what {terms.name} may have of {setting}"
