"""JSON in which integers of any size are exact, and NaN is an error instead of null."""

import json
from decimal import Decimal
from typing import Any

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def encode(value: object) -> bytes:
    try:
        text = _encode(value)
    except ValueError:
        text = _with_huge_integers(value)
    # Half of a surrogate pair has no UTF-8. Python's escape for it is also JSON's.
    return text.encode(errors="backslashreplace")


def decode(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return json.loads(body, parse_int=lambda digits: int(Decimal(digits)))


def _with_huge_integers(value: object) -> str:
    """Python will not print an integer past 4,300 digits, but Decimal will."""
    if isinstance(value, dict):
        members = (_encode({name: 0})[1:-2] + _with_huge_integers(value[name]) for name in value)
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_with_huge_integers, value)) + "]"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{Decimal(value):f}"
    return _encode(value)
