"""Checks that bytes are JSON without parsing them, so that every door takes the same ones."""

import re

import msgspec

_skim = msgspec.json.Decoder(msgspec.Raw).decode
_FIRST_LINE = re.compile(rb"[ \t\r]*+([^\r\n]++)\r[ \t\r]*+(?!\n)")
# Escaped backslashes and whole pairs are matched only to step over them.
_HALF_PAIR = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
STRAY_CR = "has lone CRs in it; make all line ends LF or CRLF"


def problem_with(record: bytes) -> str | None:
    """Why this is not one JSON value in UTF-8, worded to follow its name; None if it is one."""
    try:
        try:
            _skim(record)
        except msgspec.DecodeError:
            _skim(without_surrogates(record))
        # msgspec checks the syntax but not the encoding.
        if not record.isascii():
            record.decode()
    except UnicodeDecodeError as error:
        return f"is not UTF-8 (byte {error.start})"
    except RecursionError:
        return "is nested too deeply"
    except msgspec.DecodeError as error:
        if not record:
            return "is empty"
        cause = str(error).removeprefix("JSON is malformed: ")
        if cause.startswith("invalid character") and (offset := BYTE_OFFSET.search(cause)):
            # Enough to recognize NaN, a comment or a code fence.
            cause += f" at {record[int(offset[1]) :][:12].decode(errors='replace')!r}"
        return f"is not one JSON value: {cause}"
    return None


def without_surrogates(text: bytes) -> bytes:
    """A stand-in of the same length and syntax, for msgspec to check or cut. Never store it.

    JSON's grammar allows an escape of half a surrogate pair, which JavaScript writes for a string
    that was cut inside an emoji. msgspec refuses one.
    """
    return text.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")


def with_whole_characters(text: bytes) -> bytes:
    """For JSON whose strings become text: half of a surrogate pair becomes U+FFFD."""
    if rb"\ud" not in text and rb"\uD" not in text:
        return text
    return _HALF_PAIR.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)


def ends_lines_with_cr(head: bytes) -> bool:
    """Whether JSON Lines that begin so have lone CRs for line ends.

    Inside a value a CR is only spacing, so it must follow a whole one to count.
    """
    first = _FIRST_LINE.match(head) if b"\r" in head else None
    return first is not None and problem_with(first[1]) is None


def with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
