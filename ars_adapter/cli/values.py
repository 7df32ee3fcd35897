"""Counts, sizes and durations, as people type them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import click

_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([a-z]*)")


class Amount(click.ParamType):
    """A number above zero, with one of some units."""

    def __init__(self, name: str, example: str, units: Mapping[str, float], kind: type) -> None:
        self.name = name
        self._example = example
        self._units = units
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        typed = _AMOUNT.fullmatch(str(value).strip().lower().replace("_", ""))
        if typed and typed[2] in self._units:
            amount = self._kind(Decimal(typed[1]) * Decimal(str(self._units[typed[2]])))
            if 0 < amount < 1e12:
                return amount
        self.fail(f"expected a value above zero, such as {self._example}", param, ctx)


_BYTES = {"": 1, "b": 1}
for _power, _letter in enumerate("kmg", 1):
    _BYTES |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}

COUNT = Amount("n", "1000", {"": 1}, int)
SIZE = Amount("size", "512MiB, 1GB or 1000", _BYTES, int)
DURATION = Amount(
    "time", "500ms, 30s, 5m, 4h or 7d", {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}, float
)
