"""Cuts a stream of JSON Lines, or one JSON array, into records without re-serializing them.

Memory holds one chunk and one record. Records come out a chunk at a time, so a slow pipe's
records are stored as they arrive. Cutting does not validate: see `problem_with`.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

from reservoir.model.json_text import STRAY_CR, ends_lines_with_cr, problem_with, with_line_feeds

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
    if format != "array" and ends_lines_with_cr(head):
        head, chunks = with_line_feeds(head), map(with_line_feeds, chunks)
    if format == "array" or (format == "auto" and _starts_array(head)):
        return _elements(chain([head], chunks), _Partial(max_bytes))
    return _lines(chain([head], chunks), _Partial(max_bytes))


def _read_head(chunks: Iterator[bytes], format: Format) -> bytes:
    """Enough to tell the format and the line ends: the first line, and perhaps some of the next."""
    head = b""
    for chunk in chunks:
        head += chunk
        text = head.removeprefix(codecs.BOM_UTF8).strip(_SPACE)
        if format == "auto" and text.startswith(b"["):
            undecided = b"\n" not in text and not ends_lines_with_cr(text)
        else:
            undecided = format != "array" and b"\n" not in head and not ends_lines_with_cr(text)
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
        self._after_cr = False
        # Whether it has a CR with something on both sides.
        self.spans_cr = False

    @property
    def begun(self) -> bool:
        return self._first_line is not None

    def add(self, piece: bytes) -> Iterator[Record]:
        """Yields the record at once if this makes it too large, since it may never end."""
        self.line += piece.count(b"\n")
        if not self.begun and (piece := piece.lstrip(_SPACE)):
            self._first_line = self.line - piece.count(b"\n")
        if self.begun and (self._after_cr or b"\r" in piece):
            content = piece.rstrip(_SPACE)
            self.spans_cr |= bool(content) and (self._after_cr or b"\r" in content)
            self._after_cr |= b"\r" in piece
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
        self._first_line = None
        self._too_large = self._after_cr = self.spans_cr = False

    @property
    def is_sound(self) -> bool:
        return not self._too_large and problem_with(bytes(self._body)) is None


def _lines(chunks: Iterable[bytes], partial: _Partial) -> Iterator[list[Record]]:
    for chunk in chain(chunks, [b"\n"]):
        records: list[Record] = []
        pieces = chunk.split(b"\n")
        for number, piece in enumerate(pieces, 1):
            ended = number < len(pieces)
            too_large = list(partial.add(piece))
            if partial.spans_cr and (ended or too_large) and not partial.is_sound:
                # It may be any number of records, which skipping it as one would lose.
                yield records
                raise Malformed(f"line {partial.line} {STRAY_CR}")
            records += too_large
            if ended:
                records += partial.finish()
                partial.line += 1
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
