"""Parsing, checking and encoding the JSON that callers give, so that none of it is lost."""

import json
from collections import Counter
from typing import Any

from reservoir import InvalidRequest
from reservoir.model.json_text import with_whole_characters

MAX_DEPTH = 100

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def parse_json(data: bytes, subject: str) -> Any:
    """Parse `data`. An error calls it `subject`, and says what is wrong and where."""
    # `json` also reads UTF-16, whose bytes could look like an escape by chance.
    if json.detect_encoding(data).startswith("utf-8"):
        data = with_whole_characters(data)
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{subject} is not UTF-8, at byte {error.start}") from None
    except RecursionError:
        raise InvalidRequest(f"{subject} is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"{subject} is not valid JSON: {error}") from None


def check_value(field: str, value: Any) -> None:
    """Refuse what JSON in UTF-8 could not give back as it was given."""
    try:
        text = value if isinstance(value, str) else to_json(value)
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{field}: holds a lone surrogate, which is not text") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field}: is not a JSON value ({error})") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        objects = [item for item in level if isinstance(item, dict)]
        arrays = [item for item in level if isinstance(item, list | tuple)]
        if not objects and not arrays:
            return
        if not all(isinstance(key, str) for item in objects for key in item):
            raise InvalidRequest(f"{field}: the keys of an object must be strings")
        level = [inner for item in objects for inner in item.values()]
        level += [inner for item in arrays for inner in item]
    raise InvalidRequest(f"{field}: is nested more than {MAX_DEPTH} levels deep")


def quoted(text: object) -> str:
    """Make a caller's text short and safe enough to put in a message."""
    return ascii(text[:80]) if isinstance(text, str) else f"<{type(text).__name__}>"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict would keep the last of two values for a name, and lose the other without a word."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"one object has {quoted(name)} twice")
    return members
