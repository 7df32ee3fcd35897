"""What both commands must know of how they were started, before any setting is read."""

import re
from collections.abc import Mapping
from copy import copy

import click

__all__ = ["refuse_lost_flags", "without_links"]

# Kubernetes sets these for every Service in the namespace, and Docker for every link, each
# under the other's name in capitals. A Service named `reservoir` lands among our own variables.
_SERVICE = re.compile(
    r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?"
    r"|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?(_START|_END)?)"
)
_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
_LINK_PATH = re.compile(r"/[\w.-]+/[\w.-]+")


def without_links(environment: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that say where other containers are.

    `X_PORT` and `X_NAME` could be settings, or misspelt ones, so their values decide.
    """
    aliases = [
        name.removesuffix("_NAME")
        for name, value in environment.items()
        if name.endswith("_NAME") and _LINK_PATH.fullmatch(value)
    ]
    return {
        name: value
        for name, value in environment.items()
        if not (
            _SERVICE.fullmatch(name)
            or (name.endswith("_PORT") and _ADDRESS.fullmatch(value))
            or any(name == f"{alias}_NAME" or name.startswith(f"{alias}_ENV_") for alias in aliases)
        )
    }


def refuse_lost_flags(command: click.Command, ctx: click.Context, arguments: list[str]) -> None:
    """click keeps only the last of a repeated flag, and takes the next flag for a missing value."""
    options = [param for param in command.params if isinstance(param, click.Option)]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    collector = click.Command(command.name, params=[_repeatable(option) for option in options])
    given, _, _ = collector.make_parser(ctx).parse_args(list(arguments))
    for option in options:
        values = given.get(option.name or "", ())
        if any(str(value).partition("=")[0] in flags for value in values):
            raise click.UsageError(f"{option.opts[0]} has no value: another flag follows it")
        # The values are not repeated in the message, since they may be secrets.
        if not option.multiple and len(set(values)) > 1:
            raise click.UsageError(f"{option.opts[0]} is given more than once; it takes one value")


def _repeatable(option: click.Option) -> click.Option:
    option = copy(option)
    option.multiple = True
    return option
