"""What reaches the operator's terminal: safe text, readable figures and failures."""

import os
from typing import Self

from reservoir.errors import InvalidRequest, ReservoirError

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_RETRYABLE = os.EX_TEMPFAIL
EXIT_INTERRUPTED = 130


class Failure(Exception):
    """Ends the command with one line on standard error."""

    def __init__(self, message: str, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.message = message
        self.exit_code = exit_code

    @classmethod
    def of(cls, error: ReservoirError | OSError) -> Self:
        if isinstance(error, OSError):
            subject = f"{error.filename}: " if error.filename else ""
            return cls(f"{subject}{error.strerror or error}")
        if isinstance(error, InvalidRequest):
            return cls(error.detail, EXIT_USAGE)
        status = EXIT_RETRYABLE if error.retryable else EXIT_FAILED
        return cls(f"{str(error).rstrip('.')}. {error.action}", status)


def printable(text: str, *, keep: str = "") -> str:
    """Spell out whatever could move the cursor, reorder the line or command the terminal."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() or each in keep else each.encode("unicode_escape").decode()
        for each in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size_bytes: float) -> str:
    return _scaled(size_bytes, {" TiB": 2**40, " GiB": 2**30, " MiB": 2**20, " KiB": 2**10}, " B")


def duration_text(seconds: float) -> str:
    return _scaled(seconds, {"d": 86400, "h": 3600, "m": 60}, "s")


def _scaled(value: float, units: dict[str, int], smallest: str) -> str:
    unit = next((unit for unit, size in units.items() if value >= size), smallest)
    return f"{value / units.get(unit, 1):.1f}".removesuffix(".0") + unit
