"""Reads a body's type, or picks one field out of it. What cannot be read is None."""

from codecs import BOM_UTF8
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from reservoir.model.json_text import with_whole_characters

FORM = "application/x-www-form-urlencoded"
# A form is parsed before its sender is known, so the work must be bounded.
_MAX_FORM_FIELDS = 1000
# No key is longer, even if all escaped. Decoding a long field holds the GIL, and takes much memory.
_MAX_KEY_BYTES = 16 * 1024


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_json(content_type: str) -> bool:
    name = media_type(content_type)
    return name in ("application/json", "text/json") or name.endswith("+json")


def form_fields(body: bytes) -> list[tuple[str, str]] | None:
    try:
        text = body.decode(errors="surrogateescape")
        return parse_qsl(text, True, errors="surrogateescape", max_num_fields=_MAX_FORM_FIELDS)
    except ValueError:
        return None


def field_in(body: bytes, content_type: str, name: str) -> str | None:
    """The text or whole number at a dotted path in JSON, or else a form's field of that name."""
    try:
        value: Any = with_whole_characters(body.removeprefix(BOM_UTF8))
        for step in name.split("."):
            value = _member(step).decode(value).value
        return str(msgspec.json.decode(value, type=str | int))
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return _form_field(body, name) if media_type(content_type) == FORM else None


def _form_field(body: bytes, name: str) -> str | None:
    short = (each for each in body.split(b"&", _MAX_FORM_FIELDS) if len(each) <= _MAX_KEY_BYTES)
    return dict(form_fields(b"&".join(short)) or ()).get(name)


@lru_cache(maxsize=1024)
def _member(name: str) -> msgspec.json.Decoder[Any]:
    """It skips the other members, so a large body builds no objects."""
    shape = msgspec.defstruct("Member", [("value", msgspec.Raw)], rename={"value": name})
    return msgspec.json.Decoder(shape)
