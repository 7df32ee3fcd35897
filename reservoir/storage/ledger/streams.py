"""Making, changing, pausing and dropping streams, and changing the file's own settings.

Each of these must be the only work in its transaction, since it loads the streams anew.

A dropped stream is gone at once. But deleting a large one in that same commit would hold the write
lock for seconds and overrun a full disk's WAL, so maintenance empties its tables in steps.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from reservoir.model import admission, streams
from reservoir.model.errors import InvalidRequest, ReservoirError, StorageFailed
from reservoir.model.limits import Flow, StoredSettings
from reservoir.model.streams import DEFAULT, DETACHED, MAX_STREAMS, OwnSettings, StreamChange
from reservoir.storage.context import View, Write
from reservoir.storage.ledger import stored_settings
from reservoir.storage.queue.retention import STEP_BYTES
from reservoir.storage.space.headroom import pages_beyond_file
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import PAGE_BYTES, Database

T = TypeVar("T")

# A page for each of a stream's tables and indexes, and their lines in SQLite's schema.
_BYTES_PER_STREAM = 32 * 1024

_TABLES_OF_EVENTS = """SELECT name FROM sqlite_schema
WHERE type = 'table' AND (name = 'reservoir_events' OR name GLOB 'reservoir_events_[0-9]*')"""
_FIRST_EVENTS = f"""SELECT seq FROM (
    SELECT seq, total(bytes) OVER (ORDER BY seq) - bytes AS bytes_before
    FROM (SELECT seq, ifnull(octet_length(body), 0) AS bytes FROM reservoir_events LIMIT +?)
) WHERE bytes_before < {STEP_BYTES}"""


def differing(view: View, changes: Mapping[str, StreamChange]) -> dict[str, OwnSettings]:
    """The settings of the streams that these changes would make or alter."""
    before = _own_settings(view)
    after = {name: before.get(name, OwnSettings()).changed(c) for name, c in changes.items()}
    return {name: own for name, own in after.items() if own != before.get(name)}


def declare(write: Write, changes: Mapping[str, StreamChange]) -> ReservoirError | None:
    """All of the changes or none. A lack of room is returned, so that it spends no headroom."""
    if DETACHED in changes:
        raise InvalidRequest('no stream can be named off, since copy_of = "off" detaches a copy')
    books, changed = write.books, differing(write, changes)
    streams.check_together(write.settings, _own_settings(write) | changed)
    new = [name for name in changed if name not in books.streams]
    cost = admission.disk_cost(0, len(new) * _BYTES_PER_STREAM)
    cost += pages_beyond_file(write.db) * PAGE_BYTES
    if new and (full := admission.no_room(write.ledger, write.available, cost)):
        return full
    taken = {stream.number for stream in books.streams.values()}.union(_dropped(write))
    unused = sorted(set(range(MAX_STREAMS)) - taken)
    if len(new) > len(unused):
        detail = (
            f"a file has at most {MAX_STREAMS} streams, counting dropped ones that maintenance "
            "is still deleting; try again when it has finished"
        )
        raise ReservoirError("conflict", detail)
    for name, number in zip(new, unused, strict=False):
        schema.create_stream(write.db, number)
        write.db.peers.forget_refusals(number)  # a stream that was dropped may have had this number
        write.db.execute(
            "INSERT INTO reservoir_streams (number, name, fresh_seq) VALUES (?, ?, ?)",
            (number, name, write.ledger.next_seq),
        )
    for name, own in changed.items():
        store_settings(write.db, name, stored_settings.encode(own))
    _settings_changed(write)
    return None


def store_settings(db: Database, name: str, own: str) -> None:
    row = "reservoir_ledger SET own_settings = :own"
    if name != DEFAULT:
        row = "reservoir_streams SET own_settings = :own WHERE name = :name"
    db.execute(f"UPDATE {row}", {"own": own, "name": name})


def drop(write: Write, name: str, discard: bool) -> None:
    if name == DEFAULT:
        raise InvalidRequest("the stream `default` cannot be dropped")
    stream = write.books.stream(name)
    if copies := ", ".join(stream.terms.copies):
        detail = f'{name} has copies ({copies}); drop them, or detach them with copy_of = "off"'
        raise ReservoirError("conflict", detail, stream=name)
    if not discard and (stream.pending_rows or stream.dead_letter_rows):
        detail = (
            f"{name} has {stream.pending_rows} pending events and {stream.dead_letter_rows} dead "
            "letters; deliver them, or discard them (--discard, or discard=True)"
        )
        raise ReservoirError("conflict", detail, stream=name)
    others = {other: own for other, own in _own_settings(write).items() if other != name}
    streams.check_together(write.settings, others)
    write.db.execute("DELETE FROM reservoir_streams WHERE number = ?", (stream.number,))
    write.db.execute("INSERT INTO reservoir_dropped VALUES (?)", (stream.number,))
    _clear(write, stream.number)
    _settings_changed(write)


def clear_dropped(write: Write) -> bool:
    """Delete some of what dropped streams have left. Returns whether more is left."""
    if not (numbers := _dropped(write)):
        return False
    if problem := unaccounted(write):  # a damaged number could be that of a stream in use
        raise StorageFailed("storage_corrupt", problem)
    return _clear(write, numbers[0]) or len(numbers) > 1


def unaccounted(view: View) -> str | None:
    """What is wrong, unless each table of events is that of exactly one stream, live or dropped."""
    numbers = [stream.number for stream in view.books.streams.values()] + _dropped(view)
    owners = Counter(schema.numbered(number, "reservoir_events") for number in numbers)
    owners.subtract(name for (name,) in view.db.table("name", _TABLES_OF_EVENTS))
    wrong = ", ".join(sorted(table for table, surplus in owners.items() if surplus))
    return f"the list of streams disagrees with the tables: {wrong}" if wrong else None


def change_file(write: Write, settings: StoredSettings) -> None:
    streams.check_together(settings, _own_settings(write))
    write.db.execute(
        "UPDATE reservoir_ledger SET settings = ?", (stored_settings.encode(settings),)
    )
    _settings_changed(write)


def set_pause(write: Write, flow: Flow, name: str | None, is_paused: bool) -> None:
    """With no name it is the file's pause, which also holds for streams that are made later."""
    file, before = write.settings, _own_settings(write)
    if file.owner is not None:
        raise InvalidRequest("an outbox cannot be paused")
    if name and flow == "ingress" and (original := write.books.stream(name).terms.own.copy_of):
        raise InvalidRequest(f"{name} is a copy, and its ingress is that of {original}")
    if name is None:
        since = {flow: file.paused.get(flow, write.wall_time)} if is_paused else {}
        file = replace(file, paused=_without(flow, file.paused) | since)
    for each in [write.books.stream(name).name] if name else before:
        own = before[each]
        paused = _without(flow, own.paused)
        if is_paused and (name or own.paused.get(flow)):
            paused[flow] = streams.paused_at(file, own, flow) or write.wall_time
        elif not is_paused and flow in file.paused:
            paused[flow] = None
        if paused != own.paused:
            store_settings(write.db, each, stored_settings.encode(replace(own, paused=paused)))
    change_file(write, file)


