"""Cuts a stream of JSON Lines, or one JSON array, into records without re-serializing them.

Memory holds one chunk and one record. Records come out a chunk at a time, so a slow pipe's
records are stored as they arrive. Cutting does not validate: see `problem_with`.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

from reservoir.json_text import problem_with

Format = Literal["auto", "lines", "array"]

CHUNK_BYTES = 1024 * 1024

_SPACE = b" \t\r\n"
_GZIP_MARK = b"\x1f"
_STRING_REST = rb'[^"\\]*(?:\\.[^"\\]*)*'
# Each of these runs up to the next byte that matters, in one call.
_IN_STRING = re.compile(_STRING_REST, re.DOTALL)
_IN_ELEMENT = re.compile(rb'[^"\[\]{}]*(?:"%s"[^"\[\]{}]*)*' % _STRING_REST, re.DOTALL)
_BETWEEN_ELEMENTS = re.compile(rb'[^"\[\]{},]*')


class Record(NamedTuple):
    line: int
    # None when it is over the size limit: it was dropped rather than buffered.
    body: bytes | None


class Malformed(Exception):
    """The input has no next record to find, so skipping one cannot help."""


def read_records(chunks: Iterable[bytes], format: Format, max_bytes: int) -> Iterator[list[Record]]:
    chunks = iter(chunks)
    head = _read_head(chunks, format)
    if head.startswith(_GZIP_MARK):
        raise Malformed("the input is gzip; pipe it through zcat, and name the file as -")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise Malformed("the input is UTF-16 or binary; save it as UTF-8")
    if format == "array" or (format == "auto" and _starts_array(head)):
        return _elements(chain([head], chunks), _Partial(max_bytes))
    return _lines(chain([head], chunks), _Partial(max_bytes))


def _read_head(chunks: Iterator[bytes], format: Format) -> bytes:
    """Enough to tell the format: the first line, and the start of a second if the first is `[`."""
    head = b""
    for chunk in chunks:
        head += chunk
        text = head.removeprefix(codecs.BOM_UTF8).strip(_SPACE)
        undecided = format == "auto" and text.startswith(b"[") and b"\n" not in text
        if len(head) >= CHUNK_BYTES or not (undecided or codecs.BOM_UTF8.startswith(text)):
            break
    return head.removeprefix(codecs.BOM_UTF8)


def _starts_array(head: bytes) -> bool:
    first, _, rest = head.strip(_SPACE).partition(b"\n")
    # A whole array on the first line with more after it is JSON Lines of arrays.
    return first.startswith(b"[") and not (rest and problem_with(first) is None)


class _Partial:
    """The record being read, and the line that it starts on."""

    def __init__(self, max_bytes: int) -> None:
        self.line = 1
        self._max_bytes = max_bytes
        self._body = bytearray()
        self._first_line: int | None = None
        self._too_large = False

    @property
    def begun(self) -> bool:
        return self._first_line is not None

    def add(self, piece: bytes) -> Iterator[Record]:
        """Yields the record at once if this makes it too large, since it may never end."""
        self.line += piece.count(b"\n")
        if not self.begun and (piece := piece.lstrip(_SPACE)):
            self._first_line = self.line - piece.count(b"\n")
        if self._first_line is None or self._too_large:
            return
        room = self._max_bytes - len(self._body)
        self._body += piece[:room]
        if piece[room:].strip(_SPACE):
            self._too_large = True
            yield Record(self._first_line, None)

    def finish(self) -> Iterator[Record]:
        if self._first_line is not None and not self._too_large:
            yield Record(self._first_line, bytes(self._body).rstrip(_SPACE))
        self._body.clear()
        self._first_line, self._too_large = None, False


def _lines(chunks: Iterable[bytes], partial: _Partial) -> Iterator[list[Record]]:
    for chunk in chain(chunks, [b"\n"]):
        records: list[Record] = []
        *ended, rest = chunk.split(b"\n")
        for line in ended:
            records += partial.add(line)
            records += partial.finish()
            partial.line += 1
        records += partial.add(rest)
        yield records


def _elements(chunks: Iterable[bytes], partial: _Partial) -> Iterator[list[Record]]:
    array = _Array(partial)
    for chunk in chunks:
        records: list[Record] = []
        try:
            records.extend(array.feed(chunk))
        except Malformed:
            # What came before the fault is stored, wherever the chunk happened to end.
            yield records
            raise
        yield records
    if not array.closed:
        raise Malformed(f"the input ends on line {partial.line}, before the array is closed")


class _Array:
    """Follows strings and brackets, just enough to find the commas between elements."""

    def __init__(self, partial: _Partial) -> None:
        self.closed = False
        self._partial = partial
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._after_comma = False

    def feed(self, chunk: bytes) -> Iterator[Record]:
        start = at = 0
        while at < len(chunk):
            if self._depth == 0:
                start = at = self._outside(chunk, at)
                continue
            at = self._skip(chunk, at)
            mark = chunk[at : at + 1]
            at += 1
            if mark == b'"':
                self._in_string = not self._in_string
            elif mark == b"\\":
                self._escaped = True
            elif mark in (b"[", b"{"):
                self._depth += 1
            elif mark in (b"]", b"}") and self._depth > 1:
                self._depth -= 1
            elif mark in (b",", b"]"):
                yield from self._partial.add(chunk[start : at - 1])
                yield from self._end_element(last=mark == b"]")
                start = at
        yield from self._partial.add(chunk[start:])

    def _skip(self, chunk: bytes, at: int) -> int:
        if self._in_string:
            pattern = _IN_STRING
            # The chunk before ended between a backslash and what it escapes.
            at, self._escaped = at + self._escaped, False
        else:
            pattern = _IN_ELEMENT if self._depth > 1 else _BETWEEN_ELEMENTS
            self._escaped = False
        match = pattern.match(chunk, at)
        assert match, "each pattern matches the empty string"
        return match.end()

    def _end_element(self, *, last: bool) -> Iterator[Record]:
        if not self._partial.begun and (self._after_comma or not last):
            raise Malformed(f"the array has a stray comma by line {self._partial.line}")
        yield from self._partial.finish()
        self._after_comma = True
        if last:
            self._depth, self.closed = 0, True

    def _outside(self, chunk: bytes, at: int) -> int:
        """Passes the space before or after the array, and its opening bracket."""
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
