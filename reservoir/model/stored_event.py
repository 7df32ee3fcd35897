"""An event as JSON: in replies, in a command's output and in an export."""

import json
import re
from operator import attrgetter
from typing import Annotated, Self

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from reservoir.model.batches import is_one_line
from reservoir.model.events import DAMAGED_ID, PATH, Event, Origin, State
from reservoir.model.json_text import problem_with
from reservoir.model.limits import MAX_INTEGER
from reservoir.model.streams import checked_name

# An id goes out in headers, and a NATS message's id ends at a `+`.
_ID = re.compile(rf"(?!{DAMAGED_ID})[\w.:-]{{1,128}}", re.ASCII)


class StoredEvent(Struct, forbid_unknown_fields=True):
    """Has `body` if the bytes are UTF-8, and otherwise `body_base64`."""

    seq: int
    stream: str
    id: str
    state: Annotated[State, Meta(extra_json_schema={"type": "string"})]
    attempts: Annotated[int, Meta(ge=0, le=MAX_INTEGER // 2)]
    accepted_at: Annotated[float, Meta(ge=0, lt=1e11)]
    size: int
    error: str | None
    content_type: str
    key: str | None
    headers: dict[str, str]
    origin: Origin | None = None
    body: str | UnsetType = UNSET
    body_base64: bytes | UnsetType = UNSET

    @classmethod
    def of(cls, event: Event, *, with_body: bool = True) -> Self:
        stored = cls(*_copied_fields(event))
        if with_body:
            try:
                stored.body = event.body.decode()
            except UnicodeDecodeError:
                stored.body_base64 = event.body
        return stored


_copied_fields = attrgetter(*(name for name in StoredEvent.__struct_fields__ if "body" not in name))
_decode = msgspec.json.Decoder(StoredEvent).decode


def as_line(event: Event) -> str:
    """In printable ASCII alone, which is safe on a terminal and for any tool that splits lines."""
    return json.dumps(msgspec.to_builtins(StoredEvent.of(event)))


def from_line(line: bytes) -> tuple[StoredEvent, bytes]:
    """The event and its body. Raises ValueError with what is wrong."""
    if problem := problem_with(line):
        raise ValueError(f"it {problem}")
    event = _decode(line)
    checked_name(event.stream)
    if not _ID.fullmatch(event.id):
        raise ValueError("its id must be 1 to 128 letters, digits and any of _.:-")
    if event.origin and not _can_be_sent(event.origin):
        raise ValueError("its origin is not that of a request to a door")
    match event.body, event.body_base64:
        case str(text), UnsetType():
            return event, text.encode()
        case UnsetType(), bytes(body):
            return event, body
    raise ValueError("it must have either body or body_base64")


def _can_be_sent(origin: Origin) -> bool:
    return bool(
        origin.method in ("POST", "PUT")
        and (not origin.path or PATH.fullmatch(origin.path))
        and re.fullmatch("[!-~]*", origin.query)
        and is_one_line(origin.encoding or "")
        and re.fullmatch("[a-z]{0,32}", origin.proof or "")
    )