def _without(flow: Flow, paused: Mapping[Flow, T]) -> dict[Flow, T]:
    return {other: since for other, since in paused.items() if other != flow}


def _dropped(view: View) -> list[int]:
    if view.books.format == 1:
        return []
    return [number for (number,) in view.db.table("number", "SELECT * FROM reservoir_dropped")]


def _clear(write: Write, number: int) -> bool:
    """Delete a step's worth from each table, and then the tables if they are empty."""
    db, more = write.db, False
    for table in schema.STREAM_TABLES:
        every = f"SELECT rowid FROM {table}"
        first = _FIRST_EVENTS if table == "reservoir_events" else f"{every} LIMIT +?"
        delete = schema.numbered(number, f"DELETE FROM {table} WHERE rowid IN ({first})")
        db.execute(delete, (write.step_rows,))
        more |= bool(db.value(schema.numbered(number, f"SELECT EXISTS ({every})")))
    if not more:
        schema.drop_stream(db, number)
        db.execute("DELETE FROM reservoir_dropped WHERE number = ?", (number,))
    return more


def _own_settings(view: View) -> dict[str, OwnSettings]:
    return {name: terms.own for name, terms in view.books.terms.items()}


def _settings_changed(write: Write) -> None:
    write.ledger.settings_changed_in = write.ledger.commits + 1  # the commit that is under way
    write.books.load_streams(write.db)
