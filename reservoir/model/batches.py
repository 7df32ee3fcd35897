"""Turns a caller's values into a batch of rows of a known size, before any lock is taken."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import repeat
from operator import itemgetter
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict

from reservoir.model import checksums, compression, exact_json
from reservoir.model.errors import InvalidEvent, InvalidRequest
from reservoir.model.events import Event, NewEvent, Origin
from reservoir.model.plain_values import plain

JSON = "application/json"
BYTES = "application/octet-stream"

# Headers and content types are sent on as they are, so they must not be able to end a line.
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NOT_ONE_LINE = re.compile(rf"{CONTROL.pattern}|[\ud800-\udfff]")
# The hook is for subclasses of str, such as aiohttp's names of headers.
_encode_headers = json.Encoder(enc_hook=str.__str__).encode

NewRow = tuple[int, str | None, str, str | None, str | None, int, bytes, int | None]
"""Size, key, content type, headers and origin as JSON, content's checksum, body, compression."""


class Key(Struct, gc=False):
    """An idempotency key, and the bodies that it covers. Hashes make every key the same size."""

    name: str  # a hash of the caller's key
    digest: str  # a hash of the bodies, or empty if any body counts as the same
    events: int  # how many it covers


class Batch(Struct, gc=False):
    """Events that are stored together or not at all."""

    stream: str
    rows: list[NewRow]
    sizes: list[int]
    keys: dict[int, Key]  # by the position of the first event that each covers
    may_compress: bool  # whether it has a body that is large enough, and has not been tried

    def compress(self) -> None:
        self.may_compress = False
        self.rows = [(*row[:6], *compression.compress(row[6])) for row in self.rows]


def one(
    stream: str,
    value: object,
    key: str | None,
    content_type: str | None,
    headers: Mapping[str, str] | None,
) -> Batch:
    if isinstance(value, NewEvent):
        raise InvalidRequest("a NewEvent is for append_many; give append its fields as keywords")
    row = new_row(value, key, content_type, headers)
    keys = {} if key is None else {0: _key(key, [row])}
    return Batch(stream, [row], [row[0]], keys, row[0] >= compression.MIN_BYTES)


def whole(
    stream: str,
    body: bytes,
    key: str | None,
    content_type: str | None,
    headers: Mapping[str, str],
    origin: Origin | None,
    imported_id: str | None = None,
) -> Batch:
    """An event with all that one can have: from a door, a replay or an import.

    A door's key holds whatever the body, since senders change fields as they retry.
    """
    row = new_row(body, key, content_type, headers, origin, imported_id)
    keys = {} if key is None else {0: Key(key_name(key), "", 1) if origin else _key(key, (row,))}
    return Batch(stream, [row], [row[0]], keys, row[0] >= compression.MIN_BYTES)


def many(stream: str, values: Iterable[object], key: str | None, content_type: str | None) -> Batch:
    # A pydantic model is iterable too, by the names and values of its fields.
    is_model = getattr(values, "__pydantic_root_model__", None) is False
    is_one_value = is_model or isinstance(values, str | bytes | bytearray | Mapping)
    if is_one_value or not isinstance(values, Iterable):
        raise InvalidRequest(f"append_many takes a list of events, not {type(values).__name__}")
    members: list[Any] = list(values)
    if set(map(type, members)) <= {bytes}:
        rows, keys = _plain_rows(members, content_type), {}
    else:
        rows = [_member(value, content_type) for value in members]
        keys = {at: _key(row[1], [row]) for at, row in enumerate(rows) if row[1] is not None}
    if key is not None:
        if keys:
            raise InvalidRequest("give a key to the batch or to its events, not to both")
        keys = {0: _key(key, rows)}
    sizes = list(map(itemgetter(0), rows))
    may_compress = max(sizes, default=0) >= compression.MIN_BYTES
    return Batch(stream, rows, sizes, keys if rows else {}, may_compress)


def _plain_rows(bodies: list[bytes], content_type: str | None) -> list[NewRow]:
    """What `new_row` makes of each, with no Python call for each."""
    extra, _, content_type, *_ = new_row(b"", None, content_type, None)
    sizes = [len(body) + extra for body in bodies]
    sums = checksums.contents(checksums.seed(None, content_type, None, None), sizes, bodies)
    none = repeat(None)
    return list(
        zip(sizes, none, repeat(content_type), none, none, sums, bodies, none, strict=False)
    )


