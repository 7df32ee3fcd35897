"""The flags that the commands share, and their twins in the environment."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ars_adapter.objects import open_objects
from ars_adapter.settings import check_account

F = TypeVar("F", bound=Callable[..., Any])

_PREFIX = "ARS_"
_NOT_FLAGS = {"ARS_INSTANCE_CREDENTIALS"}


def flag(name: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    variable = _PREFIX + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *names, envvar=variable, **attributes)


def check_environment(group: click.Group) -> None:
    """A misspelt or empty token must not leave a server open without a word."""
    known = {param.envvar for command in group.commands.values() for param in command.params}
    for name, value in sorted(os.environ.items()):
        if name.upper().startswith(_PREFIX) and name not in _NOT_FLAGS:
            if name not in known:
                raise click.UsageError(f"unknown setting {name} in the environment")
            if not value:
                raise click.UsageError(f"{name} is empty; give it a value, or unset it")


def _folder(context: click.Context, param: click.Parameter, text: str) -> Path:
    if not text:
        raise click.BadParameter("it is empty")
    return Path(text).expanduser().absolute()


data = flag(
    "--data",
    required=True,
    metavar="DIR",
    callback=_folder,
    help="The folder of the databases, one for each account.",
)
objects = flag(
    "--objects",
    required=True,
    metavar="URL",
    callback=lambda context, param, text: open_objects(text),
    help="The mirror: a directory, file:///path or s3://bucket/prefix.",
)
account = flag(
    "--account",
    required=True,
    metavar="NAME",
    callback=lambda context, param, text: check_account(text),
    help="The account.",
)


def one_account(command: F) -> F:
    return data(objects(account(command)))
