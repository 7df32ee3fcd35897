"""Reads settings from their three sources: a flag beats the environment, which beats the file."""

import difflib
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from click import UsageError
from pydantic import ValidationError

from reservoir.cli.kit.environment import without_links
from reservoir.cli.settings import Settings

MAX_CONFIG_BYTES = 1024 * 1024
_PREFIX = "RESERVOIR_"


def flag_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def variable_name(setting: str) -> str:
    return f"{_PREFIX}{setting.upper()}"


def load_settings(flags: dict[str, Any], config: Path | None) -> Settings:
    environment = _read_environment()
    if (named := environment.pop("config", None)) and config is None:
        config = Path(named)
    file = _read_file(config) if config else {}
    try:
        return Settings(**{**file, **environment, **flags})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    setting = str(problem["loc"][0])
    if setting in flags:
        source = flag_name(setting)
    elif setting in environment:
        source = variable_name(setting)
    else:
        source = f"{setting} in {config}"
    raise UsageError(f"{source}: {problem['msg'].removeprefix('Value error, ')}")


def _read_environment() -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, value in sorted(without_links(os.environ).items()):
        if name.upper().startswith(_PREFIX):
            setting = name[len(_PREFIX) :].lower()
            if settings.setdefault(setting, value) != value:
                raise UsageError(f"{name.upper()} is set twice, in different letter case")
    _refuse_unknown(sorted(settings.keys() - {"config"}), "the environment", variable_name)
    return settings


def _read_file(path: Path) -> dict[str, Any]:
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

    settings: dict[str, Any] = {}
    for key, value in table.items():
        setting = key.lower().replace("-", "_")
        if setting in settings:
            raise UsageError(f"{setting} is set twice in {path}")
        if isinstance(value, dict) and setting not in Settings.model_fields:
            raise UsageError(f"unknown setting [{key}] in {path}: settings go in no section")
        settings[setting] = value
    _refuse_unknown(settings, str(path), str)
    return settings


def _refuse_unknown(given: Iterable[str], source: str, spell: Callable[[str], str]) -> None:
    for setting in given:
        if setting not in Settings.model_fields:
            close = difflib.get_close_matches(setting, Settings.model_fields, n=1)
            hint = f"; did you mean {spell(close[0])}?" if close else ""
            raise UsageError(f"unknown setting {spell(setting)} in {source}{hint}")