def _member(value: object, content_type: str | None) -> NewRow:
    if isinstance(value, NewEvent):
        return new_row(value.body, value.key, value.content_type or content_type, value.headers)
    return new_row(value, None, content_type, None)


def new_row(
    value: object,
    key: str | None,
    content_type: str | None,
    headers: Mapping[str, str] | None,
    origin: Origin | None = None,
    imported_id: str | None = None,
) -> NewRow:
    if type(value) is bytes:
        body, usual_type = value, BYTES
    elif isinstance(value, bytes | bytearray | memoryview):
        body, usual_type = bytes(value), BYTES
    else:
        body, usual_type = _as_json(value), JSON
    size = len(body)
    if key is not None:
        size += len(_utf8("the key", key))
    if content_type is None:
        content_type = usual_type
    elif content_type not in (JSON, BYTES):
        size += _one_line("the content type", content_type)
    headers_json = None
    if headers:
        if not isinstance(headers, Mapping):
            raise _invalid("headers must map names to text")
        size += _headers_size(headers := dict(headers))
        headers_json = _encode_headers(headers).decode()
    origin_json = None
    if origin:
        size += len(origin.path) + len(origin.query) + len(origin.encoding or "")
        origin_json = _stored(origin)
    if imported_id:
        origin_json = f"[{json.encode(imported_id).decode()},{origin_json or 'null'}]"
    checksum = checksums.content(
        checksums.seed(key, content_type, headers_json, origin_json), size, body
    )
    return size, key, content_type, headers_json, origin_json, checksum, body, None


@lru_cache(maxsize=256)
def _stored(origin: Origin) -> str:
    """As JSON, less what is usual."""
    usual = asdict(Origin())
    return json.encode({k: v for k, v in asdict(origin).items() if v != usual[k]}).decode()


def is_one_line(text: str) -> bool:
    """Whether it can be stored as a header's value, or as a content type."""
    return not _NOT_ONE_LINE.search(text)


def _as_json(value: object) -> bytes:
    try:
        try:
            return exact_json.encode(value)
        except TypeError:
            # These are Structs, but whoever appends one means its body.
            if isinstance(value, Event | NewEvent):
                raise _invalid("the value is an event; append its body") from None
            return exact_json.encode(plain(value))
    except RecursionError:
        raise _invalid("the value contains itself, or is nested too deeply for JSON") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise _invalid(f"the value cannot be encoded as JSON: {error}") from None


def _headers_size(headers: dict[str, str]) -> int:
    try:
        names, values = "".join(headers), "".join(headers.values())
        if all(headers) and HEADER_NAME.fullmatch(names) and values.isprintable():
            return len(names) + len(values.encode())  # as is usual, all are plainly sound
    except TypeError:
        pass  # one is not text, and the loop says which
    size = 0
    for name, value in headers.items():
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise _invalid(f"{name!r:.80} is not a valid header name")
        size += len(name) + _one_line(f"the header {name}", value)
    return size


def _key(key: str, rows: Sequence[NewRow]) -> Key:
    digest = sha256()
    for row in rows:
        body = row[6]
        digest.update(len(body).to_bytes(8))
        digest.update(body)
    return Key(key_name(key), digest.hexdigest()[:32], len(rows))


def key_name(key: str) -> str:
    if not (name := _utf8("the key", key)):
        raise _invalid("the key is empty")
    return sha256(name).hexdigest()[:32]


def id_name(id: str) -> str:
    """An imported id is remembered among the keys. No key's UTF-8 begins with this byte."""
    return sha256(b"\xff" + id.encode()).hexdigest()[:32]


def _one_line(what: str, text: str) -> int:
    size = len(_utf8(what, text))
    if CONTROL.search(text):
        raise _invalid(f"{what} contains a control character")
    return size


def _utf8(what: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise _invalid(f"{what} must be text, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise _invalid(f"{what} is not valid Unicode") from None


def _invalid(detail: str) -> InvalidEvent:
    return InvalidEvent("invalid_event", detail)
