"""An event's row: writing it with its checksum, and verifying it each time that it is read.

A flipped bit can change a value's type, or leave text that is not UTF-8. So every value is read
through a CAST, text as bytes, and nothing is believed before the checksum has been compared.
Events of format 1 have no checksum. They count as damaged only if they could not have been stored.
"""

import struct
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import chain
from typing import Any, get_args

import msgspec

from reservoir.model import batches, checksums, compression
from reservoir.model.batches import BYTES, NewRow
from reservoir.model.errors import InvalidEvent, StorageFailed
from reservoir.model.events import DAMAGED_ID, STATES, Event, Origin
from reservoir.model.streams import DEFAULT
from reservoir.model.usage import PENDING, REPLAYING, Usage
from reservoir.storage.context import View, Write
from reservoir.storage.sqlite.schema import on

DAMAGED = "damaged: it is no longer what was accepted, so its content is withheld"

EventRow = tuple[Any, ...]
"""The seq, `SIZE_SQL`, `STATE_SQL`, and then `content_sql`."""
SEQ, SIZE, STATE, DUE_AT, _, _, _, COMMIT_ID = range(8)
SIZE_SQL = "ifnull(CAST(e.size AS INTEGER), 0)"
# No checksum covers these. If one is damaged, the event is still sound, and should flow.
STATE_SQL = """ifnull(state & 3, 0), ifnull(CAST(due_at AS REAL), 0),
    ifnull(CAST(attempts AS INTEGER), 0), ifnull(CAST(lapses AS INTEGER), 0), CAST(error AS BLOB)"""

_CONTENT = """CAST(commit_id AS INTEGER), CAST(accepted_at AS REAL), CAST(e.since AS REAL),
    CAST(key AS BLOB), CAST(content_type AS BLOB), CAST(headers AS BLOB), CAST(body AS BLOB)"""
_OF_FORMAT_2 = "CAST(checksum AS INTEGER), CAST(compression AS INTEGER), CAST(origin AS BLOB)"
_ROWS_PER_STATEMENT = 128
_FIELDS_PER_ROW = len(get_args(NewRow))
_DAMAGE = (AttributeError, InvalidEvent, TypeError, ValueError, struct.error, msgspec.DecodeError)

_decode_headers = msgspec.json.Decoder(dict[str, str]).decode
_decode_origin = msgspec.json.Decoder(Origin | tuple[str, Origin | None]).decode


def insert(
    write: Write,
    stream: Usage,
    first_seq: int,
    rows: list[NewRow],
    accepted_at: float | None = None,
) -> None:
    commit = write.commit_id, write.wall_time if accepted_at is None else accepted_at, write.now
    stamp = checksums.stamp(*commit)
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        part = rows[start : start + _ROWS_PER_STATEMENT]
        sql, padding = _insert_sql(len(part))
        seq = first_seq + start
        write.db.execute(on(stream, sql), (seq, stamp + seq, *commit, *chain(*part), *padding))
        if write.db.changes() != len(part):
            raise StorageFailed("storage_corrupt", f"an event already has a seq from {seq} on")


