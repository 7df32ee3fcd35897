"""The old value as rows of today's tables. A time that the file lacks is None until `load`.

The board comes from `board.items` and `board.workstreams` alone.
klappy://canon/constraints/ars-bounded-storage#P6
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from ars_adapter.legacy.fields import Fields, records
from ars_adapter.model import tables
from ars_adapter.model.arguments import Label
from ars_adapter.model.json_values import check_value, parse_json, quoted
from ars_adapter.model.replies import PREVIEW_CHARACTERS
from ars_adapter.model.tables import Row, Table
from ars_adapter.nouns.runs import summarize
from ars_adapter.objects.formats import sha256
from reservoir import InvalidRequest

STATE_NAME = "ars_state_v1"

_PARTS = ("sessions", "leases", "board", "runs", "seeds", "members", "driver", "log")
_MOST_WARNINGS = 50
# The old service's JavaScript counted exactly only up to 2^53, which leaves room for new entries.
_LegacySeq = Annotated[int, Meta(ge=1, le=2**53)]
_Rank = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


def _meanings(**words: str) -> dict[str, str]:
    return {word: ours for ours, others in words.items() for word in (ours, *others.split())}


_SESSION_STATUSES = _meanings(
    open="active live alive checkedin", closed="checkedout ended done", lost="stale expired dead"
)
_LEASE_STATUSES = _meanings(active="held open", released="closed done", expired="lost stale")
_RUN_STATUSES = _meanings(
    running="active pending queued started inprogress",
    succeeded="success ok done complete completed",
    failed="failure error errored cancelled canceled timeout timedout",
    lost="abandoned",
)


@dataclass(frozen=True)
class LegacyState:
    source: bytes
    fingerprint: str  # the same for the same value, however the file was saved
    rows: dict[Table, list[Row]]
    unknown: dict[str, Any]  # what belongs to no record
    warnings: list[str]


def parse(source: bytes) -> LegacyState:
    """Raises `InvalidRequest`, naming the record, unless the whole value can be imported."""
    value = parse_json(source, "the file")
    if isinstance(value, dict) and value.keys() == {STATE_NAME}:
        value = value[STATE_NAME]
    state = Fields("the file", value)
    parts = {name: state.take(name) for name in _PARTS}
    if all(part is None for part in parts.values()):
        raise InvalidRequest(f"the file is no {STATE_NAME}: it has none of {', '.join(_PARTS)}")
    board = Fields("board", {} if parts["board"] is None else parts["board"])
    driver = Fields("driver", {} if parts["driver"] is None else parts["driver"])
    converter = _Converter()
    converter.add(tables.SESSIONS, converter.session, records("sessions", parts["sessions"]))
    converter.add(tables.LEASES, converter.lease, records("leases", parts["leases"]))
    converter.add(tables.BOARD_ITEMS, _card, records("board.items", board.take("items")))
    converter.add(
        tables.WORKSTREAMS, _card, records("board.workstreams", board.take("workstreams"))
    )
    converter.add(tables.SEEDS, _seed, records("seeds", parts["seeds"], text_is="prompt"))
    converter.add(tables.RUNS, converter.run, records("runs", parts["runs"]))
    converter.add(tables.MEMBERS, _member, records("members", parts["members"]))
    converter.add(tables.DRIVER_FLIGHTS, _flight, records("driver.flights", driver.take("flights")))
    converter.add(tables.DRIVER_KV, _pair, _driver_pairs(driver))
    converter.add(tables.LOG_ENTRIES, _entry, _numbered(parts["log"]))
    unknown = state.left | ({"board": board.left} if board.left else {})
    check_value("the file", unknown)
    fingerprint = sha256(json.dumps(value, sort_keys=True).encode())
    rows = {table: list(by_key.values()) for table, by_key in converter.rows.items()}
    warnings = [*_skipped(state, ""), *_skipped(board, "board."), *converter.warnings()]
    if (more := len(warnings) - _MOST_WARNINGS) > 0:
        warnings[_MOST_WARNINGS:] = [f"and {more:,} more warnings"]
    return LegacyState(source, fingerprint, rows, unknown, warnings)


def _skipped(parts: Fields, path: str) -> Iterable[str]:
    for name in parts.unread():
        value = parts.left[name]
        size = f" (entries: {len(value)})" if isinstance(value, dict | list) else ""
        yield (
            f"{quoted(path + name)}{size} is no part that the import knows, so no record was made "
            "of it; it is kept in the log entry 'legacy-imported'"
        )


class _Converter:
    def __init__(self) -> None:
        self.rows: dict[Table, dict[str | int, Row]] = {}
        self._guesses: Counter[tuple[str, str, str]] = Counter()
        self._unread: Counter[tuple[str, str]] = Counter()

    def add(self, table: Table, convert: Callable[[Fields], Row], found: Iterable[Fields]) -> None:
        rows = self.rows.setdefault(table, {})
        for fields in found:
            row = convert(fields) | fields.rest()
            self._unread.update((table.name, name) for name in fields.unread())
            if rows.setdefault(row[table.key], row) is not row:
                raise fields.error(f"repeats the {table.key} {quoted(str(row[table.key]))}")

    def warnings(self) -> list[str]:
        return [
            f"a {noun} with {given} was taken as {status} (records: {count})"
            for (noun, given, status), count in self._guesses.items()
        ] + [
            f"{quoted(name)} in {table} is unknown, or its value does not fit, so it is only kept "
            f"in 'extra' (records: {count})"
            for (table, name), count in self._unread.items()
        ]

    def session(self, fields: Fields) -> Row:
        ended_ms = fields.time_ms("ended_at checked_out_at closed_at")
        likely = "open" if ended_ms is None else "closed"
        return {
            "id": fields.id("id session_id"),
            "role": fields.take("role", Label),
            "class": fields.take("class", Label),
            "status": self._status("session", fields, _SESSION_STATUSES, likely),
            "started_at_ms": fields.time_ms("started_at checked_in_at created_at"),
            "heartbeat_at_ms": fields.time_ms("heartbeat_at last_heartbeat_at last_heartbeat"),
            "ended_at_ms": ended_ms,
            "note": fields.take("note", str),
            "debrief": fields.take("debrief"),
        }

    def lease(self, fields: Fields) -> Row:
        ended_ms = fields.time_ms("ended_at released_at")
        likely = "active" if ended_ms is None else "released"
        if (item_id := fields.reference("item_id item")) is None:
            raise fields.error("needs 'item_id', the item that it holds")
        ttl_seconds = fields.number("ttl_seconds", Annotated[float, Meta(ge=1, le=30 * 86_400)])
        return {
            "id": fields.id("id lease_id"),
            "item_id": item_id,
            "session_id": fields.reference("session_id session holder"),
            "status": self._status("lease", fields, _LEASE_STATUSES, likely),
            "ttl_ms": ttl_seconds and round(ttl_seconds * 1000),
            "claimed_at_ms": fields.time_ms("claimed_at acquired_at granted_at created_at at"),
            "ended_at_ms": ended_ms,
        }

    def run(self, fields: Fields) -> Row:
        ended_ms = fields.time_ms("ended_at finished_at completed_at")
        result = fields.take("result report")
        likely = "running" if ended_ms is None and result is None else "lost"
        row = {
            "id": fields.id("id run_id"),
            "session_id": fields.reference("session_id"),
            "item_id": fields.reference("item_id"),
            "status": self._status("run", fields, _RUN_STATUSES, likely),
            "started_at_ms": fields.time_ms("started_at created_at"),
            "ended_at_ms": ended_ms,
        }
        if row["id"] not in self.rows[tables.SEEDS] and (prompt := fields.take("prompt", str)):
            own = Fields(fields.where, {"run_id": row["id"], "prompt": prompt})
            self.add(tables.SEEDS, _seed, [own])
        if result is not None:
            row |= {"result": result, "result_summary": summarize(result)}
        return row

    def _status(self, noun: str, fields: Fields, meanings: dict[str, str], likely: str) -> str:
        if status := fields.word("status state", meanings):
            return status
        if name := fields.find("status state"):
            self._guesses[noun, f"the unknown status {quoted(fields.left[name])}", likely] += 1
        else:
            self._guesses[noun, "no status", likely] += 1
        return likely


def _stamps(fields: Fields) -> Row:
    created_ms, updated_ms = fields.time_ms("created_at"), fields.time_ms("updated_at")
    return {"created_at_ms": created_ms or updated_ms, "updated_at_ms": updated_ms or created_ms}


def _card(fields: Fields) -> Row:
    rank = fields.number("priority", _Rank)
    return {
        "id": fields.id("id item_id"),
        "title": fields.take("title name", str),
        "status": fields.take("status", Label),
        "priority": fields.take("priority", Label) if rank is None else rank,
        "workstream": fields.reference("workstream workstream_id"),
        "notes": fields.take("notes", str),
        **_stamps(fields),
    }


def _seed(fields: Fields) -> Row:
    row: Row = {"run_id": fields.id("run_id id"), "created_at_ms": fields.time_ms("created_at at")}
    if (prompt := fields.take("prompt", str)) is not None:
        row |= {"prompt": prompt, "prompt_preview": prompt[:PREVIEW_CHARACTERS]}
    return row


def _member(fields: Fields) -> Row:
    named = {"name": fields.take("name", Label), "role": fields.take("role", Label)}
    return {
        "id": fields.id("id member_id"),
        **named,
        "data": fields.take("data"),
        **_stamps(fields),
    }


def _flight(fields: Fields) -> Row:
    held = {"status": fields.take("status", Label), "data": fields.take("data")}
    return {"id": fields.id("id flight_id"), **held, **_stamps(fields)}


def _pair(fields: Fields) -> Row:
    return {"key": fields.id("key"), "value": fields.take("value"), **_stamps(fields)}


def _driver_pairs(driver: Fields) -> Iterable[Fields]:
    """The key-value pairs of `driver.kv`, and one for every other member of `driver`."""
    pairs = driver.take("kv", dict[str, Any] | list[dict[str, Any]])
    if isinstance(pairs, dict):
        pairs = {key: {"value": value} for key, value in pairs.items()}
    yield from records("driver.kv", pairs)
    yield from records("driver", {key: {"value": value} for key, value in driver.left.items()})


def _numbered(log: Any) -> list[Fields]:
    """The entries, each with a `seq`: its own, its key in the map, or its place if none has one."""
    entries = list(records("log", log))
    if isinstance(log, dict):
        for key, entry in zip(log, entries, strict=True):
            if not entry.find("seq"):
                entry.left["seq"] = key
    elif not any(entry.find("seq") for entry in entries):
        for seq, entry in enumerate(entries, 1):
            entry.left["seq"] = seq
    return entries


def _entry(fields: Fields) -> Row:
    if (seq := fields.number("seq", _LegacySeq)) is None:
        raise fields.error("needs 'seq': a whole number from 1 to 2^53")
    return {
        "seq": seq,
        "at_ms": fields.time_ms("at ts timestamp time created_at"),
        "type": fields.take("type event kind", Label) or "legacy",
        "data": fields.take("data payload"),
    }
