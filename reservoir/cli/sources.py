"""Reads settings from their three sources: a flag beats the environment, which beats the file.

click's `envvar` and `default_map` could merge the sources, but click takes an empty variable for
an unset one, and never sees a misspelt name. Either would leave a server without its token.
"""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click import UsageError

from reservoir.cli.kit.environment import read_environment, refuse_unknown
from reservoir.cli.kit.flags import SettingsCommand
from reservoir.cli.kit.sections import Given, Section
from reservoir.cli.settings import CliSettings, FileSection

MAX_CONFIG_BYTES = 1024 * 1024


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
    environment = read_environment("RESERVOIR_", [*CliSettings.declared(), "config"])
    if (named := environment.pop("config", None)) and named.value and config is None:
        config = Path(str(named.value))
    return CliSettings((_read_file(config) if config else {}) | environment | flags)


def _read_file(path: Path) -> dict[str, Given]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is too large to be a settings file")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Text needs quotes, as in "512MiB" or "off".'
        ) from None

    known = CliSettings.declared()
    found: dict[str, Given] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in found:
            raise UsageError(f"{name} is set twice in {path}")
        if isinstance(value, dict) and name not in known:
            raise UsageError(f"unknown setting [{key}] in {path}: settings go in no section")
        found[name] = Given(value, f"{name} in {path}")
    refuse_unknown(found, known, str(path))
    return found
