"""The base class of each kind of record, and the decorators that make its methods tools."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import UNSET

from ars_adapter.db.account import Account
from ars_adapter.db.idempotency import IdempotentCall
from ars_adapter.db.queries import find
from ars_adapter.db.reading import Listing, segments_around
from ars_adapter.db.writing import RowWrite
from ars_adapter.model import descriptions
from ars_adapter.model.arguments import Signature
from ars_adapter.model.enforcers import current_path
from ars_adapter.model.json_values import quoted
from ars_adapter.model.replies import Reply, present
from ars_adapter.model.tables import Row, Table
from reservoir import ReservoirError

P = ParamSpec("P")
N = TypeVar("N", bound="Noun")


@dataclass(frozen=True)
class Tool:
    name: str
    noun: str
    verb: str
    writes: bool
    _draining: bool = field(repr=False)
    _method: Callable[..., Reply] = field(repr=False)
    _signature: Signature = field(repr=False)

    @property
    def description(self) -> str:
        return descriptions.of_tool(self._method.__doc__)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON schema of the arguments."""
        return self._signature.json_schema()


def run(tool: Tool, noun: "Noun", arguments: Any) -> Reply:
    checked = tool._signature.check(arguments)
    token = current_path.set("request")
    try:
        if tool.writes:
            return _run_write(tool, noun, checked)
        return tool._method(noun, **checked)
    finally:
        current_path.reset(token)


def _run_write(tool: Tool, noun: "Noun", arguments: dict[str, Any]) -> Reply:
    provenance, key = arguments.pop("provenance"), arguments.pop("idempotency_key")
    request = None
    if key is not None:
        given = {name: value for name, value in arguments.items() if value is not UNSET}
        if given.get("lease_id") is None:
            # Keys that were stored before a tool took this argument have hashes without it.
            given.pop("lease_id", None)
        request = IdempotentCall(key, tool.name, provenance["actor"], given)
    with noun._account.write(provenance, draining=tool._draining) as write:
        if request is None:
            return tool._method(noun, write, **arguments)
        if (earlier := request.earlier(write)) is None:
            reply = tool._method(noun, write, **arguments)
            request.remember(write, reply)
            return reply
    return request.first_reply(earlier, noun._account.records.body)


def read_tool(
    name: str, table: Table, verb: str
) -> Callable[[Callable[Concatenate[N, P], Reply]], Callable[Concatenate[N, P], Reply]]:
    return lambda method: _as_tool(method, name, table, verb, writes=False, draining=False)


def write_tool(
    name: str, table: Table, verb: str, *, draining: bool = False
) -> Callable[[Callable[Concatenate[N, RowWrite, P], Reply]], Callable[Concatenate[N, P], Reply]]:
    """The method runs inside one transaction. A `draining` one gets in despite a full outbox."""
    return lambda method: _as_tool(method, name, table, verb, writes=True, draining=draining)


def _as_tool(
    method: Callable[..., Reply], name: str, table: Table, verb: str, writes: bool, draining: bool
) -> Callable[..., Reply]:
    signature = Signature(method, writes=writes)
    tool = Tool(name, table.noun or "", verb, writes, draining, method, signature)

    @wraps(method)
    def typed(self: Noun, /, **arguments: Any) -> Reply:
        renamed = {signature.wire_names.get(key, key): value for key, value in arguments.items()}
        return run(tool, self, renamed)

    # Callers do not pass `write`, so it is hidden from help() and editors.
    declared = inspect.signature(method)
    shown = [parameter for parameter in declared.parameters.values() if parameter.name != "write"]
    typed.__dict__.update(tool=tool, __signature__=declared.replace(parameters=shown))
    return typed


def not_found(table: Table, key: str) -> ReservoirError:
    return ReservoirError("not_found", f"there is no {table.noun} {quoted(key)}")


def ended(table: Table, key: str, status: str) -> ReservoirError:
    return ReservoirError("conflict", f"{table.noun} {quoted(key)} is already {status}")


def resident(write: RowWrite, table: Table, key: str, *statuses: str) -> Row:
    """The record that a write is about, which must have one of these statuses."""
    if (row := find(write.tx, table, key)) is None:
        # Only the bucket knows which ids a rotated segment holds, and a write never waits for it.
        if segments_around(write.tx, table, key):
            raise ended(table, key, "over, or never was")
        raise not_found(table, key)
    if statuses and row["status"] not in statuses:
        raise ended(table, key, row["status"])
    return row


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


class Noun:
    def __init__(self, account: Account) -> None:
        self._account = account

    def _deadline_ms(self, write: RowWrite, from_now_ms: int) -> int:
        return self._account.lease_clock.now_ms(write) + from_now_ms

    def _written(self, write: RowWrite, table: Table, row: Row) -> Reply:
        clock = self._account.lease_clock
        paused_ms = clock.behind_wall_ms(write.tx) if "deadline_ms" in row else 0
        return present(table, row, write.body_in_hand, paused_ms)

    def _paused_ms(self) -> int:
        with self._account.reservoir.read() as db:
            return self._account.lease_clock.behind_wall_ms(db)

    def _find(self, table: Table, key: str) -> Row:
        if (row := self._account.records.find(table, key)) is None:
            raise not_found(table, key)
        return row

    def _get(self, table: Table, key: str) -> Reply:
        return present(table, self._find(table, key), self._account.records.body, self._paused_ms())

    def _list(self, table: Table, cursor: str | None, limit: int, **filters: str | None) -> Reply:
        records, paused_ms = self._account.records, self._paused_ms()
        chosen = {column: value for column, value in filters.items() if value is not None}
        listing = Listing(records)
        page = records.page(table, cursor or "", limit, chosen, listing)
        items = [present(table, row, listing.body, paused_ms) for row in page.rows]
        omitted = {"omitted": {"rotated": listing.skipped}} if listing.skipped else {}
        return {"items": items, "next_cursor": page.next_after, **omitted}

    def _upsert(self, write: RowWrite, table: Table, key: str, /, **fields: Any) -> Reply:
        """Fields that were left out keep their values."""
        stored = find(write.tx, table, key)
        values = {} if stored else {table.key: key, "created_at_ms": write.now_ms}
        values |= {name: value for name, value in fields.items() if value is not UNSET}
        values |= {"updated_at_ms": write.now_ms, "provenance": write.provenance}
        row = write.put(table, values, over=stored)
        write.log(_log_type(table, "upserted"), {table.key: key})
        return self._written(write, table, row)

    def _remove(self, write: RowWrite, table: Table, key: str) -> Reply:
        resident(write, table, key)
        write.remove(table, [key])
        write.log(_log_type(table, "removed"), {table.key: key})
        return {table.key: key, "removed": True}


def _log_type(table: Table, happened: str) -> str:
    return f"{table.noun}-{happened}".replace("_", "-")
