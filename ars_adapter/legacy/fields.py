"""Reading one old record, whose schema is not published.

A field is found however its name is spelled (`item_id`, `itemId`). Whatever no column takes,
because it is unknown or of another type, is left over, and is kept as the row's `extra`.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from ars_adapter.model.arguments import MAX_LABEL_CHARACTERS, Label
from ars_adapter.model.json_values import check_value, quoted
from reservoir import InvalidRequest

IMPORTER = "ars-import-legacy"

# As seconds this is in the year 5138, and as milliseconds in 1973.
_FIRST_MILLISECONDS = 10**11
_LAST_MILLISECONDS = 10**14
_LEADING_ZEROS = re.compile(r"^0+(?=\d)")


def plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


class Fields:
    def __init__(self, where: str, value: Any, map_key: str | None = None) -> None:
        self.where = where
        if not isinstance(value, dict):
            raise self.error("must be a JSON object")
        self.left: dict[str, Any] = dict(value)
        self._map_key = map_key
        self._understood = {"legacy_key"}  # these are left over only to keep the original
        self._spellings = {plain(name): name for name in reversed(value)}

    def error(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self.where}: {problem}")

    def find(self, names: str) -> str | None:
        """The record's own spelling of the first of these names that has a value."""
        for name in names.split():
            spelled = name if name in self.left else self._spellings.get(plain(name))
            if spelled is not None and spelled in self.left:
                if self.left[spelled] is not None:
                    return spelled
                del self.left[spelled]  # A null says no more than the empty column will.
        return None

    def take(self, names: str, kind: Any = Any) -> Any:
        """The field's value, or None if it is absent or does not fit the kind."""
        name = self.find(names)
        return self.left.pop(name) if name and fits(self.left[name], kind) else None

    def number(self, names: str, kind: Any) -> Any:
        """Like `take`, but the number may be written as text."""
        if (name := self.find(names)) is None:
            return None
        value = self.left[name]
        try:
            if isinstance(value, str):
                value = _LEADING_ZEROS.sub("", value.strip())
            number = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            return None
        del self.left[name]
        return number

    def reference(self, names: str) -> str | None:
        """An id. A map's keys are text, so the number 7 and "7" are the same one."""
        value = self.take(names, Label | int)
        return None if value is None else str(value)

    def id(self, names: str) -> str:
        """The record's own id, or else its key in the map."""
        id = self.reference(names)
        if id is None and not self.find(names) and fits(self._map_key, Label):
            id = self._map_key
        if id is None:
            raise self.error(
                f"needs {names.split()[0]!r}: one line of 1 to {MAX_LABEL_CHARACTERS} characters"
            )
        if self._map_key not in (None, id):
            self.left.setdefault("legacy_key", self._map_key)
        return id

    def time_ms(self, names: str) -> int | None:
        """A wrong time would choose the wrong lease, so one that cannot be read is an error."""
        if (name := self.find(names)) is None:
            return None
        value = self.left.pop(name)
        try:
            return _milliseconds(value)
        except (ValueError, OverflowError):
            raise self.error(
                f"{name} is {quoted(str(value))}, but a time must be ISO 8601, "
                "or Unix seconds or milliseconds"
            ) from None

    def word(self, names: str, meanings: Mapping[str, str]) -> str | None:
        """Translate a value by `meanings`. If that changes it, `extra` keeps the original."""
        name = self.find(names)
        if name is None:
            return None
        self._understood.add(name)
        if not isinstance(given := self.left[name], str):
            return None
        if (meaning := meanings.get(plain(given))) == given:
            del self.left[name]
        return meaning

    def unread(self) -> list[str]:
        """The names of the fields that hold something, and that nothing has made use of."""
        empty: tuple[Any, ...] = (None, "", [], {})
        held = (name for name, value in self.left.items() if value not in empty)
        return [name for name in held if name not in self._understood]

    def rest(self) -> dict[str, Any]:
        """The row's `provenance` and `extra`. Take every other field first."""
        provenance = self.take("provenance", dict[str, Any]) or {}
        if "actor" not in provenance:
            provenance = {"actor": self.take("actor", Label) or IMPORTER, **provenance}
        return {"provenance": provenance, "extra": self.left or None}


def records(where: str, collection: Any, *, text_is: str | None = None) -> Iterator[Fields]:
    """The records of a map or an array. `text_is` names the field that bare text stands for."""
    pairs: list[tuple[str, str | None, Any]]
    if isinstance(collection, dict):
        pairs = [(f"{where}[{quoted(key)}]", key, value) for key, value in collection.items()]
    elif isinstance(collection, list | None):
        pairs = [(f"{where}[{at}]", None, value) for at, value in enumerate(collection or [])]
    else:
        raise InvalidRequest(f"{where}: must be a map by id, or an array")
    for place, key, value in pairs:
        check_value(place, [key, value])
        yield Fields(place, {text_is: value} if text_is and isinstance(value, str) else value, key)


def _milliseconds(value: Any) -> int:
    if isinstance(value, str):
        value = value.strip()
    if isinstance(value, str) and value.isdecimal() and len(value) > len("YYYYMMDD"):
        value = int(value)
    if isinstance(value, str):
        moment = datetime.fromisoformat(value)
        found = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000
    elif type(value) in (int, float):
        found = value if value >= _FIRST_MILLISECONDS else value * 1000
    else:
        raise ValueError
    if not 0 <= found < _LAST_MILLISECONDS:
        raise ValueError
    return round(found)
