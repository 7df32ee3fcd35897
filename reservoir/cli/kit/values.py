"""The kinds of value that a setting takes, as people type them.

No message here repeats the value: a secret put under the wrong name must not reach a log.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ByteSize, GetCoreSchemaHandler, TypeAdapter
from pydantic_core import core_schema

from reservoir.cli.kit.terminal import duration_text, size_text

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = rf"({_NUMBER}) *(ms|[smhd]) *"


@dataclass(frozen=True)
class Kind:
    """How one kind of value is read, and how `--help` shows it."""

    metavar: str
    expected: str
    # Takes text, or a list if `repeats`; raises ValueError.
    read: Callable[[Any], Any]
    show: Callable[[Any], str] = str
    repeats: bool = False
    # Which of TOML's bare values are read as if they had been typed. As text, `false` would be
    # the token "False", and 1.10 the secret "1.1".
    bare: tuple[type, ...] = (int,)

    def or_off(self) -> "Kind":
        return replace(
            self,
            metavar=f"{self.metavar}|off",
            expected=f"{self.expected}, or off",
            read=lambda text: None if text.lower() == "off" else self.read(text),
            show=lambda value: "off" if value is None else self.show(value),
        )

    def parse(self, value: object) -> Any:
        with suppress(ValueError):
            if self.repeats:
                return self.read(value)
            if type(value) in (str, *self.bare):
                return self.read(str(value).strip())
        raise ValueError(f"expected {self.expected}")

    def __get_pydantic_core_schema__(self, _: Any, __: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_plain_validator_function(self.parse)


def _matching(pattern: str, text: str) -> str:
    if not re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL):
        raise ValueError
    return text


def _count(text: str) -> int:
    return int(_matching("[0-9_]+", text))


def _number(text: str) -> float:
    return float(_matching(_NUMBER, text))


def _port(text: str) -> int:
    if (port := _count(text)) > 65535:
        raise ValueError
    return port


def _size(text: str) -> int:
    # ByteSize alone ignores what it cannot match, and so reads "1,5GB" as one byte.
    _matching(rf"[0-9_]+ *b?|{_NUMBER} *[kmgtp](i?b)?", text)
    size = int(TypeAdapter(ByteSize).validate_python(text.replace("_", "")))
    if not size and re.search("[1-9]", text):
        raise ValueError  # Rounded down to zero, a quota would pause ingress.
    return size


def _duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = re.findall(_DURATION_PART, _matching(f"({_DURATION_PART})+", text).lower())
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _text(text: str) -> str:
    return _matching(".+", text)


def _secret(text: str) -> str:
    """`off` disables other settings. Here it would be a token that anyone could guess."""
    if text.lower() == "off":
        raise ValueError
    return _text(text)


def _items(value: object, separator: str) -> list[str]:
    """A repeated flag or a TOML array, or one string of them all."""
    given = value if isinstance(value, list | tuple) else [value]
    if not all(type(each) in (str, int) for each in given):
        raise ValueError
    parts = (part.strip() for each in given for part in str(each).split(separator))
    return [part for part in parts if part]


def _headers(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        if not all(type(text) in (str, int) for text in value.values()):
            raise ValueError
        value = [f"{name}: {text}" for name, text in value.items()]
    pairs = [_matching(r"[^:\s]+:.*", line).split(":", 1) for line in _items(value, "\n")]
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise ValueError
    return {name: text.strip() for name, text in pairs}


def _choice(*words: str) -> Kind:
    pattern = "|".join(words)
    return Kind(pattern, " or ".join(words), lambda text: _matching(pattern, text).lower())


def _joined(values: Any) -> str:
    return ",".join(map(str, sorted(values)))


COUNT = Kind("N", "a whole number such as 1000", _count)
NUMBER = Kind("NUMBER", "a number such as 0.8", _number, bare=(int, float))
SIZE = Kind("SIZE", "a size such as 512MiB, 1GB or 1000", _size, size_text)
DURATION = Kind(
    "TIME",
    "a duration such as 500ms, 30s, 5m, 4h or 7d",
    _duration,
    duration_text,
    bare=(int, float),
)
TEXT = Kind("TEXT", "text that is not empty", _text)
SWITCH = Kind(
    "", "true or false", lambda text: TypeAdapter(bool).validate_python(text), bare=(int, bool)
)

Count = Annotated[int, COUNT]
CountOrOff = Annotated[int | None, COUNT.or_off()]
Number = Annotated[float, NUMBER]
NumberOrOff = Annotated[float | None, NUMBER.or_off()]
Size = Annotated[int, SIZE]
SizeOrOff = Annotated[int | None, SIZE.or_off()]
Duration = Annotated[float, DURATION]
DurationOrOff = Annotated[float | None, DURATION.or_off()]
Switch = Annotated[bool, SWITCH]
Port = Annotated[int, Kind("PORT", "a port from 0 to 65535", _port)]
Name = Annotated[str, Kind("NAME", "a name", _text)]
Url = Annotated[str | None, Kind("URL", "a URL", _text).or_off()]
# Empty is refused: an unset shell variable must not switch protection off.
Secret = Annotated[str, Kind("SECRET", "text that is neither empty nor off", _secret)]
File = Annotated[Path | None, Kind("PATH", "a path", lambda text: Path(_text(text)).expanduser())]
Durability = Annotated[Literal["full", "process"], _choice("full", "process")]
Posture = Annotated[Literal["allow", "refuse"], _choice("allow", "refuse")]
Names = Annotated[
    tuple[str, ...],
    Kind("NAME,...", "a list of names", lambda value: tuple(_items(value, ",")), _joined, True),
]
Statuses = Annotated[
    frozenset[int],
    Kind(
        "STATUS,...",
        "a list of HTTP statuses",
        lambda value: frozenset(map(_count, _items(value, ","))),
        _joined,
        True,
    ),
]
Headers = Annotated[
    dict[str, str],
    Kind("'NAME: VALUE'", "headers as 'Name: value', each name once", _headers, repeats=True),
]
