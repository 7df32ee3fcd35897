"""Writing rows, each with the change event from which the alarm will mirror it."""

import dataclasses
import json
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ars_adapter.db import changes
from ars_adapter.db.changes import Change
from ars_adapter.db.queries import scalar
from ars_adapter.model.enforcers import (
    LARGE_LOG_TYPES,
    MAX_ROW_BYTES,
    assert_bounded_row,
    offload_or_reject,
)
from ars_adapter.model.json_values import to_json
from ars_adapter.model.replies import PREVIEW_CHARACTERS, Omitted
from ars_adapter.model.tables import BLOB_REFS, LOG_ENTRIES, POINTER, Row, Table
from ars_adapter.objects.formats import sha256
from ars_adapter.objects.layout import Layout
from reservoir import EventTooLarge, InvalidRequest, NewEvent, Transaction

CHUNK_BYTES = 60 * 1024
_MAX_REST_CHARACTERS = 2048

_LAST_LOG_SEQ = """SELECT coalesce(
    (SELECT max(seq) FROM log_entries),
    (SELECT max(last_key) FROM archived_log_segments WHERE table_name = 'log_entries'),
    0)"""


@dataclasses.dataclass(eq=False, repr=False)
class RowWrite:
    """The transaction of `Account.write`. It touches no object, so a dead bucket cannot slow it."""

    tx: Transaction
    _objects: Layout
    provenance: Mapping[str, Any]
    now_ms: int
    _max_body_bytes: int
    events: list[bytes | NewEvent] = dataclasses.field(default_factory=list)
    _bodies: dict[str, bytes] = dataclasses.field(default_factory=dict)

    @cached_property
    def next_log_seq(self) -> int:
        return int(scalar(self.tx, _LAST_LOG_SEQ)) + 1

    def new_id(self, prefix: str) -> str:
        """Ids sort by age. The random part avoids reusing the id of a write that a restore lost."""
        return f"{prefix}_{self.next_log_seq:012d}_{secrets.token_hex(4)}"

    def put(self, table: Table, values: Mapping[str, Any], *, over: Row | None = None) -> Row:
        """Store a row, given its plain columns and its body fields as the caller's own values.

        To change a stored row, pass it as `over`: what `values` does not name is kept, and None
        clears. A new record gets this write's provenance unless `values` has its own.
        """
        row = dict(over or {})
        if over is None and "provenance" in table.bodies:
            values = {"provenance": self.provenance, **values}
        for name, value in values.items():
            if body := table.bodies.get(name):
                if f"{name}_ref" in row:
                    for part in POINTER:
                        del row[f"{name}_{part}"]
                    self.remove(BLOB_REFS, [_ref_id(table.name, row[table.key], name)])
                if not body.is_text and (value is not None or body.always_offloaded):
                    value = to_json(value)
            elif name not in table.plain:
                raise InvalidRequest(f"{table.name} has no field {name!r}")
            if value is None:
                row.pop(name, None)
            else:
                row[name] = value
        return self._store(table, row)

    def log(self, type: str, data: Any, **columns: Any) -> int:
        """Add a log entry. `columns` may give its `seq`, `at_ms`, `provenance` and `extra`."""
        values = {"seq": self.next_log_seq, "at_ms": self.now_ms, "type": type, **columns}
        if values["seq"] < self.next_log_seq:
            raise InvalidRequest(
                f"seq: must rise, but {values['seq']} is below {self.next_log_seq}"
            )
        start = _sharing_its_prompt(data) if type in LARGE_LOG_TYPES else None
        if start is None:
            values["data"] = data
        self.put(LOG_ENTRIES, {"provenance": self.provenance, **values}, over=start)
        seq: int = values["seq"]
        self.next_log_seq = seq + 1
        return seq

    def remove(self, table: Table, keys: list[str | int]) -> None:
        """Remove rows, and the `blob_refs` rows that they own."""
        change = Change("remove", table.name, keys=keys)
        event = changes.encode(change)
        if len(event) > MAX_ROW_BYTES and len(keys) > 1:
            self.remove(table, keys[: len(keys) // 2])
            self.remove(table, keys[len(keys) // 2 :])
        else:
            self._record(table, change, event)

    def remove_through(self, table: Table, key: int) -> None:
        change = Change("remove_through", table.name, through=key)
        self._record(table, change, changes.encode(change))

    def keep_body(self, owner_table: str, owner_id: str | int, field: str, body: bytes) -> Row:
        """Queue a body in the outbox for upload, and return its new row of `blob_refs`."""
        digest = sha256(body)
        if not scalar(self.tx, "SELECT 1 FROM staged_bodies WHERE sha256 = ?", digest):
            # Even an empty body has a chunk: it is the event that makes the mirror upload it.
            starts = range(0, len(body) or 1, CHUNK_BYTES)
            staged = (digest, self.tx.last_seq + len(self.events) + 1, len(starts))
            self.tx.execute("INSERT INTO staged_bodies VALUES (?, ?, ?)", staged)
            self.events += (
                NewEvent(body[at : at + CHUNK_BYTES], content_type="application/octet-stream")
                for at in starts
            )
        self._bodies[digest] = body
        preview = body[: 4 * PREVIEW_CHARACTERS].decode(errors="ignore")[:PREVIEW_CHARACTERS]
        found = {"ref": self._objects.blob_key(digest), "bytes": len(body), "sha256": digest}
        return self.index_object(owner_table, owner_id, field, {**found, "digest": preview})

    def index_object(self, owner_table: str, owner_id: str | int, field: str, pointer: Row) -> Row:
        owner = {"owner_table": owner_table, "owner_id": owner_id}
        return self.put(
            BLOB_REFS, {"id": _ref_id(owner_table, owner_id, field), **owner, **pointer}
        )

    def body_in_hand(self, row: Row, name: str) -> bytes:
        """A body that this write has just stored. Its reply may not wait to fetch any other."""
        if (body := self._bodies.get(row[f"{name}_sha256"])) is None:
            raise Omitted("It is large and did not change; read the record to get it.")
        return body

    def submit(self, *, draining: bool) -> None:
        """Append the events as one batch, so that one that can never fit is `batch_too_large`."""
        # A checkout or an expiry must get in even past a small quota, so its events go one by one.
        one_by_one = draining and not self._bodies
        for batch in ([event] for event in self.events) if one_by_one else [self.events]:
            self.tx.append_many(batch, content_type="application/json")

    def _store(self, table: Table, row: Row) -> Row:
        def offload(name: str) -> None:
            text = row.pop(name)
            body = text.encode()
            if len(body) > self._max_body_bytes:
                raise EventTooLarge(
                    "event_too_large",
                    f"{name}: has {len(body)} bytes, and the limit is {self._max_body_bytes}",
                    limit=self._max_body_bytes,
                    used=len(body),
                )
            pointer = self.keep_body(table.name, row[table.key], name, body)
            row.update({f"{name}_{part}": pointer[part] for part in POINTER})
            if name == "provenance":
                row[name] = _actor_alone(json.loads(text))

        change = Change("put", table.name, row)
        event = offload_or_reject(table, row, lambda: changes.encode(change), offload)
        self._record(table, change, event)
        return row

    def _record(self, table: Table, change: Change, event: bytes) -> None:
        assert_bounded_row(table, event)
        changes.apply(self.tx, change)
        self.events.append(event)


def _ref_id(owner_table: str, owner_id: str | int, field: str) -> str:
    return f"{owner_table}/{owner_id}/{field}"


def _actor_alone(provenance: Any) -> str:
    """The part of an oversized provenance that stays in the row."""
    actor = provenance.get("actor") if isinstance(provenance, Mapping) else None
    return to_json({"actor": actor[:256]} if isinstance(actor, str) else {})


def _sharing_its_prompt(data: Any) -> Row | None:
    """Split the prompt from a log entry's data, so that it shares one object with the seed's."""
    if not isinstance(data, dict) or not isinstance(data.get("prompt"), str):
        return None
    rest = to_json({name: value for name, value in data.items() if name != "prompt"})
    return {"data": data["prompt"], "data_rest": rest} if len(rest) < _MAX_REST_CHARACTERS else None
