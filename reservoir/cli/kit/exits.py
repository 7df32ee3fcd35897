"""How a command ends: whatever goes wrong becomes one line and an exit status."""

import os
import sys
from typing import NoReturn, Self

import click

from reservoir.cli.kit.logs import fatal_line
from reservoir.cli.kit.standard_streams import replace_closed_streams
from reservoir.model.errors import REASONS, InvalidRequest, ReservoirError

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_RETRYABLE = os.EX_TEMPFAIL
EXIT_INTERRUPTED = 130


class CommandFailed(Exception):
    """Ends the command with one line on standard error."""

    def __init__(self, message: str, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code

    @classmethod
    def of(cls, error: ReservoirError | OSError) -> Self:
        if isinstance(error, OSError):
            subject = f"{error.filename}: " if error.filename else ""
            return cls(f"{subject}{error.strerror or error}")
        if isinstance(error, InvalidRequest):
            return cls(error.detail, EXIT_USAGE)
        status = EXIT_RETRYABLE if error.retryable else EXIT_FAILED
        if type(error) is ReservoirError and error.action == REASONS[error.reason].action:
            # For a missing file or a name in use, the general advice adds nothing to the detail.
            return cls(error.detail, status)
        return cls(f"{str(error).rstrip('.')}. {error.action}", status)


def run_and_exit(group: click.Group, arguments: list[str] | None) -> NoReturn:
    replace_closed_streams()
    # Commands get this as click's `obj`. A server puts its log format there, for the errors below.
    style = {"log_format": "text"}
    try:
        sys.exit(group.main(arguments, group.name, standalone_mode=False, obj=style))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except CommandFailed as error:
        failure = error
    except click.ClickException as error:
        # click gives each of an argument's choices a line.
        failure = CommandFailed(error.format_message().replace("\n\t", " "), error.exit_code)
    except click.Abort:
        failure = CommandFailed("interrupted", EXIT_INTERRUPTED)
    except (ReservoirError, OSError) as error:
        failure = CommandFailed.of(error)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        failure = CommandFailed(f"unexpected {error!r}; PYTHONDEVMODE=1 shows where")
    click.echo(fatal_line(style["log_format"], str(group.name), str(failure)), err=True)
    sys.exit(failure.exit_code)
