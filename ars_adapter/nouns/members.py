"""Members: the people and agents of an account."""

from typing import Any, Unpack

from msgspec import UNSET, UnsetType

from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Cursor, Label, PageSize, WriteOptions
from ars_adapter.model.replies import Reply
from ars_adapter.model.tables import MEMBERS
from ars_adapter.nouns.noun import Noun, read_tool, write_tool


class Members(Noun):
    @write_tool("member_upsert", MEMBERS, "upsert")
    def upsert(
        self,
        write: RowWrite,
        *,
        id: Label,
        name: Label | UnsetType | None = UNSET,
        role: Label | UnsetType | None = UNSET,
        data: Any = UNSET,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Add or change a member: a person or an agent of this account. Returns it.

        A field that is left out keeps its value, and null clears it.

        Args:
            id: A name of your choice. A member that has it already is changed.
            name: The name to show.
            role: What the member does. It grants no rights.
            data: Any JSON value. It replaces the earlier one whole.
        """
        return self._upsert(write, MEMBERS, id, name=name, role=role, data=data)

    @read_tool("member_get", MEMBERS, "get")
    def get(self, *, id: Label) -> Reply:
        """Get one member: a person or an agent of this account.

        Args:
            id: The member's `id`.
        """
        return self._get(MEMBERS, id)

    @write_tool("member_remove", MEMBERS, "remove", draining=True)
    def remove(self, write: RowWrite, *, id: Label, **_: Unpack[WriteOptions]) -> Reply:
        """Remove a member. No session or lease is affected.

        Args:
            id: The member to remove.
        """
        return self._remove(write, MEMBERS, id)

    @read_tool("member_list", MEMBERS, "list")
    def list(self, *, cursor: Cursor | None = None, limit: PageSize = 100) -> Reply:
        """List the people and agents of this account, by id.

        Returns `items` and `next_cursor`.
        """
        return self._list(MEMBERS, cursor, limit)
