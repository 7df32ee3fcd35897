"""The `reservoir` command. Whatever goes wrong ends here, as one line and an exit status."""

import sys
from typing import NoReturn

import click

from reservoir.cli.append import append
from reservoir.cli.dead_letters import dead_letters
from reservoir.cli.group import serve
from reservoir.cli.kit.terminal import EXIT_INTERRUPTED, Failure, printable
from reservoir.cli.status import status
from reservoir.cli.upkeep import backup, check, prune
from reservoir.model.errors import ReservoirError

__all__ = ["main"]


@click.group(
    commands=[serve, status, append, dead_letters, prune, check, backup],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ingress-reservoir")
def _commands() -> None:
    """A durable, bounded event buffer on local disk.

    A flag beats RESERVOIR_* in the environment, which beats the --config file.
    """


def main(arguments: list[str] | None = None) -> NoReturn:
    try:
        sys.exit(_commands.main(arguments, "reservoir", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _exit(Failure(error.format_message(), error.exit_code))
    except click.Abort:
        _exit(Failure("interrupted", EXIT_INTERRUPTED))
    except (ReservoirError, OSError) as error:
        _exit(Failure.of(error))
    except Failure as failure:
        _exit(failure)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _exit(Failure(f"unexpected {error!r}; PYTHONDEVMODE=1 shows where"))


def _exit(failure: Failure) -> NoReturn:
    click.echo(f"Error: {printable(failure.message)}", err=True)
    sys.exit(failure.exit_code)
