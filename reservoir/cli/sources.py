"""Reads settings from their three sources: a flag beats the environment, which beats the file.

click's `envvar` and `default_map` could merge the sources, but click takes an empty variable for
an unset one, and never sees a misspelt name. Either would leave a server without its token.
"""

import tomllib
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
from click import UsageError

from reservoir.cli.kit.environment import refuse_unknown, variables
from reservoir.cli.kit.flags import SettingsCommand
from reservoir.cli.kit.sections import Given, Section
from reservoir.cli.kit.small_files import read_text
from reservoir.cli.settings import STREAM, CliSettings, FileSection, StreamSettings
from reservoir.model.streams import DEFAULT, FILE_ONLY

MAX_CONFIG_BYTES = 1024 * 1024

_PREFIX = "RESERVOIR_"
_OF_A_STREAM = StreamSettings.declared().keys() - FILE_ONLY


class _Source(NamedTuple):
    top: dict[str, Given]
    streams: dict[str, dict[str, Given]]


class ReservoirCommand(SettingsCommand):
    """Takes --config and --db, besides the flags of its `sections`."""

    extra_argument_advice = "name the file with --db, and quote values with spaces"

    def __init__(self, *args: Any, sections: Sequence[type[Section]] = (), **named: Any) -> None:
        path = click.Path(path_type=Path)
        config = click.Option(["--config"], type=path, help="A TOML file of settings.")
        named["params"] = [*named.get("params", ()), config]
        super().__init__(*args, sections=[FileSection, *sections], **named)

    def read_settings(self, flags: dict[str, Given], ctx: click.Context) -> CliSettings:
        return load_settings(flags, ctx.params.pop("config"))


def load_settings(flags: dict[str, Given], config: Path | None) -> CliSettings:
    found = variables(_PREFIX)
    if (named := found.pop("config", None)) and named.value and config is None:
        config = Path(str(named.value))
    text = read_text(config, MAX_CONFIG_BYTES, "a settings file") if config else ""
    file = _from_file(text, config) if config else _Source({}, {})
    top: dict[str, Given] = {}
    streams: dict[str, dict[str, Given]] = {DEFAULT: {}}
    for source in (file, _from_environment(found, file.streams), _Source(flags, {})):
        top |= source.top
        # Outside any stream, a limit is the whole file's, but forwarding is that of `default`.
        for name in (name for name in source.top if name.startswith("forward_")):
            if twin := source.streams.get(DEFAULT, {}).get(name):
                raise UsageError(f"{source.top[name].source} and {twin.source} are one setting")
            streams[DEFAULT][name] = source.top[name]
        for name, given in source.streams.items():
            streams.setdefault(name, {}).update(given)
    settings = CliSettings(top, {name: StreamSettings(given) for name, given in streams.items()})
    settings.reread = partial(load_settings, flags, config)
    settings.blank_file = None if text.strip() else config
    return settings


def _from_environment(found: dict[str, Given], in_file: Collection[str]) -> _Source:
    source = _Source({}, {})
    for key, given in found.items():
        if not key.startswith("stream"):
            source.top[key] = given
            continue
        if key == "stream":
            raise UsageError(f"unknown setting {given.source}; to choose a stream, pass --stream")
        typed, _, setting = key.removeprefix("streams__").rpartition("__")
        if not typed or not key.startswith("streams__"):
            raise UsageError(f"{given.source} must be spelt {_PREFIX}STREAMS__NAME__SETTING")
        _refuse_unknown_in_stream([setting], given.source)
        name = _as_in_file(_stream_name(typed, given.source), in_file, given.source)
        source.streams.setdefault(name, {})[setting] = given
    _refuse_outside_stream(source.top)
    known = [*CliSettings.declared(), "config"]
    refuse_unknown(source.top, known, "the environment", lambda name: _PREFIX + name.upper())
    return source


def _as_in_file(name: str, in_file: Collection[str], variable: str) -> str:
    """A shell allows no `-` in a variable, so `_` stands for it in a name that the file has."""
    alike = sorted(other for other in in_file if other.replace("-", "_") == name)
    if name in in_file or not alike:
        return name
    if len(alike) > 1:
        raise UsageError(f"{variable} could be for {' or '.join(alike)}; rename one")
    return alike[0]


def _from_file(text: str, path: Path) -> _Source:
    top = _settings_in(_parse_toml(text, path), str(path))
    tables = top.pop("streams", Given({}, "")).value
    for name, (value, _) in top.items():
        if isinstance(value, dict) and name not in CliSettings.declared():
            raise UsageError(
                f"unknown setting [{name}] in {path}: the only sections are [streams.NAME]"
            )
    _refuse_outside_stream(top)
    refuse_unknown(top, CliSettings.declared(), str(path))
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise UsageError(f"in {path}, begin each stream's settings with a line [streams.NAME]")

    streams: dict[str, dict[str, Given]] = {}
    for typed, table in tables.items():
        name = _stream_name(typed, str(path))
        place = f"[streams.{name}] of {path}"
        if name in streams:
            raise UsageError(f"{place} is there twice, in different letter case")
        streams[name] = _settings_in(table, place)
        _refuse_unknown_in_stream(streams[name], place)
    return _Source(top, streams)


def _settings_in(table: dict[str, Any], place: str) -> dict[str, Given]:
    found: dict[str, Given] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in found:
            raise UsageError(f"{name} is set twice in {place}")
        found[name] = Given(value, f"{name} in {place}")
    return found


def _stream_name(typed: str, place: str) -> str:
    try:
        return str(STREAM.parse(typed))
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None


def _refuse_outside_stream(top: dict[str, Given]) -> None:
    for name in (_OF_A_STREAM - CliSettings.declared().keys()).intersection(top):
        raise UsageError(
            f"{top[name].source} is a stream's setting. It goes under its [streams.NAME], or is "
            f"spelt {_PREFIX}STREAMS__NAME__{name.upper()}"
        )


def _refuse_unknown_in_stream(names: Collection[str], place: str) -> None:
    for name in (CliSettings.declared().keys() - _OF_A_STREAM).intersection(names):
        raise UsageError(
            f"{name} is not a stream's setting, but is in {place}. In a file, it goes above the "
            "first [streams.NAME]"
        )
    refuse_unknown(names, _OF_A_STREAM, place)


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Text needs quotes, as in "512MiB" or "off".'
        ) from None
