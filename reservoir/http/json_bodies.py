"""Validates bodies that are JSON, cuts a batch into events, and tells a sender what to mend."""

from codecs import BOM_UTF8

from reservoir.model import json_records
from reservoir.model.batches import JSON
from reservoir.model.errors import EventTooLarge, InvalidEvent
from reservoir.model.json_records import STRAY_CR, line_number
from reservoir.model.json_text import BYTE_OFFSET, problem_with
from reservoir.senders.fields import media_type


def check_document(body: bytes) -> None:
    """A byte order mark is allowed. It is stored with the body, since a signature covers it."""
    if problem := problem_with(body.removeprefix(BOM_UTF8)):
        raise _invalid(body, f"the body {problem}")


def split_batch(body: bytes, content_type: str, max_events: int, max_bytes: int) -> list[bytes]:
    """The events of a JSON array if the body is `application/json`, and otherwise of JSON Lines."""
    name = media_type(content_type)
    is_array = name == JSON
    events = _split_array(body, max_events) if is_array else _split_lines(body, max_events)
    if not events:
        raise _invalid(body, "the batch holds no events")
    says_lines = any(word in name for word in ("ndjson", "jsonl", "json-lines"))
    if len(events) == 1 and events[0].startswith(b"[") and not (is_array or says_lines):
        raise InvalidEvent(
            "invalid_event",
            "the body is one array: send Content-Type: application/json for an event per "
            "element, or application/x-ndjson for one event",
        )
    if max(map(len, events)) > max_bytes:
        index = next(index for index, event in enumerate(events) if len(event) > max_bytes)
        where = f"element {index + 1}" if is_array else f"line {line_number(body, index)}"
        detail = f"{where} is larger than {max_bytes} bytes (max_event_bytes)"
        raise EventTooLarge("event_too_large", detail, limit=max_bytes, used=len(events[index]))
    return events


def wrong_encoding(body: bytes) -> str | None:
    """A wrong encoding explains more than the syntax error that it causes."""
    encoding = json_records.foreign_encoding(body)
    advice = "say so with Content-Encoding: gzip" if encoding == "gzip" else "send it as UTF-8"
    return encoding and f"the body is {encoding}; {advice}"


def _split_lines(body: bytes, max_events: int) -> list[bytes]:
    records = json_records.split_lines(body, max_events)
    for index, problem in enumerate(map(problem_with, records)):
        if problem:
            detail = f"line {line_number(body, index)} {problem}"
            if b"\r" in records[index]:
                detail += f"; it {STRAY_CR}"
            elif records[0].startswith(b"[") and index == 0:
                detail += "; send an array as Content-Type: application/json"
            elif "trailing characters" in problem:
                detail += "; end each with LF or CRLF (curl keeps them with --data-binary)"
            raise _invalid(body, detail)
    return records


def _split_array(body: bytes, max_events: int) -> list[bytes]:
    text = body.removeprefix(BOM_UTF8)
    hint = "; send JSON Lines as Content-Type: application/x-ndjson"
    if problem := problem_with(text):
        if offset := BYTE_OFFSET.search(problem):
            problem += f", on line {text.count(10, 0, int(offset[1])) + 1}"
        raise _invalid(body, f"the body {problem}{hint if 'trailing char' in problem else ''}")
    if not text.lstrip().startswith(b"["):
        raise _invalid(body, f"a batch sent as application/json must be an array{hint}")
    return json_records.split_array(text, max_events)


def _invalid(body: bytes, detail: str) -> InvalidEvent:
    return InvalidEvent("invalid_event", wrong_encoding(body) or detail)
