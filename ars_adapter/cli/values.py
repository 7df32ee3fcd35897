"""Counts, sizes and durations, as people type them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from fractions import Fraction

import click


class Off(Enum):
    """Not None, which is a flag that was left out."""

    OFF = "off"


OFF = Off.OFF

_AMOUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *([a-z]*)")


@dataclass
class Amount(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    """A number above zero, with one of some units."""

    name: str
    example: str
    units: Mapping[str, int | Fraction]
    is_whole: bool = True
    may_be_off: bool = False

    def or_off(self) -> "Amount":
        return replace(self, name=f"{self.name}|off", may_be_off=True)

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float | Off:
        text = str(value).strip().lower().replace("_", "")
        if text == OFF.value and self.may_be_off:
            return OFF
        if (typed := _AMOUNT.fullmatch(text)) and typed[2] in self.units:
            amount = Fraction(typed[1]) * self.units[typed[2]]
            # 1.1KiB may lose part of a byte, but a bare 1.500 may mean fifteen hundred.
            if self.is_whole and amount >= 1 and (typed[2] or "." not in typed[1]):
                return int(amount)
            if not self.is_whole and amount:
                return float(amount)
        raise click.BadParameter(f"expected a value above zero, such as {self.example}", ctx, param)


_BYTES = {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS: dict[str, int | Fraction]
_SECONDS = {"": 1, "ms": Fraction(1, 1000), "s": 1, "m": 60, "h": 3600, "d": 86400}

COUNT = Amount("n", "1000", {"": 1})
SIZE = Amount("size", "512MiB, 1GB or 1000", {"": 1, "b": 1, **_BYTES})
DURATION = Amount("time", "500ms, 30s, 5m, 4h or 7d", _SECONDS, is_whole=False)
