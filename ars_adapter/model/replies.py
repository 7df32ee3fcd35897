"""Turning a stored row into the record that a tool returns."""

import json
from collections.abc import Callable
from typing import Any

from ars_adapter.model.tables import LEASES, RUNS, SESSIONS, Row, Table

Reply = dict[str, Any]

PREVIEW_CHARACTERS = 200

_ID_NAMES = {SESSIONS: "session_id", LEASES: "lease_id", RUNS: "run_id"}


class Omitted(Exception):
    """Raised by a body's loader to leave that field out of a reply, for the reason given."""


def present(table: Table, row: Row, load: Callable[[Row, str], bytes], paused_ms: int) -> Reply:
    """`load` fetches offloaded fields. Of a prompt or a result, only size and hash are given."""
    reply: Reply = {}
    for column in table.plain:
        value = row.get(column)
        if column == "deadline_ms":
            ended = "ended_at_ms" in row or value is None
            reply["expires_at"] = None if ended else (row[column] + paused_ms) / 1000
        elif column.endswith("_ms"):
            name = "ttl_seconds" if column == "ttl_ms" else column.removesuffix("_ms")
            reply[name] = None if value is None else value / 1000
        elif column != "data_rest":
            reply[_ID_NAMES.get(table, "id") if column == "id" else column] = value
    for name, body in table.bodies.items():
        if body.always_offloaded:
            reply[f"{name}_bytes"] = row.get(f"{name}_bytes")
            reply[f"{name}_sha256"] = row.get(f"{name}_sha256")
        elif name != "extra" or "extra" in row or "extra_ref" in row:
            try:
                reply[name] = field_value(table, row, name, load)
            except Omitted as reason:
                reply.setdefault("omitted", {})[name] = str(reason)
    return reply


def field_value(table: Table, row: Row, name: str, load: Callable[[Row, str], bytes]) -> Any:
    text = load(row, name).decode() if f"{name}_ref" in row else row.get(name)
    if text is None or table.bodies[name].is_text:
        return text
    if name == "data" and "data_rest" in row:
        return {**json.loads(row["data_rest"]), "prompt": text}
    return json.loads(text)
