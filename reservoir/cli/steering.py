"""`reservoir limits`, `pause` and `resume`: change what the file says, beside a running server."""

import json
from collections.abc import Mapping
from typing import Any, get_args

import click

from reservoir.cli.kit.sections import Given, Section
from reservoir.cli.settings import (
    STREAM,
    CliSettings,
    CompressionSection,
    LimitsSection,
    RetentionSection,
)
from reservoir.cli.sources import ReservoirCommand
from reservoir.model.limits import Flow
from reservoir.model.snapshot import Figures
from reservoir.model.streams import FILE_ONLY

_SECTIONS = (LimitsSection, CompressionSection, RetentionSection)

_stream_option = click.option(
    "--stream", "name", type=STREAM.parse, metavar="NAME", help="Only this stream, and not all."
)
_flow_argument = click.argument("flow", type=click.Choice(get_args(Flow), case_sensitive=False))


class _LimitsCommand(ReservoirCommand):
    """Only flags set a limit. Otherwise merely looking would store a settings file's limits."""

    def read_settings(self, flags: dict[str, Given], ctx: click.Context) -> CliSettings:
        ctx.params["wanted"] = CliSettings({n: flags.pop(n) for n in flags.keys() - {"db"}}, {})
        return super().read_settings(flags, ctx)


@click.command(cls=_LimitsCommand, sections=_SECTIONS)
@_stream_option
@click.option("--json", "as_json", is_flag=True, help="Print them as one line of JSON.")
def limits(settings: CliSettings, wanted: CliSettings, name: str | None, as_json: bool) -> None:
    """Show the limits and retention, after setting those that flags name."""
    named = [setting for section in _SECTIONS for setting in wanted.named(section)]
    with settings.open_to_change() if named else settings.open_read_only() as buffer:
        if named and name:
            buffer.stream(name, create=False, **wanted.stored())
        elif named:
            buffer.set_limits(**wanted.stored())
        now = (buffer.stream(name, create=False) if name else buffer).snapshot()
    if as_json:
        figures = now.as_dict()
        click.echo(json.dumps({n: figures[n] for n in ("limits", "retention", "compression")}))
    else:
        for setting, text in _as_typed(now).items():
            if not (name and setting in FILE_ONLY):
                click.echo(f"{setting:<24}{text}")
    source: Section | None = settings.streams.get(name) if name else settings
    if again := [setting for setting in named if source and setting in vars(source)]:
        note = "so `serve` will set that value again when it starts or reloads"
        click.echo(f"The settings also name {', '.join(again)}, {note}.", err=True)


def _as_typed(now: Figures) -> Mapping[str, str]:
    sources: list[Any] = [now.limits, now, now.retention]
    return {
        name: setting.value_type.show(getattr(source, section.keyword(name)))
        for section, source in zip(_SECTIONS, sources, strict=True)
        for name, setting in section.declared().items()
    }


class _FlowCommand(ReservoirCommand):
    extra_argument_advice = "name a stream with --stream, and the file with --db"


@click.command(cls=_FlowCommand)
@_flow_argument
@_stream_option
def pause(settings: CliSettings, flow: Flow, name: str | None) -> None:
    """Refuse new events (ingress), or hold the backlog (delivery), until `resume`."""
    with settings.open_to_change() as buffer:
        buffer.pause(flow, stream=name)
    click.echo(f"Paused {flow} in {name or 'all streams'}.")


@click.command(cls=_FlowCommand)
@_flow_argument
@_stream_option
def resume(settings: CliSettings, flow: Flow, name: str | None) -> None:
    """End a pause of ingress or of delivery."""
    with settings.open_to_change() as buffer:
        buffer.resume(flow, stream=name)
    click.echo(f"Resumed {flow} in {name or 'all streams'}.")
