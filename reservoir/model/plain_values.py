"""Turns records, times, UUIDs, decimals and enums into what JSON has, or says why it cannot.

The forms are those that msgspec and pydantic read. Neither is trusted to write them, since both
turn NaN into null, round an offset to the minute and merge keys, without a word.
"""

import math
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import repeat
from typing import Any
from uuid import UUID

from msgspec import UNSET, Struct, to_builtins

from reservoir.model import exact_json

_MASK = "**********"  # what pydantic writes for a secret
_SECRET = "is a secret, which would be stored as asterisks; leave it out, or pass its value"


class Unstorable(ValueError):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"`{where}` {problem}")


def plain(value: Any, where: str = "$", in_record: bool = False) -> Any:
    """Bytes and sets need a record around them, whose fields say how to read them back."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return _object(value.items(), where, in_record)
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{at}]", in_record) for at, item in enumerate(value)]
    _refuse_if_inexact(value, where)
    match value:
        case float():
            return value
        case Enum():
            return plain(value.value, where, in_record)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return to_builtins(value)
        case UUID() | Decimal():
            return str(value)
        case Struct():
            return _struct(value, where)
        case bytes() | bytearray() if in_record:
            return b64encode(value).decode()
        case set() | frozenset() if in_record:
            # A set's own order differs between processes, and a key needs the same body each time.
            return sorted(plain(list(value), where, in_record), key=exact_json.encode)
        case bytes() | bytearray():
            raise Unstorable(where, "is bytes, which JSON lacks; append them alone, or as text")
        case set() | frozenset():
            raise Unstorable(where, "is a set, which JSON lacks; make it a list")
    if _is_secret(value):
        raise Unstorable(where, _SECRET)
    if is_pydantic(type(value)):
        return _model(value, where)
    if is_dataclass(type(value)):
        return _object(_set_fields(value), where, True)
    raise Unstorable(where, f"is of type {type(value).__name__}, which has no JSON form")


def _refuse_if_inexact(value: object, where: str) -> None:
    match value:
        case float() if not math.isfinite(value):
            raise Unstorable(where, f"is {value}, which JSON lacks")
        case Decimal() if not value.is_finite():
            raise Unstorable(where, f"is {value}, which JSON lacks")
        case datetime() | time() if value.tzinfo:
            offset = value.utcoffset()
            if offset is None or offset % timedelta(minutes=1):
                raise Unstorable(where, "has no offset in whole minutes; convert it to UTC")


def _object(members: Iterable[tuple[Any, Any]], where: str, in_record: bool) -> dict[str, Any]:
    result = {}
    for key, member in members:
        name = plain(key, f"{where}.<key>")
        if isinstance(name, list | dict):
            raise Unstorable(where, f"has a key of type {type(key).__name__}, which is not text")
        name = name if isinstance(name, str) else exact_json.encode(name).decode()
        if name in result:
            raise Unstorable(where, f"has two keys that JSON would write as {name!r:.40}")
        result[name] = plain(member, f"{where}.{name[:40]}", in_record)
    return result


def _set_fields(record: Any) -> list[tuple[str, Any]]:
    members = ((field.name, getattr(record, field.name, UNSET)) for field in fields(record))
    return [(name, member) for name, member in members if member is not UNSET]


def _struct(struct: Any, where: str) -> Any:
    config, names = struct.__struct_config__, struct.__struct_fields__
    tag = [] if config.tag is None else [(config.tag_field, config.tag)]
    values = [getattr(struct, name) for name in names]
    if config.array_like:
        return plain([value for _, value in tag] + values, where, True)
    members = dict(zip(struct.__struct_encode_fields__, values, strict=True))
    if config.omit_defaults:
        for name, default in zip([*members][::-1], struct.__struct_defaults__[::-1], strict=False):
            factory = getattr(default, "factory", None)
            is_empty = factory in (list, set, dict) and members[name] == factory()
            if is_empty or members[name] is default:
                del members[name]
    return _object(tag + [item for item in members.items() if item[1] is not UNSET], where, True)


def is_pydantic(kind: object) -> bool:
    """A pydantic model, or one of pydantic's own dataclasses."""
    return isinstance(kind, type) and hasattr(kind, "__pydantic_serializer__")


def _is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def _model(model: Any, where: str) -> Any:
    """Only pydantic knows a model's serializers, so it writes, and what it wrote is checked."""
    try:
        write = model.__pydantic_serializer__.to_python
        dump = write(model, mode="json", by_alias=True, round_trip=True)
    except Exception as error:  # a serializer may raise anything
        raise Unstorable(where, f"was refused by pydantic: {error}") from None
    _Review(dump).check(model, dump, where)
    return dump


