"""A tool's arguments, checked against its method's own signature."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired, TypedDict, get_type_hints

import msgspec
from msgspec import Meta

from ars_adapter.model import descriptions
from ars_adapter.model.json_values import check_value, quoted
from reservoir import InvalidRequest

MAX_LABEL_CHARACTERS = 256

# The lookahead is there because Python's "$" also matches before a final newline.
_ONE_LINE = r"^[^\x00-\x1f\x7f]*$(?!\n)"
_ACTOR = {"type": "string", "minLength": 1, "maxLength": MAX_LABEL_CHARACTERS}
_LOCATED = re.compile(r"(.*) - at `\$\.(\w+).*", re.DOTALL)

Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_CHARACTERS, pattern=_ONE_LINE)]
Text = Annotated[str, Meta(min_length=1)]
Cursor = str
PageSize = Annotated[int, Meta(ge=1, le=1000)]
Seq = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | Label
TtlSeconds = Annotated[float, Meta(ge=0.001, le=30 * 86_400)]
WaitSeconds = Annotated[float, Meta(ge=0, le=60)]
Provenance = Annotated[
    dict[str, Any], Meta(extra_json_schema={"required": ["actor"], "properties": {"actor": _ACTOR}})
]


class WriteOptions(TypedDict):
    provenance: Provenance
    idempotency_key: NotRequired[Label | None]


class Signature:
    """A method's keyword arguments. A trailing underscore, as in `class_`, is not in the JSON."""

    def __init__(self, method: Callable[..., Any], *, writes: bool) -> None:
        self._docstring = method.__doc__
        hints = get_type_hints(method, include_extras=True)
        fields: list[Any] = [
            (
                name,
                hints[name],
                msgspec.NODEFAULT if given.default is given.empty else given.default,
            )
            for name, given in inspect.signature(method).parameters.items()
            if given.kind is given.KEYWORD_ONLY
        ]
        if writes:
            fields += [("provenance", Provenance), ("idempotency_key", Label | None, None)]
        self.wire_names: dict[str, str] = {name: name.removesuffix("_") for name, *_ in fields}
        self._struct = msgspec.defstruct(
            "Arguments", fields, kw_only=True, forbid_unknown_fields=True, rename=self.wire_names
        )
        described = msgspec.structs.fields(self._struct)
        self._required = [field.encode_name for field in described if field.required]

    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = msgspec.json.schema(self._struct)["$defs"]["Arguments"]
        del schema["title"]
        for name, text in descriptions.of_arguments(self._docstring).items():
            if name in schema["properties"]:
                schema["properties"][name]["description"] = text
        return schema

    def check(self, arguments: Any) -> dict[str, Any]:
        """Every argument by its Python name, or an error that starts with the field at fault."""
        if not isinstance(arguments, Mapping):
            raise InvalidRequest("arguments: must be a JSON object")
        for name, value in arguments.items():
            if name not in self.wire_names.values():
                known = ", ".join(sorted(self.wire_names.values())) or "none"
                raise InvalidRequest(f"{quoted(name)}: is not an argument; this tool takes {known}")
            if value is not msgspec.UNSET:
                check_value(name, value)
        for name in self._required:
            if arguments.get(name, msgspec.UNSET) is msgspec.UNSET:
                raise InvalidRequest(f"{name}: is required")
        given = {name: value for name, value in arguments.items() if value is not msgspec.UNSET}
        try:
            checked = msgspec.structs.asdict(msgspec.convert(given, self._struct))
        except msgspec.ValidationError as error:
            raise InvalidRequest(self._with_choices(_field_first(str(error)))) from None
        if "provenance" in checked:
            actor = checked["provenance"].get("actor")
            if not isinstance(actor, str) or not 0 < len(actor) <= MAX_LABEL_CHARACTERS:
                raise InvalidRequest(
                    f"provenance.actor: must be a string of 1 to {MAX_LABEL_CHARACTERS} characters"
                )
        return checked

    def _with_choices(self, message: str) -> str:
        field = self.json_schema()["properties"].get(message.partition(":")[0], {})
        choices = [word for kind in field.get("anyOf", [field]) for word in kind.get("enum", ())]
        return f"{message}; it takes {', '.join(choices)}" if choices else message


def _field_first(message: str) -> str:
    if not (located := _LOCATED.fullmatch(message)):
        return message
    problem, field = located.groups()
    if "regex" in problem:
        problem = "must not hold control characters"
    return f"{field}: {problem[0].lower()}{problem[1:200]}"
