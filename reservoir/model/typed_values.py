"""Reads JSON as a given type. msgspec does it, and hands each pydantic model to its validator."""

from typing import Any

import msgspec

from reservoir.model import exact_json
from reservoir.model.errors import BodyMismatch, InvalidRequest
from reservoir.model.plain_values import is_pydantic

_PROBLEMS_NAMED = 5


def decode(body: bytes, kind: Any, what: str) -> Any:
    try:
        return _validated(kind, body) if is_pydantic(kind) else _decoded(body, kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BodyMismatch(f"{what} does not fit the type: {error}") from None
    except (TypeError, NameError) as error:
        raise InvalidRequest(f"JSON cannot be read as this type: {error}") from error


def _decoded(body: bytes, kind: Any) -> Any:
    try:
        # Straight from the text, so that a number read as a Decimal keeps its digits.
        return msgspec.json.decode(body, type=kind, dec_hook=_custom)
    except msgspec.DecodeError as error:
        is_misfit = isinstance(error, msgspec.ValidationError)
        if is_misfit and not str(error).startswith("Integer value out of range"):
            raise
    # Only Python's parser takes huge integers, half of a surrogate pair, or a byte order mark.
    return msgspec.convert(exact_json.decode(body), kind, str_keys=True, dec_hook=_custom)


def _custom(kind: type, value: Any) -> Any:
    # msgspec refuses a result that is not of the kind.
    return _validated(kind, exact_json.encode(value)) if is_pydantic(kind) else value


def _validated(kind: Any, body: bytes) -> Any:
    validator = kind.__pydantic_validator__
    try:
        try:
            # As JSON, since a strict model takes text for a time or a UUID only then.
            return validator.validate_json(body, by_alias=True, by_name=True)
        except ValueError as error:
            if _problems(error)[0]["type"] != "json_invalid":
                raise
        return validator.validate_python(exact_json.decode(body), by_alias=True, by_name=True)
    except ValueError as error:
        # pydantic's own message quotes the body, which should not reach a log this way.
        named = (
            f"{'.'.join(map(str, problem['loc'])) or kind.__name__}: {problem['msg']}"
            for problem in _problems(error)[:_PROBLEMS_NAMED]
        )
        raise ValueError("; ".join(named)) from None


def _problems(error: ValueError) -> Any:
    if not hasattr(error, "errors"):
        raise error
    return error.errors()
