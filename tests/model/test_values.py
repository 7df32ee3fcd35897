"""Records, times, UUIDs, decimals and enums are stored exactly, or refused with a reason."""

import json
import pickle
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretBytes, SecretStr

from reservoir import AsyncReservoir, InvalidEvent, InvalidRequest, NewEvent
from reservoir.model import batches
from tests.support.checks import bodies

ID = UUID(int=7)
WHEN = datetime(2026, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=5, minutes=45)))
Colour = Enum("Colour", {"RED": "red"})
Size = StrEnum("Size", {"BIG": "big"})
Rank = IntEnum("Rank", "FIRST")
Rights = Flag("Rights", "READ WRITE")


class Point(NamedTuple):
    x: int
    y: int


class Line(BaseModel):
    sku: str = Field(alias="SKU")


@dataclass
class Order:
    id: UUID
    lines: list[Line]


ORDER = Order(ID, [Line(SKU="a")])


def in_dataclass(kind):
    return dataclass(type("Box", (), {"__annotations__": {"x": kind}}))


def in_struct(kind):
    return msgspec.defstruct("Box", [("x", kind)])


def in_model(kind, field=..., **config):
    return pydantic.create_model("Box", x=(kind, field), __config__=ConfigDict(**config))


each_record = pytest.mark.parametrize("record", [in_dataclass, in_struct, in_model])


def stored(value):
    return batches.new_row(value, None, None, None)[6]


def back(buffer, value, kind):
    buffer.append(value)
    return buffer.claim()[0].json(type=kind)


VALUES = [
    (WHEN, datetime, b'"2026-01-02T03:04:05.000006+05:45"'),
    (datetime(1, 1, 1), datetime, b'"0001-01-01T00:00:00"'),
    (date(2026, 1, 2), date, b'"2026-01-02"'),
    (time(3, 4, 5, 6, UTC), time, b'"03:04:05.000006+00:00"'),
    (timedelta(days=-400, microseconds=1), timedelta, b'"-P399DT86399.999999S"'),
    (ID, UUID, b'"00000000-0000-0000-0000-000000000007"'),
    (Decimal("1." + "1" * 40 + "0"), Decimal, b'"1.' + b"1" * 40 + b'0"'),
    (Colour.RED, Colour, b'"red"'),
    (Size.BIG, Size, b'"big"'),
    (Rights.READ | Rights.WRITE, Rights, b"3"),
    (2**70 + 1, int, b"1180591620717411303425"),
    (10**5000, int, b"1" + b"0" * 5000),
    ("\ud83d", str, rb'"\ud83d"'),
    ({Colour.RED: Point(1, 2)}, dict[Colour, Point], b'{"red":[1,2]}'),
    ({ID: Rank.FIRST}, dict[UUID, Rank], b'{"%s":1}' % str(ID).encode()),
    ({1: date(2026, 1, 2)}, dict[int, date], b'{"1":"2026-01-02"}'),
    ([Line(SKU="a"), None], list[Line | None], b'[{"SKU":"a"},null]'),
    (ORDER, Order, b'{"id":"%s","lines":[{"SKU":"a"}]}' % str(ID).encode()),
]
each_value = pytest.mark.parametrize(("value", "kind", "body"), VALUES, ids=range(len(VALUES)))


@each_value
def test_a_value_is_stored_in_its_usual_form_and_comes_back(buffer, value, kind, body):
    again = back(buffer, value, kind)
    assert again == value and type(again) is type(value)
    assert stored(value) == stored(again) == body


@each_value
@each_record
def test_a_value_comes_back_from_any_record(buffer, record, value, kind, body):
    box = record(kind)
    (again,) = back(buffer, [box(x=value)], list[box])
    assert again == box(x=value) and stored(again.x) == body


@each_record
@pytest.mark.parametrize("value", [b"abc", frozenset("abcdefgh")])
def test_bytes_and_sets_are_stored_only_in_a_record(buffer, record, value):
    box = record(bytes if isinstance(value, bytes) else frozenset[str])
    assert back(buffer, box(x=value), box).x == value
    with pytest.raises(InvalidEvent, match=r"`\$.x` is (bytes|a set)"):
        buffer.append({"x": value})


