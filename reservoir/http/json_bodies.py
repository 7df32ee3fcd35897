"""Checks JSON and cuts a batch into events. Nothing is parsed into values or written out again."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

import msgspec

from reservoir.model.errors import EventTooLarge, InvalidEvent
from reservoir.model.json_text import (
    BYTE_OFFSET,
    STRAY_CR,
    ends_lines_with_cr,
    problem_with,
    with_line_feeds,
    without_surrogates,
)

_skim_array = msgspec.json.Decoder(list[msgspec.Raw]).decode

_SPACE = b" \t\r\n"
_LINE = re.compile(rb"[^ \t\r\n][^\n]*")
_MANY_ELEMENTS = 100_000


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_json(content_type: str) -> bool:
    name = media_type(content_type)
    return name in ("application/json", "text/json") or name.endswith("+json")


def check_document(body: bytes) -> None:
    """A byte order mark is let pass but left in place, since a signature covers it."""
    if problem := problem_with(body.removeprefix(codecs.BOM_UTF8)):
        raise _invalid(body, f"the body {problem}")


def split_lines(body: bytes, max_events: int) -> list[bytes]:
    """The records of JSON Lines, without blank lines or the space around each."""
    records = [line[0].rstrip(_SPACE) for line in islice(_lines(body), max_events + 1)]
    if len(records) > max_events:
        raise _too_many(max_events)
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


def line_number(body: bytes, index: int) -> int:
    """The line on which a record of `split_lines` stands."""
    line = next(islice(_lines(body), index, None))
    return line.string.count(b"\n", 0, line.start()) + 1


def split_array(body: bytes, max_events: int) -> list[bytes]:
    """The elements of a JSON array, each spelled as it was sent."""
    text = body.removeprefix(codecs.BOM_UTF8)
    hint = "; send JSON Lines as Content-Type: application/x-ndjson"
    if problem := problem_with(text):
        if offset := BYTE_OFFSET.search(problem):
            problem += f", on line {text.count(10, 0, int(offset[1])) + 1}"
        raise _invalid(body, f"the body {problem}{hint if 'trailing char' in problem else ''}")
    if not text.lstrip(_SPACE).startswith(b"["):
        raise _invalid(body, f"a batch sent as application/json must be an array{hint}")
    try:
        return _elements(text, max_events)
    except msgspec.DecodeError:
        # The syntax has passed, so msgspec has met half of a surrogate pair.
        stand_in = without_surrogates(text)
    elements, end = [], stand_in.index(b"[") + 1
    for element in _elements(stand_in, max_events):
        start = stand_in.index(element, end)
        end = start + len(element)
        elements.append(text[start:end])
    return elements


def _elements(text: bytes, max_events: int) -> list[bytes]:
    try:
        if len(text) > 2 * _MANY_ELEMENTS and text.count(b",") > _MANY_ELEMENTS:
            _short_array(max_events).decode(text)
        elements = _skim_array(text)
    except msgspec.ValidationError:
        raise _too_many(max_events) from None
    except RecursionError:
        raise _invalid(text, "the body is nested too deeply") from None
    if len(elements) > max_events:
        raise _too_many(max_events)
    return list(map(bytes, elements))


@cache
def _short_array(max_length: int) -> msgspec.json.Decoder[msgspec.Struct]:
    """Gives up at the first element too many.

    A list's length is checked only once it is built, and 16 MiB of `[0,0,...]` builds 450 MB.
    """
    fields = [(f"_{index}", msgspec.Raw, None) for index in range(max_length)]
    array = msgspec.defstruct("Array", fields, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(array)


def _lines(body: bytes) -> Iterator[re.Match[bytes]]:
    text = body.removeprefix(codecs.BOM_UTF8)
    return _LINE.finditer(with_line_feeds(text) if ends_lines_with_cr(text) else text)


def _too_many(max_events: int) -> EventTooLarge:
    detail = f"the batch holds more than {max_events} events (max_batch_events)"
    return EventTooLarge("batch_too_large", detail, limit=max_events)


def wrong_encoding(body: bytes) -> str | None:
    """A fault of the whole body explains more than the syntax error that it causes."""
    if body.startswith(b"\x1f\x8b"):
        return "the body is gzip; say so with Content-Encoding: gzip"
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        return f"the body is {encoding[:6].upper()}; send it as UTF-8"
    return None


def _invalid(body: bytes, detail: str) -> InvalidEvent:
    return InvalidEvent("invalid_event", wrong_encoding(body) or detail)
