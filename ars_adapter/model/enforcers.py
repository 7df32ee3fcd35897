"""Run-time checks of the storage policies P1 to P5. Each raises an error that cites its policy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ars_adapter.model.errors import PolicyViolation
from ars_adapter.model.settings import ResidentWindow
from ars_adapter.model.tables import LOG_ENTRIES, MIRRORED, Row, Table

P1, P2, P3, P4, P5 = (
    f"klappy://canon/constraints/ars-bounded-storage#P{number}" for number in range(1, 6)
)

MAX_ROW_BYTES = 64 * 1024
LARGE_LOG_TYPES = frozenset({"flight-seeded"})
ROTATE_DOWN_TO = 0.8
_ROTATION_ROUNDS = 3


def assert_bounded_row(table: Table, serialized: bytes) -> None:
    """klappy://canon/constraints/ars-bounded-storage#P1: no oversized row reaches SQLite."""
    if len(serialized) > MAX_ROW_BYTES:
        raise PolicyViolation(
            P1, f"a row of {table.name} has {len(serialized)} bytes; the cap is {MAX_ROW_BYTES}"
        )


def offload_or_reject(
    table: Table, row: Row, serialize: Callable[[], bytes], offload: Callable[[str], None]
) -> bytes:
    """klappy://canon/constraints/ars-bounded-storage#P2: large values become pointers.

    `offload` moves a field out of the row. Prompts and results always move, and then the largest
    other fields do, until the row fits. Returns the row, serialized.
    """
    inline = [name for name in table.bodies if name in row and f"{name}_ref" not in row]
    for name in inline[:]:
        if _large_by_type(table, row, name) or len(row[name]) > MAX_ROW_BYTES:
            offload(name)
            inline.remove(name)
    for name in table.bodies:
        if name in row and _large_by_type(table, row, name):
            raise PolicyViolation(P2, f"{table.name}.{name} may not be stored inline")
    while len(serialized := serialize()) > MAX_ROW_BYTES and inline:
        inline.sort(key=lambda name: len(row[name].encode()))
        offload(inline.pop())
    assert_bounded_row(table, serialized)
    return serialized


def _large_by_type(table: Table, row: Row, name: str) -> bool:
    if table is LOG_ENTRIES and name == "data":
        return row["type"] in LARGE_LOG_TYPES
    return table.bodies[name].always_offloaded


class ResidentUsage(NamedTuple):
    """The number, size and greatest age of the rows that count against a resident window."""

    rows: int
    bytes: int
    oldest_seconds: float


class Excess(NamedTuple):
    """A table's oldest rows must leave: this many, this many bytes, and all that are this old."""

    rows: int
    bytes: int
    older_than_seconds: float | None


def excess(window: ResidentWindow, usage: ResidentUsage) -> Excess | None:
    """What must rotate, if anything. Aiming well below the bound keeps segments few and large."""

    def over(used: int, bound: int) -> int:
        return used - int(bound * ROTATE_DOWN_TO) if used > bound else 0

    too_old = usage.oldest_seconds > window.max_age_seconds
    found = Excess(
        over(usage.rows, window.max_rows),
        over(usage.bytes, window.max_bytes),
        window.max_age_seconds * ROTATE_DOWN_TO if too_old else None,
    )
    return found if any(found) else None


def enforce_retention_bound(
    table: Table,
    window: ResidentWindow,
    measure: Callable[[], ResidentUsage],
    rotate: Callable[[Excess], int],
) -> int:
    """klappy://canon/constraints/ars-bounded-storage#P3: a pass leaves a table in its window.

    `rotate` returns how many rows it archived; no other row may disappear. The table may end up too
    large only if writers refilled it meanwhile. Returns the number of rows rotated.
    """
    before = usage = measure()
    rotated = 0
    for _ in range(_ROTATION_ROUNDS):
        if (found := excess(window, usage)) is None:
            break
        rotated += rotate(found)
        usage = measure()
    arrived = usage.rows - (before.rows - rotated)
    if arrived < 0:
        raise PolicyViolation(P3, f"{-arrived} rows left {table.name} without being archived")
    if excess(window, usage) and not (rotated and arrived):
        raise PolicyViolation(P3, f"{table.name} is outside its resident window after rotation")
    return rotated


current_path: ContextVar[str | None] = ContextVar("ars_path", default=None)
"""What the current thread is running: "request" inside a tool, and "alarm" inside the alarm."""


@contextmanager
def alarm_path() -> Iterator[None]:
    if current_path.get() == "request":
        raise PolicyViolation(P4, "a tool may not run the alarm")
    token = current_path.set("alarm")
    try:
        yield
    finally:
        current_path.reset(token)


def assert_mirror_off_path() -> None:
    """klappy://canon/constraints/ars-bounded-storage#P4: only the alarm changes objects."""
    if current_path.get() != "alarm":
        raise PolicyViolation(P4, "objects may be written only by the alarm")


class Digest(NamedTuple):
    """The line count and hash of a table that was written out as JSON Lines."""

    rows: int
    sha256: str


def assert_snapshot_manifest(listed: Mapping[str, Digest], stored: Mapping[str, Digest]) -> None:
    """klappy://canon/constraints/ars-bounded-storage#P5: a full snapshot is whole and true.

    `listed` is what the manifest says, and `stored` is what was read back from the objects.
    """
    for name in MIRRORED:
        if name not in listed:
            raise PolicyViolation(P5, f"the snapshot's manifest leaves out {name}")
        if listed[name] != stored.get(name):
            raise PolicyViolation(P5, f"the snapshot's {name}.jsonl does not match its manifest")