@each_record
def test_a_set_has_the_same_body_in_every_process(record):
    assert json.loads(stored(record(set[str])(x=set("hgfedcba")))) == {"x": list("abcdefgh")}


@each_record
@pytest.mark.parametrize(
    ("value", "why"),
    [
        (float("nan"), "is nan"),
        ({"a": [float("-inf")]}, "is -inf"),
        ({float("inf"): 1}, "is inf"),
        (Decimal("NaN"), "is NaN"),
        (Enum("Odd", {"A": float("inf")}).A, "is inf"),
        (WHEN.replace(tzinfo=timezone(timedelta(seconds=1172))), "whole minutes"),
        ({ID: 1, str(ID): 2}, "two keys"),
        ([SecretStr("hunter2")], "asterisks"),
        (SecretBytes(b"hunter2"), "asterisks"),
        (iter([1]), "iterator"),
        (object(), "object"),
        (Order, "type"),
    ],
)
def test_what_would_be_changed_is_refused_with_its_place(buffer, record, value, why):
    with pytest.raises(InvalidEvent, match=rf"`\$\[0\].*{why}") as caught:
        buffer.append([record(Any)(x=value)])
    assert "hunter2" not in str(caught.value) and bodies(buffer) == []


def test_a_record_that_contains_itself_is_refused():
    for record in (in_dataclass, in_struct, in_model):
        box = record(Any)(x=None)
        box.x = [box]
        with pytest.raises(InvalidEvent):
            stored(box)


def test_a_secret_is_stored_only_if_its_model_reveals_it(buffer):
    class Revealed(BaseModel):
        x: SecretStr

        @pydantic.field_serializer("x", when_used="json")
        def reveal(self, x):
            return x.get_secret_value()

    class Renamed(BaseModel):
        x: SecretStr

        @pydantic.model_serializer
        def rename(self):
            return {"y": self.x}

    assert back(buffer, Revealed(x="s"), Revealed).x.get_secret_value() == "s"
    assert stored(in_model(SecretStr, Field(exclude=True))(x="s")) == b"{}"
    for model in (in_model(SecretStr), Renamed, in_model(int, 0, extra="allow")):
        with pytest.raises(InvalidEvent, match="asterisks"):
            stored(model(**{"y" if model.model_config.get("extra") else "x": SecretStr("s")}))


@pytest.mark.parametrize(
    ("field", "given_as", "stored_as"),
    [
        (Field(alias="X"), "X", "X"),
        (Field(validation_alias="in"), "in", "x"),
        (Field(serialization_alias="out"), "x", "x"),
        (Field(validation_alias="in", serialization_alias="out"), "in", "x"),
        (
            Field(validation_alias=pydantic.AliasChoices("a", "b"), serialization_alias="b"),
            "a",
            "b",
        ),
    ],
)
def test_a_model_with_any_alias_comes_back(buffer, field, given_as, stored_as):
    model = in_model(datetime, field, strict=True, extra="forbid")
    value = model(**{given_as: WHEN})
    assert list(json.loads(stored(value))) == [stored_as]
    assert back(buffer, value, model) == value


def test_a_model_keeps_its_own_types_and_unions(buffer):
    link = in_model(pydantic.HttpUrl)
    either = RootModel[list[Line | link]]
    value = either([link(x="https://example.com/"), Line(SKU="a")])
    assert back(buffer, value, either) == value
    with pytest.raises(InvalidRequest, match="cannot be read as this type"):
        back(buffer, Line(SKU="a"), Line | link)


def test_a_model_that_would_not_come_back_whole_is_refused():
    class Gift(Line):
        note: str

    for declared in (Line, BaseModel):
        with pytest.raises(InvalidEvent, match="would be lost"):
            stored(in_model(declared)(x=Gift(SKU="a", note="b")))
    with pytest.raises(InvalidEvent, match="val_json_bytes"):
        stored(in_model(bytes, ser_json_bytes="base64")(x=b"a"))
    with pytest.raises(InvalidEvent, match="utf-8"):
        stored(in_model(bytes)(x=b"\xff"))


