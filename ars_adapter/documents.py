"""JSON as a caller sent it or saved it."""

import json
from collections import Counter
from typing import Any

from ars_adapter.arguments import quoted
from reservoir import InvalidRequest


def parse_json(data: bytes, subject: str) -> Any:
    """The value, or an error that says what is wrong with `subject`, and where."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{subject} is not UTF-8, at byte {error.start}") from None
    except RecursionError:
        raise InvalidRequest(f"{subject} is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"{subject} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict would keep the last of two values for a name, and lose the other without a word."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"one object has {quoted(name)} twice")
    return members
