"""A click command whose flags are made from sections of settings."""

import os
import signal
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Any

import click

from reservoir.cli.kit.logs import LogSection
from reservoir.cli.kit.sections import Given, Section
from reservoir.cli.kit.values import SWITCH

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def flag_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


class _SettingFlag(click.Option):
    """Only collects text. A value is parsed later, in the same way whatever its source."""

    def __init__(self, section: type[Section], name: str) -> None:
        self.section = section
        self.setting = section.declared()[name]
        flag, value_type = flag_name(name), self.setting.value_type
        super().__init__(
            [f"{flag}/{flag_name('no_' + name)}" if value_type is SWITCH else flag],
            default=None,
            metavar=value_type.metavar,
            multiple=value_type.repeats,
            help=self.setting.help,
        )

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        if self.setting.required:
            return {"required": "required"}
        default, value_type = self.section.default(str(self.name)), self.setting.value_type
        if (default and not self.setting.is_secret) or value_type.metavar.endswith("|off"):
            return {"default": value_type.show(default)}
        return {}


class SettingsCommand(click.Command, ABC):
    """Has a flag for each setting of `sections`. Its callback gets them all as `settings`."""

    # `invoke` refuses extra arguments itself. click would repeat them in its message, and they
    # may be the second half of a secret that was not quoted.
    allow_extra_args = True
    extra_argument_advice = "quote values with spaces"

    def __init__(self, *args: Any, sections: Sequence[type[Section]] = (), **named: Any) -> None:
        super().__init__(*args, **named)
        self.flags = {
            name: _SettingFlag(section, name) for section in sections for name in section.declared()
        }
        self.params.extend(self.flags.values())
        self._is_server = LogSection in sections

    @abstractmethod
    def read_settings(self, flags: dict[str, Given], ctx: click.Context) -> Section:
        """The settings from these flags and from the command's other sources."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if self._is_server:
            # It would kill a server that is still starting. `Reloader` takes it when it is ready.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            ctx.obj["log_format"] = _log_format_at_a_glance(ctx, args)
        _refuse_lost_flags(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            raise click.UsageError(f"unexpected extra argument; {self.extra_argument_advice}")
        given = {
            name: Given(value, flag_name(name))
            for name in self.flags
            if (value := ctx.params.pop(name)) not in (None, ())
        }
        ctx.params["settings"] = settings = self.read_settings(given, ctx)
        if self._is_server and isinstance(settings, LogSection):
            ctx.obj["log_format"] = settings.log_format
        for name, flag in self.flags.items():
            if flag.setting.required and getattr(settings, name) is None:
                raise click.MissingParameter(ctx=ctx, param=flag)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = defaultdict(list)
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                section = param.section if isinstance(param, _SettingFlag) else Section
                records[section.title].append(record)
        for title, rows in records.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=36)


def _log_format_at_a_glance(ctx: click.Context, arguments: list[str]) -> str:
    """For the error that says why the flags or the settings cannot be read."""
    glance = click.Command(None, params=[click.Option(["--log-format"])], add_help_option=False)
    lenient = click.Context(glance, resilient_parsing=True, ignore_unknown_options=True)
    given, _, _ = glance.make_parser(lenient).parse_args(list(arguments))
    variable = f"{ctx.find_root().info_name}_log_format".upper()
    return str(given.get("log_format") or os.environ.get(variable, "text")).strip().lower()


def _refuse_lost_flags(command: click.Command, ctx: click.Context, arguments: list[str]) -> None:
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
