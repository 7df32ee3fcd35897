"""Checks that bytes are JSON, without building values. The server and the commands share it."""

import re

import msgspec

_skim = msgspec.json.Decoder(msgspec.Raw).decode
# Escaped backslashes and whole pairs are matched only to step over them.
_HALF_PAIR = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")


def problem_with(record: bytes) -> str | None:
    """None for one JSON value in UTF-8. Otherwise the end of a sentence, such as "is empty"."""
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
            # Quote enough for the user to recognize NaN, a comment or a code fence.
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
    """Replaces each escaped half of a surrogate pair with U+FFFD, so that strings can be UTF-8."""
    if rb"\ud" not in text and rb"\uD" not in text:
        return text
    return _HALF_PAIR.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)
