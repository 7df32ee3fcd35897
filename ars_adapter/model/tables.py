"""A description of each table, for code that treats them all alike. The DDL is in `migrations`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

Row = dict[str, Any]
"""A row as it is stored, by column. A NULL column is left out."""


class Body(NamedTuple):
    """A field of any size. If too large for its row, it is an object that POINTER columns name."""

    is_text: bool = False  # otherwise any JSON value
    always_offloaded: bool = False  # such a field has no inline column


TEXT, JSON = Body(is_text=True), Body()
POINTER = ("ref", "bytes", "sha256")
_RECORD = {"provenance": JSON, "extra": JSON}


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    plain: tuple[str, ...]  # the primary key comes first
    bodies: Mapping[str, Body] = field(default_factory=dict)
    noun: str | None = None  # what tools call a row; None for a bookkeeping table
    ended: str | None = None  # the time column that, once set, lets a row rotate

    @property
    def key(self) -> str:
        return self.plain[0]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        inline = [name for name, body in self.bodies.items() if not body.always_offloaded]
        pointers = [f"{name}_{part}" for name in self.bodies for part in POINTER]
        return (*self.plain, *inline, *pointers)

    @cached_property
    def as_json(self) -> str:
        """SQL that gives a row as JSON without its NULLs. It saves encoding each row in Python."""
        pairs = ", ".join(f"'{column}', {self.name}.{column}" for column in self.columns)
        return f"json_patch('{{}}', json_object({pairs}))"


def _record(name: str, noun: str, plain: str, *, ended: str | None = None, **bodies: Body) -> Table:
    return Table(name, tuple(plain.split()), {**bodies, **_RECORD}, noun, ended)


SESSIONS = _record(
    "sessions",
    "session",
    "id role class status started_at_ms heartbeat_at_ms deadline_ms ended_at_ms",
    ended="ended_at_ms",
    note=TEXT,
    debrief=JSON,
)
LEASES = _record(
    "leases",
    "lease",
    "id item_id session_id status ttl_ms claimed_at_ms deadline_ms ended_at_ms",
    ended="ended_at_ms",
)
_CARD = "id status priority workstream created_at_ms updated_at_ms"
BOARD_ITEMS = _record("board_items", "board_item", _CARD, title=TEXT, notes=TEXT)
WORKSTREAMS = _record("workstreams", "workstream", _CARD, title=TEXT, notes=TEXT)
LOG_ENTRIES = _record(
    "log_entries", "log_entry", "seq at_ms type data_rest", ended="at_ms", data=JSON
)
RUNS = _record(
    "runs",
    "run",
    "id session_id item_id status started_at_ms deadline_ms ended_at_ms result_summary",
    ended="ended_at_ms",
    result=Body(always_offloaded=True),
)
SEEDS = _record(
    "seeds",
    "seed",
    "run_id created_at_ms prompt_preview",
    prompt=Body(is_text=True, always_offloaded=True),
)
MEMBERS = _record("members", "member", "id name role created_at_ms updated_at_ms", data=JSON)
DRIVER_FLIGHTS = _record(
    "driver_flights", "driver_flight", "id status created_at_ms updated_at_ms", data=JSON
)
DRIVER_KV = _record("driver_kv", "driver_kv", "key created_at_ms updated_at_ms", value=JSON)

BLOB_REFS = Table(  # its `digest` is a short preview for people, not a hash
    "blob_refs", ("id", "owner_table", "owner_id", "ref", "bytes", "sha256", "digest")
)
SEGMENTS = Table(  # the segments of every table that rotates, not only of the log
    "archived_log_segments",
    (
        *("ref", "table_name", "from_seq", "to_seq", "first_key", "last_key"),
        *("row_count", "bytes", "sha256", "version", "archived_at_ms"),
    ),
)
IDEMPOTENCY_KEYS = Table(
    "idempotency_keys", ("id", "key", "request_sha256", "at_ms"), {"reply": JSON}
)
LEASE_CLOCK = Table("lease_clock", ("id", "paused_ms", "resumed_at_ms"))

MIRRORED = {
    table.name: table
    for table in (
        *(SESSIONS, LEASES, BOARD_ITEMS, WORKSTREAMS, LOG_ENTRIES, RUNS, SEEDS, MEMBERS),
        *(DRIVER_FLIGHTS, DRIVER_KV, BLOB_REFS, SEGMENTS, IDEMPOTENCY_KEYS, LEASE_CLOCK),
    )
}
ROTATING = tuple(table for table in MIRRORED.values() if table.ended)
