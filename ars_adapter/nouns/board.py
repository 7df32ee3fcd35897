"""The board is its rows. Markdown is only ever rendered from them, and never read back.

klappy://canon/constraints/ars-bounded-storage#P6
"""

import re
from collections import defaultdict
from typing import Any, Unpack

from msgspec import UNSET, UnsetType

from ars_adapter.db.next_item import best_free_item
from ars_adapter.db.queries import select
from ars_adapter.db.reading import Listing
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import (
    Cursor,
    Label,
    PageSize,
    Priority,
    Text,
    TtlSeconds,
    WriteOptions,
)
from ars_adapter.model.replies import Omitted, Reply, field_value
from ars_adapter.model.tables import BOARD_ITEMS, LEASES, SESSIONS, WORKSTREAMS, Row, Table
from ars_adapter.nouns import leases
from ars_adapter.nouns.noun import Noun, read_tool, resident, write_tool

_MARKUP = re.compile(r"[\\`*_\[\]<>|#&~!$]")
_LINE_BREAK = re.compile(r"\r\n|[\r\n]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_COLUMNS = ("id", "title", "status", "priority", "notes")


class Board(Noun):
    @write_tool("board_upsert", BOARD_ITEMS, "upsert")
    def upsert(
        self,
        write: RowWrite,
        *,
        id: Label,
        title: Text,
        status: Label | UnsetType | None = UNSET,
        priority: Priority | UnsetType | None = UNSET,
        workstream: Label | UnsetType | None = UNSET,
        notes: str | UnsetType | None = UNSET,
        lease_id: Label | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Add or change an item. A field that is left out keeps its value, and null clears it."""
        if lease_id is not None:
            leases.require(self._account, write, lease_id, id)
        fields = {"status": status, "priority": priority, "workstream": workstream, "notes": notes}
        return self._upsert(write, BOARD_ITEMS, id, title=title, **fields)

    @write_tool("board_claim_next", BOARD_ITEMS, "claim")
    def claim_next(
        self,
        write: RowWrite,
        *,
        session_id: Label,
        status: Label | None = None,
        workstream: Label | None = None,
        ttl_seconds: TtlSeconds | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Lease the best free item. Returns `item` and `lease`, both null if nothing is free."""
        resident(write, SESSIONS, session_id, "open")
        now_ms = self._account.lease_clock.now_ms(write)
        if (item := best_free_item(write.tx, now_ms, status, workstream)) is None:
            return {"item": None, "lease": None}
        # Even the session's own lapsed lease is replaced: one of its workers may still be using it.
        for lapsed in leases.on_item(write, item["id"]):
            leases.expire(write, lapsed)
        lease = leases.take(self._account, write, session_id, item["id"], ttl_seconds)
        write.log("lease-claimed", leases.named(lease))
        return {
            "item": self._written(write, BOARD_ITEMS, item),
            "lease": self._written(write, LEASES, lease),
        }

    @write_tool("board_remove", BOARD_ITEMS, "remove", draining=True)
    def remove(
        self,
        write: RowWrite,
        *,
        id: Label,
        lease_id: Label | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Remove an item, and release its lease."""
        if lease_id is not None:
            leases.require(self._account, write, lease_id, id)
        # Otherwise the holder's next upsert would put the item back.
        for lease in leases.on_item(write, id):
            leases.release(write, lease)
        return self._remove(write, BOARD_ITEMS, id)

    @read_tool("board_get", BOARD_ITEMS, "get")
    def get(self, *, id: Label) -> Reply:
        """One item."""
        return self._get(BOARD_ITEMS, id)

    @read_tool("board_export", BOARD_ITEMS, "export")
    def export(self) -> Reply:
        """The board as Markdown, the same for the same board."""
        with self._account.reservoir.read() as db:
            workstreams = select(db, WORKSTREAMS, "ORDER BY id")
            items = select(db, BOARD_ITEMS, "ORDER BY id")
        load = Listing(self._account.records).body
        omitted: dict[str, str] = {}

        def cells(table: Table, row: Row) -> dict[str, str]:
            found = {name: _as_text(row.get(name)) for name in _COLUMNS}
            for name in ("title", "notes"):
                try:
                    found[name] = _as_text(field_value(table, row, name, load))
                except Omitted as reason:
                    found[name] = "*omitted*"
                    omitted[f"{table.noun}/{row['id']}/{name}"] = str(reason)
            return found

        markdown = _render(
            {row["id"]: cells(WORKSTREAMS, row) for row in workstreams},
            [(row.get("workstream"), cells(BOARD_ITEMS, row)) for row in items],
        )
        return {"markdown": markdown, **({"omitted": omitted} if omitted else {})}

    @read_tool("board_list", BOARD_ITEMS, "list")
    def list(
        self,
        *,
        status: Label | None = None,
        workstream: Label | None = None,
        cursor: Cursor | None = None,
        limit: PageSize = 100,
    ) -> Reply:
        """Page through the items, by id."""
        return self._list(BOARD_ITEMS, cursor, limit, status=status, workstream=workstream)


class Workstreams(Noun):
    @write_tool("workstream_upsert", WORKSTREAMS, "upsert")
    def upsert(
        self,
        write: RowWrite,
        *,
        id: Label,
        title: Text,
        status: Label | UnsetType | None = UNSET,
        priority: Priority | UnsetType | None = UNSET,
        workstream: Label | UnsetType | None = UNSET,
        notes: str | UnsetType | None = UNSET,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Add or change a workstream, as for an item. Its own `workstream` is its parent."""
        fields = {"status": status, "priority": priority, "workstream": workstream, "notes": notes}
        return self._upsert(write, WORKSTREAMS, id, title=title, **fields)

    @read_tool("workstream_list", WORKSTREAMS, "list")
    def list(self, *, cursor: Cursor | None = None, limit: PageSize = 100) -> Reply:
        """Page through the workstreams, by id."""
        return self._list(WORKSTREAMS, cursor, limit)


def _render(
    workstreams: dict[str, dict[str, str]], items: list[tuple[str | None, dict[str, str]]]
) -> str:
    rows: dict[str | None, list[str]] = defaultdict(list)
    for workstream, cells in items:
        rows[workstream].append(_table_row(*cells.values()))
    named = sorted({*workstreams, *(name for name in rows if name is not None)})
    blocks = ["# Board"]
    for name in [*named, None] if None in rows else named:
        if stream := workstreams.get(name or ""):
            blocks.append(f"## {stream['title']} ({stream['id']})")
            blocks += [
                f"{field.title()}: {stream[field]}" for field in _COLUMNS[2:] if stream[field]
            ]
        else:
            blocks.append(f"## {'No workstream' if name is None else _as_text(name)}")
        head = [_table_row(*map(str.title, _COLUMNS)), _table_row(*["---"] * len(_COLUMNS))]
        blocks.append("\n".join(head + rows[name]) if rows[name] else "No items.")
    return "\n\n".join(blocks) + "\n"


def _table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _as_text(value: Any) -> str:
    """Text that can neither leave its cell, become markup, nor drive a terminal."""
    escaped = _MARKUP.sub(r"\\\g<0>", "" if value is None else str(value))
    return _CONTROL.sub(" ", _LINE_BREAK.sub("<br>", escaped))