@pytest.mark.parametrize(
    "config",
    [{"rename": "camel", "tag": True}, {"array_like": True, "tag": 1}, {"omit_defaults": True}],
)
def test_a_struct_is_written_as_msgspec_would(buffer, config):
    fields = [("order_id", int), ("note", str | None, None), ("tags", list, []), ("n", int, 0)]
    kind = msgspec.defstruct("Kind", fields, **config)
    assert stored(kind(1, n=2)) == msgspec.json.encode(kind(1, n=2))
    assert back(buffer, kind(1), kind) == kind(1)
    assert stored(in_struct(Any)(msgspec.UNSET)) == b"{}"


def test_a_senders_number_keeps_its_digits_as_a_decimal(buffer):
    assert str(back(buffer, b"[0.10000000000000000010]", list[Decimal])[0]).endswith("00010")


@pytest.mark.parametrize(
    ("body", "kind", "named"),
    [
        ({"id": "private", "lines": []}, Order, r"\$\.id"),
        ({"id": ID, "lines": [{"SKU": ["private"]}]}, Order, r"SKU: .*\$\.lines\[0\]"),
        ({"other": "private"}, Line, "SKU: Field required"),
        (b"private", Line, "Expecting value"),
        (b"private", Order, "Expecting value"),
        (b'"\xff"', str, "utf-8"),
    ],
)
def test_a_body_that_does_not_fit_names_the_field_and_not_its_value(buffer, body, kind, named):
    with pytest.raises(ValueError, match=f"event 1 .*{named}") as caught:
        back(buffer, body, kind)
    assert isinstance(caught.value, InvalidEvent) and "private" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_event_is_not_mistaken_for_its_body(buffer):
    buffer.append(1)
    with pytest.raises(InvalidEvent, match="append its body"):
        buffer.append(buffer.claim()[0])


async def test_every_way_in_takes_a_record(buffer, path):
    batch = [ORDER, NewEvent(ORDER)]
    buffer.append(ORDER)
    buffer.append_many(batch)
    with buffer.transaction() as tx:
        tx.append(ORDER)
        tx.append_many(batch)
    other = await AsyncReservoir.open(path)
    await other.append(ORDER)
    await other.append_many(batch)
    async with other.transaction() as tx:
        await tx.append(ORDER)
        await tx.append_many(batch)
    await other.close()
    found = [(event.json(type=Order), event.content_type) for event in buffer.events()]
    assert found == [(ORDER, "application/json")] * 12


def as_released(value):
    """How release 0.1.0 encoded a value, short of integers past 4,300 digits."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.sampled_from([Size.BIG, Rank.FIRST, 2**200, 1, "1"]),
)
RELEASED_VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner) | st.builds(Point, inner, inner) | st.dictionaries(SCALARS, inner)
    ),
    max_leaves=12,
)


@given(RELEASED_VALUES)
def test_what_the_release_stored_keeps_its_bytes(value):
    assert stored(value) == as_released(value)


def test_one_model_is_not_taken_for_a_list_of_its_fields(buffer):
    with pytest.raises(InvalidRequest, match="list of events"):
        buffer.append_many(pydantic.create_model("One", a=(int, 1))())
    assert bodies(buffer) == []


class Chained(BaseModel):
    id: int = Field(serialization_alias="userId")
    external: int = Field(serialization_alias="id")


@pydantic.dataclasses.dataclass
class Login:
    salt: bytes
    password: str = Field(exclude=True, default="")


class Encoded(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex")
    parts: list[bytes]


class Closed(BaseModel):
    anything: Any = None


class Open(Closed, extra="allow"):
    pass


class HoldsClosed(BaseModel):
    one: Closed


@pytest.mark.parametrize("value", [Chained(id=1, external=2), Login(b"salt")])
def test_chained_aliases_and_pydantics_own_dataclasses_come_back(buffer, value):
    buffer.append(value)
    [event] = buffer.events()
    assert event.json(type=type(value)) == value and b"password" not in event.body


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (Encoded(parts=[b"a"]), "val_json_bytes"),
        (HoldsClosed(one=Open(more=1)), "more"),
        (Closed(anything={None: 1}), "key"),
        (Closed(anything={"\ud83d": 1}), "key|surrogate"),
    ],
)
def test_what_pydantic_would_change_deep_inside_is_refused(buffer, value, problem):
    with pytest.raises(InvalidEvent, match=problem):
        buffer.append(value)
