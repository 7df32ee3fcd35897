"""The types of value that a setting takes, read as people type them.

No message here repeats the value: a secret put under the wrong name must not reach a log.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from reservoir.model.errors import InvalidRequest

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_DURATION_PART = rf"({_NUMBER}) *(ms|[smhd]) *"
# Amounts are decimals, because with floats 1.005KB would come to 1004 bytes.
_SECONDS: dict[str, int | Decimal] = {
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86400,
}
_BYTES = {"B": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("KMGTP", 1)
    for suffix, base in (("B", 1000), ("iB", 1024))
}


@dataclass(frozen=True)
class ValueType:
    """How one type of value is read, and how `--help` shows it."""

    metavar: str
    expected: str
    # Takes text, or a list if `repeats` is set. Raises ValueError for a wrong value.
    read: Callable[[Any], Any]
    show: Callable[[Any], str] = str
    repeats: bool = False
    strips: bool = True
    # What the library's keyword for such a value ends in.
    keyword_suffix: str = ""
    # The unquoted TOML values that are read as if they had been typed. The others are refused,
    # or `false` would become the token "False", and 1.10 the secret "1.1".
    unquoted: tuple[type, ...] = (int,)

    def or_off(self) -> "ValueType":
        return replace(
            self,
            metavar=f"{self.metavar}|off",
            expected=f"{self.expected}, or off",
            read=lambda text: None if text.lower() == "off" else self.read(text),
            show=lambda value: "off" if value is None else self.show(value),
        )

    def above_zero(self) -> "ValueType":
        return replace(
            self,
            expected=f"{self.expected}, above zero",
            read=lambda text: _checked(amount := self.read(text), amount > 0),
        )

    def parse(self, value: object) -> Any:
        try:
            if self.repeats:
                return self.read(value)
            text = _as_typed(value, self.unquoted)
            return self.read(text.strip() if self.strips else text)
        except InvalidRequest as error:
            # The library made this check, and its message is more exact than `expected`.
            raise ValueError(error.detail) from None
        except (ValueError, OverflowError, click.BadParameter):
            raise ValueError(f"expected {self.expected}") from None


def _checked(value: Any, is_valid: bool) -> Any:
    if not is_valid:
        raise ValueError
    return value


def _as_typed(value: object, unquoted: tuple[type, ...] = (int,)) -> str:
    return str(_checked(value, type(value) in (str, *unquoted)))


def _match(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL):
        return match
    raise ValueError


def _amount(text: str) -> str:
    """Letter case and underscores, as in 1_000_000, make no difference to an amount."""
    return text.lower().replace("_", "").strip()


def _count(text: str) -> int:
    return int(_match("[0-9]+", _amount(text))[0])


def _size(text: str) -> int:
    if re.fullmatch("[0-9]+", text := _amount(text)):
        return int(text)
    # A fraction needs a unit, because a bare 1.500 may mean fifteen hundred.
    number, unit = _match(rf"({_NUMBER}) *(b|[kmgtp](?:i?b)?)", text).groups()
    units = {name.lower(): size for name, size in _BYTES.items()}
    size = Decimal(number) * units[unit.removesuffix("b") + "b"]
    # Part of a byte would round down to zero, and a quota of zero pauses ingress.
    return int(_checked(size, not 0 < size < 1))


def _duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text := _amount(text)):
        return float(text)
    parts = re.findall(_DURATION_PART, _match(f"({_DURATION_PART})+", text)[0])
    return float(sum(Decimal(number) * _SECONDS[unit] for number, unit in parts))


def _moment(text: str) -> datetime | timedelta | float:
    """Nobody means over thirty years ago, so a number that large is Unix time."""
    if re.match("[0-9]{4}-", text):
        return datetime.fromisoformat(text.upper())
    seconds = _duration(text.lower().removesuffix("ago"))
    return seconds if seconds >= 1e9 and re.fullmatch(_NUMBER, text) else timedelta(0, seconds)


def _exactly(amount: float, units: Mapping[str, int | Decimal], space: str = "") -> str:
    """The amount in the largest unit that divides it, so that it reads back as the same value."""
    exact = Decimal(str(amount))
    whole = (unit for unit in units if exact % units[unit] == 0)
    unit = max(whole, key=lambda unit: units[unit], default=next(iter(units)))
    return f"{(exact / units[unit]).normalize():f}{space}{unit}"


def _text(text: str) -> str:
    return _match(".+", text)[0]


def _items(value: object, separator: str) -> list[str]:
    """The items of a repeated flag, of a TOML array, or of one string with separators."""
    given = value if isinstance(value, list | tuple) else [value]
    parts = (part.strip() for each in given for part in _as_typed(each).split(separator))
    return [part for part in parts if part]


def _headers(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        value = [f"{name}: {_as_typed(text)}" for name, text in value.items()]
    pairs = [_match(r"([^:\s]+):(.*)", line).groups() for line in _items(value, "\n")]
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise ValueError
    return {name: text.strip() for name, text in pairs}


def _secrets(value: object) -> tuple[str, ...]:
    """Never split at commas, which a secret may hold. Text that spells a list is a mistake."""
    items = [SECRET.parse(item) for item in _items(value, "\n")]
    return tuple(_checked(items, bool(items) and not items[0].startswith(('["', "['"))))


def _rotating(value: object) -> tuple[str, ...]:
    """Text is one secret, whatever is in it. Only a list, or a repeated flag, gives several."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(map(SECRET.parse, _checked(items, bool(items))))


