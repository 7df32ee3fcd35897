"""Bad input gets a 400 that names the field, and changes nothing."""

import pytest

from ars_adapter import TOOLS, ArsSettings, ArsStore, ResidentWindow, restore
from reservoir import InvalidRequest, Limits
from tests.ars.harness import BY, contents, refused

GOOD = {
    "class": "seat",
    "status": "failed",
    "provenance": BY,
}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cyclic():
    value = []
    value.append(value)
    return value


def minimal(tool):
    return {name: GOOD.get(name, "x") for name in tool.schema["required"]}


def assert_blames(ars, tool, arguments, field):
    with pytest.raises(InvalidRequest) as caught:
        ars.call(tool, arguments)
    assert caught.value.status == 400
    assert caught.value.detail.lstrip("'").startswith(field), (tool, caught.value.detail)


@pytest.fixture
def untouched(ars):
    before = contents(ars)
    yield ars
    assert contents(ars) == before
    assert ars.status().mirror_lag_events == 0


def test_every_tool_names_a_missing_argument(untouched):
    for name, tool in TOOLS.items():
        for field in tool.schema["required"]:
            arguments = minimal(tool)
            del arguments[field]
            assert_blames(untouched, name, arguments, f"{field}: is required")


def test_every_tool_names_an_unknown_argument(untouched):
    for name, tool in TOOLS.items():
        assert_blames(untouched, name, {**minimal(tool), "colour": "red"}, "colour")


def test_every_tool_names_an_argument_of_the_wrong_type(untouched):
    for name, tool in TOOLS.items():
        for field, schema in tool.schema["properties"].items():
            takes_any_json = not schema.keys() & {"type", "anyOf", "enum"}
            not_json = [b"bytes", float("nan"), "\ud800", {1: 2}, {"a": {3}}]
            for value in not_json if takes_any_json else [*not_json, [], True]:
                assert_blames(untouched, name, {**minimal(tool), field: value}, field)


def test_every_tool_names_a_bad_value(untouched):
    cases = {
        ("board_upsert", "id"): ["", "x" * 257, "a\nb", "a\n", "a\0", None, 7],
        ("board_upsert", "title"): ["", None],
        ("board_upsert", "priority"): [2**63, 1.5],
        ("board_upsert", "idempotency_key"): ["", "x" * 257],
        ("board_upsert", "provenance"): [None, "me", {}, {"actor": ""}, {"actor": 7}],
        ("ars_session_checkin", "class"): ["pilot", "Seat"],
        ("ars_lease_claim", "ttl_seconds"): [0, -1, 1e18, 10**400, "60", float("inf")],
        ("ars_task_complete", "status"): ["running", "lost"],
        ("ars_log_read", "limit"): [0, 1001, 1.5, "10"],
        ("ars_log_read", "after_seq"): [-1, 2**63],
        ("ars_log_append", "data"): [nested(101), nested(100_000), cyclic(), 10**5000],
    }
    for (name, field), values in cases.items():
        for value in values:
            assert_blames(untouched, name, {**minimal(TOOLS[name]), field: value}, field)


def test_typed_methods_check_their_arguments_as_the_registry_does(untouched):
    with refused("invalid_request", "title: is required"):
        untouched.board.upsert(id="a", provenance=BY)
    with refused("invalid_request", "class: "):
        untouched.sessions.checkin(role="r", class_="pilot", provenance=BY)


def test_arguments_must_be_an_object_and_the_tool_must_exist(untouched):
    with refused("invalid_request", "arguments: must be a JSON object"):
        untouched.call("board_list", [])
    with refused("not_found", r"no tool 'nope\n'"):
        untouched.call("nope\n", {})


@pytest.mark.parametrize(
    "account",
    [
        *("", ".", "..", "../x", "a/b", "a\\b", "/etc", "a%2fb"),
        *("a\n", "a\0", "Acme", "é", "-a", "a" * 64, 7),
    ],
)
def test_an_account_name_cannot_escape_its_folder_or_its_prefix(tmp_path, bucket, account):
    for use in (ArsStore.open, restore):
        with refused("invalid_request", "account must be"):
            use(tmp_path / "a.db", account=account, objects=bucket)
    assert list(tmp_path.iterdir()) == []
    assert bucket.calls == []


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "10", None, float("nan")])
def test_a_bad_setting_is_named(value):
    with refused("invalid_request", "max_rows"):
        ResidentWindow(max_rows=value)
    with refused("invalid_request", "max_body_bytes"):
        ArsSettings(max_body_bytes=value)


def test_limits_must_let_a_row_through(open_store):
    with refused("invalid_request", "max_event_bytes"):
        open_store(limits=Limits(max_event_bytes=1000))
