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
        """Add an item of work to the board, or change one. Returns the item.

        A field that is left out keeps its value, and null clears it. To finish an item, set its
        status to `done` and give your `lease_id`.

        Args:
            id: A name of your choice, such as fix-login. An item that has it already is changed.
            title: What is to be done. It is required even for a change, so repeat it to keep it.
            status: Any short text. board_claim_next hands out items with none or with one such as
                `todo` or `in_progress`, and passes over those such as `blocked` or `done`.
            priority: An integer, lowest first. `critical`, `high`, `medium` and `low` count as 0 to
                3, and `P1` as 1.
            workstream: The `id` of the workstream that it belongs to.
            notes: Details, as text. It replaces the earlier notes.
        """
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
        """Find the best free item on the board and lease it to your session, in one step.

        Returns `item` and `lease`. Both are null if nothing is free, which is not an error. Best is
        the most urgent priority, and then the oldest. Free is held by nobody, with no status or one
        of: open, new, todo, ready, pending, queued, backlog, claimed, active, doing, in_progress.
        The item is not changed. Send heartbeats while you work. Then call board_upsert with status
        `done` and `lease.lease_id`, and release the lease.

        Args:
            status: Take only an item with this status, which may be another, such as `review`. A
                finished status, such as `done`, is refused.
            workstream: Take only an item of this workstream.
        """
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
        """Remove an item from the board, and release any lease on it. Its runs stay.

        To record that it is finished, set its status with board_upsert instead.

        Args:
            id: The item to remove.
        """
        if lease_id is not None:
            leases.require(self._account, write, lease_id, id)
        # Otherwise the holder's next upsert would put the item back.
        for lease in leases.on_item(write, id):
            leases.release(write, lease)
        return self._remove(write, BOARD_ITEMS, id)

    @read_tool("board_get", BOARD_ITEMS, "get")
    def get(self, *, id: Label) -> Reply:
        """Get one item of the board, with its whole notes.

        Args:
            id: The item's `id`, which leases and runs call `item_id`.
        """
        return self._get(BOARD_ITEMS, id)

    @read_tool("board_export", BOARD_ITEMS, "export")
    def export(self) -> Reply:
        """Get the whole board as `markdown`, for people to read. It changes nothing."""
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
        """List the board's items, by id. To pick one to work on, use board_claim_next.

        Returns `items` and `next_cursor`.

        Args:
            status: Only items with exactly this status.
            workstream: Only items of this workstream.
        """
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
        """Add or change a workstream, which is a group of board items. Returns it.

        A field that is left out keeps its value, and null clears it.

        Args:
            id: A name of your choice, which items give as their `workstream`.
            title: What it is about. It is required even for a change.
            status: Any short text. It does not affect which items are handed out.
            priority: An integer or a name. It does not affect which items are handed out.
            workstream: The `id` of its parent workstream.
            notes: Details, as text. It replaces the earlier notes.
        """
        fields = {"status": status, "priority": priority, "workstream": workstream, "notes": notes}
        return self._upsert(write, WORKSTREAMS, id, title=title, **fields)

    @read_tool("workstream_list", WORKSTREAMS, "list")
    def list(self, *, cursor: Cursor | None = None, limit: PageSize = 100) -> Reply:
        """List the workstreams, which group the board's items, by id.

        Returns `items` and `next_cursor`.
        """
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
