"""Checks that bytes are JSON without parsing them, so that every door takes the same ones."""

import re

import msgspec

_skim = msgspec.json.Decoder(msgspec.Raw).decode
_HALF_A_PAIR = re.compile(rb"\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]", re.I)
BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")


def problem_with(record: bytes) -> str | None:
    """Why this is not one JSON value in UTF-8, worded to follow its name; None if it is one."""
    try:
        _skim(record)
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
        if _HALF_A_PAIR.search(record):
            return "escapes half of a surrogate pair, which is no character"
        cause = str(error).removeprefix("JSON is malformed: ")
        if cause.startswith("invalid character") and (offset := BYTE_OFFSET.search(cause)):
            # Enough to recognize NaN, a comment or a code fence.
            cause += f" at {record[int(offset[1]) :][:12].decode(errors='replace')!r}"
        return f"is not one JSON value: {cause}"
    return None
