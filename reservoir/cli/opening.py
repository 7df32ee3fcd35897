"""What every command shares: flags derived from the settings, and opening the file."""

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from reservoir import Reservoir
from reservoir.cli.kit.environment import refuse_lost_flags
from reservoir.cli.kit.values import SWITCH, Kind
from reservoir.cli.settings import (
    DurabilitySection,
    FileSection,
    LimitsSection,
    RetentionSection,
    Section,
    Settings,
)
from reservoir.cli.sources import flag_name, load_settings

INGRESS_SECTIONS = (DurabilitySection, LimitsSection, RetentionSection)


class SettingFlag(click.Option):
    """Collects the text. The settings validate it, whichever source it came from."""

    def __init__(self, section: type[Section], setting: str) -> None:
        self.section = section
        self.field = section.model_fields[setting]
        self.kind: Kind = self.field.metadata[0]
        self.keyword = section.keyword(setting)
        flag = flag_name(setting)
        super().__init__(
            [f"{flag}/{flag_name('no_' + setting)}" if self.kind is SWITCH else flag],
            default=None,
            metavar=self.kind.metavar,
            multiple=self.kind.repeats,
            help=self.field.description,
        )

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        default = self.field.default
        if self.section.target:
            target = pkgutil.resolve_name(self.section.target)
            default = inspect.signature(target.__init__).parameters[self.keyword].default
        if default or self.kind.metavar.endswith("|off"):
            return {"default": self.kind.show(default)}
        return {}


class Command(click.Command):
    """Takes --db, --config and the flags of `sections`; its callback gets them as `settings`."""

    # Refused in `invoke` instead: click would repeat them, and they may be half of a secret.
    allow_extra_args = True

    def __init__(self, *args: Any, sections: Sequence[type[Section]] = (), **named: Any) -> None:
        super().__init__(*args, **named)
        self.params.append(
            click.Option(
                ["--config"],
                type=click.Path(path_type=Path),
                help="A TOML file of settings.",
            )
        )
        sections = [FileSection, *sections]
        self._flags = {
            setting: SettingFlag(section, setting)
            for section in sections
            for setting in section.model_fields
        }
        self.params.extend(self._flags.values())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        refuse_lost_flags(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            raise click.UsageError(
                "unexpected extra argument; name the file with --db, and quote values with spaces"
            )
        given = {setting: ctx.params.pop(setting) for setting in self._flags}
        flags = {setting: value for setting, value in given.items() if value not in (None, ())}
        ctx.params["settings"] = load_settings(flags, ctx.params.pop("config"))
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = defaultdict(list)
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                title = param.section.title if isinstance(param, SettingFlag) else "Options"
                records[title].append(record)
        for title, rows in records.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=36)


def database_path(settings: Settings) -> Path:
    if settings.db is None:
        raise click.UsageError("name the reservoir's file with --db, RESERVOIR_DB or --config")
    return settings.db


def ingress_keywords(settings: Settings) -> dict[str, Any]:
    """For `open`, in the two commands that may create a file or change what it stores."""
    return {
        "limits": settings.build(LimitsSection),
        "retention": settings.build(RetentionSection),
        "durability": settings.durability,
    }


def open_to_look(settings: Settings) -> Reservoir:
    return Reservoir.open(database_path(settings), create=False, read_only=True)


def open_to_mend(settings: Settings) -> Reservoir:
    """With the file's own limits and retention, whatever the settings say."""
    return Reservoir.open(database_path(settings), create=False, auto_maintain=False)