class _Review:
    """Walks a pydantic model beside its dump. It refuses a loss, and mends order and aliases."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole
        self._records: list[type] = []  # those that the walk is inside

    def check(self, value: Any, dump: Any, where: str) -> None:
        """`dump` is None below a serializer that changed the shape."""
        if dump == _MASK and value not in (_MASK, _MASK.encode()):
            raise Unstorable(where, _SECRET)
        if value is None or isinstance(value, str | int):
            return
        _refuse_if_inexact(value, where)
        if _is_secret(value):
            whole = exact_json.encode(self._whole).decode()
            if str(value) and (dump == str(value) or (dump is None and _MASK in whole)):
                raise Unstorable(where, _SECRET)
        elif isinstance(value, bytes | bytearray):
            if not _reads_its_bytes(self._records):
                raise Unstorable(where, "needs val_json_bytes to match ser_json_bytes")
        elif isinstance(value, Enum):
            self.check(value.value, dump, where)
        elif getattr(type(value), "__pydantic_root_model__", False):
            self._records.append(type(value))
            self.check(value.root, dump, where)
            self._records.pop()
        elif is_pydantic(type(value)) or is_dataclass(type(value)):
            if isinstance(dump, dict):
                _refuse_if_narrowed(value, dump, where)
            self._records.append(type(value))
            self._record(value, dump if isinstance(dump, dict) else {}, where)
            self._records.pop()
        elif isinstance(value, Mapping):
            self._mapping(value, dump, where)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            is_alike = isinstance(dump, list) and len(dump) == len(value)
            for at, pair in enumerate(zip(value, dump if is_alike else repeat(None), strict=False)):
                self.check(*pair, f"{where}[{at}]")
            if is_alike and isinstance(value, set | frozenset):
                dump.sort(key=exact_json.encode)
        elif isinstance(value, Iterator):
            raise Unstorable(where, "is an iterator, which a retry would find empty; use a list")

    def _mapping(self, value: Mapping[Any, Any], dump: Any, where: str) -> None:
        is_alike = isinstance(dump, dict) and len(dump) == len(value)
        if isinstance(dump, dict) and len(dump) < len(value) and set(map(type, value)) != {str}:
            raise Unstorable(where, "has two keys that JSON would write alike")
        dumped = dump.items() if is_alike else repeat((None, None))
        for (key, member), (name, member_dump) in zip(value.items(), dumped, strict=False):
            if name is not None and (
                key is None or ("\ufffd" in name and "\ufffd" not in str(key))
            ):
                raise Unstorable(where, f"has the key {key!a:.40}, which pydantic would change")
            self.check(key, name, f"{where}.<key>")
            self.check(member, member_dump, f"{where}.{key!s:.40}")

    def _record(self, record: Any, dump: dict[str, Any], where: str) -> None:
        kind = type(record)
        names = _written_names(kind)
        for name, member in (getattr(record, "__pydantic_extra__", None) or {}).items():
            self.check(member, dump.get(name), f"{where}.{name:.40}")
        for name, written in names.items():
            self.check(getattr(record, name, None), dump.get(written), f"{where}.{name}")
        # An alias that is only for writing could not be read back. The field's name can.
        renamed = {}  # all at once, since one field's alias may be another's name
        for name, field in getattr(kind, "__pydantic_fields__", {}).items():
            read = getattr(field.validation_alias, "choices", [field.validation_alias])
            written = names.get(name, name)
            if written in dump and written not in (name, *read):
                renamed[name] = dump.pop(written)
        if clash := renamed.keys() & dump.keys():
            raise Unstorable(where, f"has two fields that would be read as {min(clash)!r:.40}")
        dump.update(renamed)


def _refuse_if_narrowed(record: Any, dump: dict[str, Any], where: str) -> None:
    """pydantic writes the fields of the declared class, though the value be of a subclass."""
    kind = type(record)
    own = {*_written_names(kind).values(), *(getattr(record, "__pydantic_extra__", None) or ())}
    for base in kind.__mro__[1:]:
        if dump.keys() == set(_written_names(base).values()) < own:
            lost = min(own - dump.keys())
            problem = f"is declared as {base.__name__}, so its {lost!r:.40} would be lost"
            raise Unstorable(where, f"{problem}; declare it as {kind.__name__}")


def _written_names(kind: type) -> dict[str, str]:
    """The key that pydantic writes for each field that is not excluded."""
    if declared := getattr(kind, "__pydantic_fields__", None):
        return {
            name: f.serialization_alias or name for name, f in declared.items() if not f.exclude
        }
    return {field.name: field.name for field in fields(kind)} if is_dataclass(kind) else {}


def _reads_its_bytes(records: list[type]) -> bool:
    """The innermost of pydantic's own classes decides."""
    kind = next(filter(is_pydantic, reversed(records)))
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    return bool(config.get("ser_json_bytes", "utf8") == config.get("val_json_bytes", "utf8"))
