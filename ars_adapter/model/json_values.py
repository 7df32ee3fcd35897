"""JSON as a caller sent it or saved it."""

import json
import re
from collections import Counter
from typing import Any

from ars_adapter.model.arguments import quoted
from reservoir import InvalidRequest

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def parse_json(data: bytes, subject: str) -> Any:
    """The value, or an error that says what is wrong with `subject`, and where."""
    try:
        value = json.loads(data, object_pairs_hook=_without_repeats)
        return _with_whole_characters(value) if _SURROGATE_ESCAPE.search(data) else value
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{subject} is not UTF-8, at byte {error.start}") from None
    except RecursionError:
        raise InvalidRequest(f"{subject} is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"{subject} is not valid JSON: {error}") from None


def _with_whole_characters(value: Any) -> Any:
    """A string cut inside an emoji is valid JSON, but records are UTF-8: the half is replaced."""
    text, halves = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
    return json.loads(text, object_pairs_hook=_without_repeats) if halves else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict would keep the last of two values for a name, and lose the other without a word."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"one object has {quoted(name)} twice")
    return members