@cache
def _insert_sql(rows: int) -> tuple[str, tuple[None, ...]]:
    """Many rows in one statement, since each statement gives up the GIL and must win it back.

    A statement for every number of rows would overrun SQLite's cache with only a few streams. So
    the number is rounded up, and the rest is padded with empty rows, which OR IGNORE leaves out.
    """
    step = 1 << max((rows - 1).bit_length() - 3, 0)
    places = -(-rows // step) * step
    values = ",".join(f"(?1+{at},?3,?4,?5,?,?,?,?,?,?2+{at}+?,?,?)" for at in range(places))
    sql = f"""INSERT OR IGNORE INTO reservoir_events
        (seq, commit_id, accepted_at, since, size, key, content_type, headers, origin, checksum,
        body, compression) VALUES {values}"""
    return sql, (None,) * _FIELDS_PER_ROW * (places - rows)


def content_sql(format: int) -> str:
    """The last columns of an `EventRow`, from the table of events named `e`."""
    return f"{_CONTENT}, {'NULL, NULL, NULL' if format == 1 else _OF_FORMAT_2}"


def select_as_fresh(format: int) -> str:
    """The start of a query for `EventRow`s that takes no notice of states."""
    return f"SELECT seq, {SIZE_SQL}, {PENDING}, 0, 0, 0, NULL, {content_sql(format)}"


def is_damaged(row: EventRow, checksums_from_seq: int) -> bool:
    return bool(_verify([row], checksums_from_seq, DEFAULT, None)[1])


def as_events(
    view: View, stream: Usage, rows: Iterable[EventRow], token: int | None
) -> tuple[list[Event], list[int]]:
    """The events as they were read or, given a token, as its claim leaves them.

    Also the seqs of those that are damaged. Each of these is in the list with no content.
    """
    events, damaged = _verify(rows, view.ledger.checksums_from_seq, stream.name, token)
    if damaged and view.settings.owner is not None:
        # Its owner relies on getting every event, in order, so none can be set aside.
        raise StorageFailed("storage_corrupt", f"event {damaged[0]} of the outbox is damaged")
    return events, damaged


def _verify(
    rows: Iterable[EventRow], first_checked: int, name: str, token: int | None
) -> tuple[list[Event], list[int]]:
    claimed = token is not None
    events: list[Event] = []
    damaged: list[int] = []
    for (
        seq, size, state, _, attempts, lapses, error,
        commit_id, accepted_at, since, key, content_type, headers, body, checksum, method, origin,
    ) in rows:  # fmt: skip
        error = None if error is None else error.decode(errors="replace")
        try:
            stamp, id_prefix = _commit(commit_id, accepted_at, since)
            seed, key, content_type, headers, id, origin = _described(
                key, content_type, headers, origin
            )
            headers = _decode_headers(headers) if headers else {}
            if method is not None:
                body = compression.decompress(body, method, size)
            if checksum is None and seq < first_checked:
                _check_storable(size, body, key, content_type, headers)
            elif checksum != checksums.content(seed, size, body) + stamp + seq:
                raise ValueError("the checksum differs")
        except _DAMAGE:
            damaged.append(seq)
            id_prefix, body, content_type, key, headers = DAMAGED_ID, b"", BYTES, None, {}
            accepted_at, error, id, origin = 0.0, DAMAGED, None, None
        events.append(
            Event(
                seq,
                id or f"{id_prefix}{seq}",
                body,
                content_type,
                key,
                headers,
                size,
                accepted_at,
                "replaying" if claimed else STATES[state],
                attempts + claimed,
                lapses + (claimed and state == REPLAYING),
                error,
                token,
                name,
                origin,
            )
        )
    return events, damaged


@lru_cache(maxsize=4)
def _commit(commit_id: int, accepted_at: float, since: float) -> tuple[int, str]:
    return checksums.stamp(commit_id, accepted_at, since), f"{commit_id:016x}-"


@lru_cache(maxsize=4)
def _described(
    key: bytes | None, content_type: bytes, headers: bytes | None, origin: bytes | None
) -> tuple[int, str | None, str, str | None, str | None, Origin | None]:
    """The checksum's seed, the three texts, the id if it was imported, and the origin."""
    texts = _text(key), content_type.decode(), _text(headers)
    found = _decode_origin(origin) if origin else None
    id, request = found if isinstance(found, tuple) else (None, found)
    return checksums.seed(*texts, _text(origin)), *texts, id, request


def _text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode()


def _check_storable(
    size: int, body: bytes, key: str | None, content_type: str, headers: dict[str, str]
) -> None:
    if type(body) is not bytes or batches.new_row(body, key, content_type, headers)[0] != size:
        raise ValueError("it would have been admitted with another size")
