"""The flags that the commands share, and their twins in the environment."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from ars_adapter.cli.values import COUNT, DURATION, OFF, SIZE, Amount
from ars_adapter.model.settings import ArsSettings, ResidentWindow, check_account
from ars_adapter.objects import open_objects
from ars_adapter.server.settings import ServerSettings
from reservoir import Limits
from reservoir.cli.kit.environment import without_links

T = TypeVar("T")
Command = Callable[..., None]
Option = Callable[[Command], Command]

_PREFIX = "ARS_"
_NOT_FLAGS = {"ARS_INSTANCE_CREDENTIALS"}


class _Flag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return without_links(os.environ).get(str(self.envvar)) or None


def flag(name: str, *names: str, **attributes: Any) -> Option:
    variable = _PREFIX + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *names, cls=_Flag, envvar=variable, **attributes)


def setting(name: str, field: str, kind: Amount, default: str, help: str) -> Option:
    """A flag for a field of the settings. `default` is only shown: the field has the real one."""
    return flag(name, field, type=kind, help=f"{help}  [default: {default}]")


def together(*options: Option) -> Option:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def server_settings(flags: Mapping[str, Any]) -> ServerSettings:
    return built(
        ServerSettings,
        flags,
        retention=built(ResidentWindow, flags),
        store=built(ArsSettings, flags),
        limits=built(Limits, flags),
    )


def built(kind: type[T], flags: Mapping[str, Any], **others: Any) -> T:
    """From the flags that were given, since a limit that is not named keeps its stored value."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    given = {name: flags[name] for name in names if flags.get(name) is not None}
    return kind(**{name: None if value is OFF else value for name, value in given.items()} | others)


def check_environment(group: click.Group) -> None:
    """A misspelt or empty token must not leave a server open without a word."""
    known = {param.envvar for command in group.commands.values() for param in command.params}
    for name, value in sorted(without_links(os.environ).items()):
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
one_account = together(data, objects, account)

# For every command that runs an alarm: one with other settings than the server's would expire,
# rotate and collect by them.
store = together(
    setting("--resident-rows", "max_rows", COUNT, "100000", "Rotate a table past this many rows."),
    setting("--resident-bytes", "max_bytes", SIZE, "50MB", "Rotate a table past this size."),
    setting("--resident-age", "max_age_seconds", DURATION, "30d", "Rotate rows past this age."),
    setting(
        "--snapshot-interval",
        "snapshot_interval_seconds",
        DURATION,
        "1d",
        "Time between full snapshots.",
    ),
    setting(
        "--collection-grace",
        "collection_grace_seconds",
        DURATION,
        "1d",
        "How long superseded objects stay.",
    ),
    setting(
        "--session-timeout",
        "session_timeout_seconds",
        DURATION,
        "15m",
        "Silence after which a session is lost.",
    ),
    setting("--lease-ttl", "lease_ttl_seconds", DURATION, "15m", "For a claim that names none."),
    setting(
        "--run-timeout", "run_timeout_seconds", DURATION, "7d", "When an abandoned run is lost."
    ),
    setting("--max-body-bytes", "max_body_bytes", SIZE, "32MiB", "One prompt, result or value."),
    setting(
        "--max-pending-rows",
        "max_pending_rows",
        COUNT.or_off(),
        "1000000",
        "Unmirrored changes, past which writes are refused.",
    ),
    setting("--max-pending-bytes", "max_pending_bytes", SIZE.or_off(), "1GiB", "Their size."),
    setting(
        "--reserve-bytes",
        "reserve_bytes",
        SIZE.or_off(),
        "128MiB",
        "Refuse writes at this much free disk.",
    ),
)
