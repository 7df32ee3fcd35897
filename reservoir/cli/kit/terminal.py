"""What reaches the operator's terminal: safe text, readable figures, failures and the log."""

import logging
import os
import time
from typing import Self

from reservoir.model.errors import InvalidRequest, ReservoirError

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
        if type(error) is ReservoirError:
            # A missing file or a taken name: the detail says more than the reason's general advice.
            return cls(error.detail)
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


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("reservoir").setLevel(logging.INFO)


class _LogFormat(logging.Formatter):
    """A message may quote a client or a downstream, which must not be able to forge a line."""

    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size_bytes: float) -> str:
    return _scaled(size_bytes, {" TiB": 2**40, " GiB": 2**30, " MiB": 2**20, " KiB": 2**10}, " B")


def duration_text(seconds: float) -> str:
    return _scaled(seconds, {"d": 86400, "h": 3600, "m": 60}, "s")


def _scaled(value: float, units: dict[str, int], smallest: str) -> str:
    unit = next((unit for unit, size in units.items() if value >= size), smallest)
    return f"{value / units.get(unit, 1):.1f}".removesuffix(".0") + unit
