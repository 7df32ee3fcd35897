"""What reaches the operator: safe text, a log, and failures as one line and an exit status."""

import logging
import os
import sys
import time
from typing import NoReturn

import click

from reservoir import InvalidRequest, ReservoirError


def printable(text: str) -> str:
    """Text that can neither forge a line nor command a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def run(group: click.Group, name: str, arguments: list[str] | None) -> NoReturn:
    try:
        sys.exit(group.main(arguments, name, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except click.Abort:
        message, status = "interrupted", 130
    except InvalidRequest as error:
        message, status = error.detail, 2
    except ReservoirError as error:
        message, status = f"{error}. {error.action}", os.EX_TEMPFAIL if error.retryable else 1
    except OSError as error:
        message, status = str(error), 1
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(status)


class _OneLine(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def log_to_stderr(*loggers: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(handlers=[handler])
    for name in loggers:
        logging.getLogger(name).setLevel(logging.INFO)
