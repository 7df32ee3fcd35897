"""The caller's own state, which the adapter only stores: a row for each "flight" and each key.

klappy://canon/constraints/ars-bounded-storage#P1
"""

from typing import Any, Unpack

from msgspec import UNSET, UnsetType

from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Cursor, Label, PageSize, WriteOptions
from ars_adapter.model.replies import Reply
from ars_adapter.model.tables import DRIVER_FLIGHTS, DRIVER_KV
from ars_adapter.nouns.noun import Noun, read_tool, write_tool


class DriverFlights(Noun):
    @write_tool("driver_flight_upsert", DRIVER_FLIGHTS, "upsert")
    def upsert(
        self,
        write: RowWrite,
        *,
        id: Label,
        status: Label | UnsetType | None = UNSET,
        data: Any = UNSET,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Add or change a flight: a record that the program which launches agents keeps of one.

        It is only stored, and launches nothing. A field that is left out keeps its value, and null
        clears it.

        Args:
            id: A name of your choice. A flight that has it already is changed.
            status: Any short text, by which flights can be listed.
            data: Any JSON value. It replaces the earlier one whole.
        """
        return self._upsert(write, DRIVER_FLIGHTS, id, status=status, data=data)

    @read_tool("driver_flight_get", DRIVER_FLIGHTS, "get")
    def get(self, *, id: Label) -> Reply:
        """Get one flight that driver_flight_upsert stored.

        Args:
            id: The flight's `id`.
        """
        return self._get(DRIVER_FLIGHTS, id)

    @write_tool("driver_flight_remove", DRIVER_FLIGHTS, "remove", draining=True)
    def remove(self, write: RowWrite, *, id: Label, **_: Unpack[WriteOptions]) -> Reply:
        """Remove a flight's record. It stops no agent.

        Args:
            id: The flight to remove.
        """
        return self._remove(write, DRIVER_FLIGHTS, id)

    @read_tool("driver_flight_list", DRIVER_FLIGHTS, "list")
    def list(
        self, *, status: Label | None = None, cursor: Cursor | None = None, limit: PageSize = 100
    ) -> Reply:
        """List the flights that driver_flight_upsert stored, by id.

        Returns `items` and `next_cursor`.

        Args:
            status: Only flights with exactly this status.
        """
        return self._list(DRIVER_FLIGHTS, cursor, limit, status=status)


class DriverKv(Noun):
    @write_tool("driver_kv_upsert", DRIVER_KV, "upsert")
    def upsert(
        self, write: RowWrite, *, key: Label, value: Any, **_: Unpack[WriteOptions]
    ) -> Reply:
        """Set a key in the account's shared key-value store. The last write wins.

        Args:
            key: A name of your choice.
            value: Any JSON value. It replaces the earlier one whole.
        """
        return self._upsert(write, DRIVER_KV, key, value=value)

    @read_tool("driver_kv_get", DRIVER_KV, "get")
    def get(self, *, key: Label) -> Reply:
        """Get a key's `value` from the key-value store. An unset key is `not_found`.

        Args:
            key: The key to read.
        """
        return self._get(DRIVER_KV, key)

    @write_tool("driver_kv_remove", DRIVER_KV, "remove", draining=True)
    def remove(self, write: RowWrite, *, key: Label, **_: Unpack[WriteOptions]) -> Reply:
        """Remove a key and its value from the key-value store.

        Args:
            key: The key to remove.
        """
        return self._remove(write, DRIVER_KV, key)

    @read_tool("driver_kv_list", DRIVER_KV, "list")
    def list(self, *, cursor: Cursor | None = None, limit: PageSize = 100) -> Reply:
        """List the key-value store's keys, in order, with their values.

        Returns `items` and `next_cursor`.
        """
        return self._list(DRIVER_KV, cursor, limit)
