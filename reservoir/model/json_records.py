"""Cuts JSON Lines, or one JSON array, into records, each spelled exactly as it came.

A byte order mark, blank lines and the space around a record are left out. Lines end in LF or CRLF,
or all in a lone CR. Cutting does not validate a record: `problem_with` does.

`split_lines` and `split_array` cut a text that is all in memory, at the speed that batch ingest
needs. `split_stream` is slower, but holds only one chunk and one record.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Literal, NamedTuple

import msgspec

from reservoir.model.errors import EventTooLarge, InvalidEvent
from reservoir.model.json_text import problem_with, without_surrogates

Format = Literal["auto", "lines", "array"]

STRAY_CR = "has lone CRs in it; make all line ends LF or CRLF"

_SPACE = b" \t\r\n"
_MAX_HEAD_BYTES = 1024 * 1024
_LINE = re.compile(rb"[^ \t\r\n][^\n]*")
_LINE_BEFORE_LONE_CR = re.compile(rb"[ \t\r]*+([^\r\n]++)\r[ \t\r]*+(?!\n)")
_STRING_REST = rb'[^"\\]*(?:\\.[^"\\]*)*'
# Each of these three skips ahead to the next byte that can change the state of `_ArrayStream`.
_IN_STRING = re.compile(_STRING_REST, re.DOTALL)
_IN_ELEMENT = re.compile(rb'[^"\[\]{}]*(?:"%s"[^"\[\]{}]*)*' % _STRING_REST, re.DOTALL)
_BETWEEN_ELEMENTS = re.compile(rb'[^"\[\]{},]*')
_MANY_ELEMENTS = 100_000
_raw_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Record(NamedTuple):
    line: int
    body: bytes | None  # None if it is over the size limit, and so was not kept


class Malformed(Exception):
    """The next record cannot be found, so skipping a record would not help."""


def foreign_encoding(head: bytes) -> str | None:
    """Returns "gzip", "UTF-16" or "UTF-32" if the text begins like one of those, or else None."""
    # A pipe may so far have given only one of the two bytes that mark gzip.
    if head[:2] in (b"\x1f", b"\x1f\x8b"):
        return "gzip"
    encoding = json.detect_encoding(head)
    return None if encoding.startswith("utf-8") else encoding[:6].upper()


def split_lines(text: bytes, max_events: int) -> list[bytes]:
    records = [line[0].rstrip(_SPACE) for line in islice(_lines(text), max_events + 1)]
    if len(records) > max_events:
        raise _too_many(max_events)
    return records


def line_number(text: bytes, index: int) -> int:
    """The line on which a record of `split_lines` stands."""
    line = next(islice(_lines(text), index, None))
    return line.string.count(b"\n", 0, line.start()) + 1


def split_array(text: bytes, max_events: int) -> list[bytes]:
    """`text` must be a valid JSON array, with no byte order mark."""
    try:
        return _elements(text, max_events)
    except msgspec.DecodeError:
        # The only valid JSON that msgspec refuses is half of a surrogate pair.
        stand_in = without_surrogates(text)
    elements, end = [], stand_in.index(b"[") + 1
    for element in _elements(stand_in, max_events):
        start = stand_in.index(element, end)
        end = start + len(element)
        elements.append(text[start:end])
    return elements


def read_head(chunks: Iterator[bytes], format: Format) -> bytes:
    """Takes just enough chunks to tell the format and the kind of line end."""
    head = b""
    for chunk in chunks:
        head += chunk
        text = head.removeprefix(BOM_UTF8).strip(_SPACE)
        # Only what follows the first line shows whether an array is one record or the whole input.
        may_be_array = format == "auto" and text.startswith(b"[")
        has_line = b"\n" in (text if may_be_array else head) or _ends_lines_with_cr(text)
        is_past_bom = not BOM_UTF8.startswith(text)
        if len(head) >= _MAX_HEAD_BYTES or (is_past_bom and (has_line or format == "array")):
            break
    return head.removeprefix(BOM_UTF8)


def split_stream(
    head: bytes, rest: Iterable[bytes], format: Format, max_bytes: int
) -> Iterator[list[Record]]:
    """Yields the records that each chunk completes. `head` comes from `read_head`."""
    if format != "array" and _ends_lines_with_cr(head):
        head, rest = _with_line_feeds(head), map(_with_line_feeds, rest)
    partial = _PartialRecord(max_bytes)
    is_array = format == "array" or (format == "auto" and _starts_array(head))
    array = _ArrayStream(partial) if is_array else None
    for chunk in chain([head], rest, [] if array else [b"\n"]):
        records: list[Record] = []
        try:
            records.extend(array.feed(chunk) if array else _feed_lines(chunk, partial))
        except Malformed:
            # The records before the fault come out, wherever the chunk happened to end.
            yield records
            raise
        yield records
    if array and not array.closed:
        raise Malformed(f"the input ends on line {partial.line}, before the array is closed")


def _ends_lines_with_cr(head: bytes) -> bool:
    """A CR inside a JSON value is only spacing, so it must follow a whole value to count."""
    first = _LINE_BEFORE_LONE_CR.match(head) if b"\r" in head else None
    return first is not None and problem_with(first[1]) is None


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _starts_array(head: bytes) -> bool:
    first, _, rest = head.strip(_SPACE).partition(b"\n")
    # A whole array on the first line with more after it is JSON Lines of arrays.
    return first.startswith(b"[") and not (rest and problem_with(first) is None)


def _lines(text: bytes) -> Iterator[re.Match[bytes]]:
    text = text.removeprefix(BOM_UTF8)
    return _LINE.finditer(_with_line_feeds(text) if _ends_lines_with_cr(text) else text)


def _elements(text: bytes, max_events: int) -> list[bytes]:
    try:
        # A list's length is known only once it is built, and 16 MiB of `[0,0,...]` builds 450 MB.
        if len(text) > 2 * _MANY_ELEMENTS and text.count(b",") > _MANY_ELEMENTS:
            _bounded_array(max_events).decode(text)
        elements = _raw_elements(text)
    except msgspec.ValidationError:
        raise _too_many(max_events) from None
    except RecursionError:
        raise InvalidEvent("invalid_event", "the body is nested too deeply") from None
    if len(elements) > max_events:
        raise _too_many(max_events)
    return list(map(bytes, elements))


@cache
def _bounded_array(max_length: int) -> msgspec.json.Decoder[msgspec.Struct]:
    """A decoder that gives up at the first element too many."""
    fields = [(f"_{index}", msgspec.Raw, None) for index in range(max_length)]
    array = msgspec.defstruct("Array", fields, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(array)


def _too_many(max_events: int) -> EventTooLarge:
    detail = f"the batch holds more than {max_events} events (max_batch_events)"
    return EventTooLarge("batch_too_large", detail, limit=max_events)


class _PartialRecord:
    """Collects a stream's next record from pieces, and counts the stream's lines."""

    def __init__(self, max_bytes: int) -> None:
        self.line = 1
        self.first_line: int | None = None  # None until the record has begun
        self.has_inner_cr = False
        self._max_bytes = max_bytes
        self._body = bytearray()
        self._too_large = False
        self._after_cr = False

    def add(self, piece: bytes) -> Iterator[Record]:
        """Yields the record at once if this piece makes it too large, since it may never end."""
        self.line += piece.count(b"\n")
        if self.first_line is None:
            if not (piece := piece.lstrip(_SPACE)):
                return
            self.first_line = self.line - piece.count(b"\n")
        if self._after_cr or b"\r" in piece:
            content = piece.rstrip(_SPACE)
            self.has_inner_cr |= bool(content) and (self._after_cr or b"\r" in content)
            self._after_cr = True
        if not self._too_large:
            room = self._max_bytes - len(self._body)
            self._body += piece[:room]
            if piece[room:].strip(_SPACE):
                self._too_large = True
                yield Record(self.first_line, None)

    def finish(self) -> Iterator[Record]:
        if self.first_line is not None and not self._too_large:
            yield Record(self.first_line, bytes(self._body).rstrip(_SPACE))
        self._body.clear()
        self.first_line = None
        self._too_large = self._after_cr = self.has_inner_cr = False

    def is_valid(self) -> bool:
        return not self._too_large and problem_with(bytes(self._body)) is None


def _feed_lines(chunk: bytes, partial: _PartialRecord) -> Iterator[Record]:
    pieces = chunk.split(b"\n")
    for number, piece in enumerate(pieces, 1):
        ended = number < len(pieces)
        too_large = list(partial.add(piece))
        if partial.has_inner_cr and (ended or too_large) and not partial.is_valid():
            # The line may hold many records, and a user who skipped it would lose them all.
            raise Malformed(f"line {partial.line} {STRAY_CR}")
        yield from too_large
        if ended:
            yield from partial.finish()
            partial.line += 1


class _ArrayStream:
    """Follows strings and brackets, just enough to find the commas between elements."""

    def __init__(self, partial: _PartialRecord) -> None:
        self.closed = False
        self._partial = partial
        self._depth = 0
        self._in_string = False
        self._after_backslash = False  # The last chunk ended in the middle of an escape.
        self._after_comma = False

    def feed(self, chunk: bytes) -> Iterator[Record]:
        start = at = 0
        while at < len(chunk):
            if self._depth == 0:
                start = at = self._outside(chunk, at)
                continue
            unquoted = _IN_ELEMENT if self._depth > 1 else _BETWEEN_ELEMENTS
            pattern = _IN_STRING if self._in_string else unquoted
            skipped = pattern.match(chunk, at + self._after_backslash)
            assert skipped, "each pattern matches the empty string"
            at = skipped.end() + 1
            mark = chunk[at - 1 : at]
            self._after_backslash = mark == b"\\"
            if mark == b'"':
                self._in_string = not self._in_string
            elif mark in (b"[", b"{"):
                self._depth += 1
            elif mark in (b"]", b"}") and self._depth > 1:
                self._depth -= 1
            elif mark in (b",", b"]"):
                yield from self._partial.add(chunk[start : at - 1])
                yield from self._end_element(last=mark == b"]")
                start = at
        yield from self._partial.add(chunk[start:])

    def _end_element(self, *, last: bool) -> Iterator[Record]:
        if self._partial.first_line is None and (self._after_comma or not last):
            raise Malformed(f"the array has a stray comma by line {self._partial.line}")
        yield from self._partial.finish()
        self._after_comma = True
        if last:
            self._depth, self.closed = 0, True

    def _outside(self, chunk: bytes, at: int) -> int:
        """Skips the space before or after the array, and its opening bracket."""
        end = len(chunk) - len(chunk[at:].lstrip(_SPACE))
        self._partial.line += chunk.count(b"\n", at, end)
        if end == len(chunk):
            return end
        if self.closed:
            raise Malformed(f"more follows the end of the array, on line {self._partial.line}")
        if not chunk.startswith(b"[", end):
            raise Malformed(f"line {self._partial.line} does not begin a JSON array")
        self._depth = 1
        return end + 1
