"""A server's log, on standard error: as text, or as one JSON object a line."""

import json
import logging
import sys
import threading
import time
from datetime import UTC, datetime

from reservoir.cli.kit.sections import Section, Setting
from reservoir.cli.kit.terminal import printable
from reservoir.cli.kit.values import choice


class LogSection(Section):
    log_format = Setting(choice("text", "json"), "json logs one object a line.", default="text")


def log_to_stderr(log_format: str, *packages: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormat() if log_format == "json" else _TextFormat())
    logging.basicConfig(handlers=[handler])
    for package in packages:
        logging.getLogger(package).setLevel(logging.INFO)
    # Python would print these itself, in a form of its own.
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_uncaught(failure.exc_value)


def fatal_line(log_format: str, program: str, message: str) -> str:
    """The last line of a command that failed, which may be before its log was set up."""
    if log_format != "json":
        return f"Error: {printable(message)}"
    record = logging.LogRecord(program, logging.CRITICAL, "", 0, message, None, None)
    return _JsonFormat().format(record)


def _log_uncaught(error: BaseException | None) -> None:
    logging.getLogger("python").error("uncaught exception", exc_info=error)


class _TextFormat(logging.Formatter):
    """Escapes each message, so that a client or a downstream that it quotes cannot forge a line."""

    converter = staticmethod(time.gmtime)

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        # This adds any traceback, which keeps its line breaks.
        return printable(super().format(record), keep="\n")


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": at.replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = record.exc_text or self.formatException(record.exc_info)
        return json.dumps(entry)  # all in ASCII, so nothing in it can command a terminal