def choice(*words: str) -> ValueType:
    pattern = "|".join(words)
    return ValueType(pattern, " or ".join(words), lambda text: _match(pattern, text)[0].lower())


COUNT = ValueType("N", "a whole number such as 1000", _count)
NUMBER = ValueType(
    "NUMBER",
    "a number such as 0.8",
    lambda text: float(_match(_NUMBER, text)[0]),
    unquoted=(int, float),
)
SIZE = ValueType(
    "SIZE", "a size such as 512MiB, 1GB or 1000", _size, lambda size: _exactly(size, _BYTES, " ")
)
DURATION = ValueType(
    "TIME",
    "a duration such as 500ms, 30s, 5m, 4h or 7d",
    _duration,
    lambda seconds: _exactly(seconds, _SECONDS),
    keyword_suffix="_seconds",
    unquoted=(int, float),
)
MOMENT = ValueType("WHEN", "a time such as 2026-01-31T12:00Z, or how long ago, such as 1h", _moment)
PORT = ValueType("PORT", "a port from 0 to 65535", click.IntRange(0, 65535))
SWITCH = ValueType("", "true or false", lambda text: click.BOOL(_text(text)), unquoted=(int, bool))
TEXT = ValueType("TEXT", "text that is not empty", _text)
NAME = ValueType("NAME", "a name", _text)
URL = ValueType("URL", "a URL", _text)
PATH = ValueType("PATH", "a path", lambda text: Path(_text(text)).expanduser())
# An unset shell variable gives empty text, which must not switch protection off. `off` disables
# other settings, but here it would be a token that anyone could guess.
SECRET = ValueType(
    "SECRET",
    "text that is neither empty nor off",
    lambda text: _checked(text, text.lower() not in ("", "off")),
)
ROTATING_SECRET = replace(SECRET, read=_rotating, repeats=True)
SECRETS = ValueType(
    "SECRET",
    "one or more secrets other than off, as a TOML array or one on each line",
    _secrets,
    repeats=True,
)
VERBATIM = ValueType("TEXT", "text", str, strips=False)
NAMES = ValueType(
    "NAME,...", "a list of names", lambda value: tuple(_items(value, ",")), ",".join, repeats=True
)
STATUSES = ValueType(
    "STATUS,...",
    "a list of HTTP statuses",
    lambda value: frozenset(map(_count, _items(value, ","))),
    lambda statuses: ",".join(map(str, sorted(statuses))),
    repeats=True,
)
HEADERS = ValueType(
    "'NAME: VALUE'", "headers as 'Name: value', each name once", _headers, repeats=True
)
