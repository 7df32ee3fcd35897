"""The board, members, the driver's state and the log."""

import re

import pytest

from ars_adapter import TOOLS
from tests.ars.harness import BY, every, refused, whole_log

AWKWARD = [
    "'; DROP TABLE members; --",
    "line\r\nbreak\u2028\0\ufeff😀",
    '{"looks": "like JSON"}',
    "",
    2**64 + 1,
    -0.1,
    1e300,
    False,
    None,
    [],
    {"": {"a": None}, "ünï": [1, {"b": []}]},
]

KINDS = [
    ("member", "id", {"name": "Zoë", "role": "admin", "data": {"teams": ["a"]}}),
    ("driver_flight", "id", {"status": "up", "data": [1, 2]}),
    ("driver_kv", "key", {"value": {"cursor": 7}}),
]


def test_a_board_item_comes_back_as_it_was_given(ars, clock):
    fields = {"title": "Fix", "status": "open", "priority": 2, "workstream": "w", "notes": "n"}
    reply = ars.board.upsert(id="login", **fields, provenance={"actor": "ci", "job": 7})
    assert reply == {
        "id": "login",
        **fields,
        "created_at": clock.time(),
        "updated_at": clock.time(),
        "provenance": {"actor": "ci", "job": 7},
    }
    assert ars.board.get(id="login") == reply == ars.call("board_get", {"id": "login"})


def test_an_upsert_keeps_what_it_leaves_out_and_clears_what_it_sets_to_null(ars, clock):
    first = ars.board.upsert(id="a", title="A", status="open", notes="n", provenance=BY)
    clock.advance(5)
    item = ars.board.upsert(id="a", title="B", notes=None, provenance={"actor": "other"})
    changed = {"title": "B", "notes": None, "updated_at": clock.time()}
    assert item == {**first, **changed, "provenance": {"actor": "other"}}


@pytest.mark.parametrize("priority", [0, -(2**63), "P1", "007"])
def test_a_priority_keeps_its_type(ars, priority):
    ars.board.upsert(id="a", title="A", priority=priority, provenance=BY)
    assert ars.board.get(id="a")["priority"] == priority


def test_the_board_pages_by_id_and_filters(ars):
    for n in (3, 1, 4, 0, 2):
        status, workstream = ("done" if n % 2 else "open"), ("w" if n > 2 else None)
        ars.board.upsert(id=f"i{n}", title="T", status=status, workstream=workstream, provenance=BY)

    def ids(**arguments):
        return "".join(item["id"][1] for item in every(ars.board.list, limit=2, **arguments))

    assert (ids(), ids(status="done"), ids(workstream="w")) == ("01234", "13", "34")
    assert ars.board.list(limit=5)["next_cursor"] is None


def test_the_export_groups_items_by_workstream(ars):
    ars.board.upsert(id="b", title="Loose", provenance=BY)
    ars.board.upsert(id="a", title="Fix", status="open", priority=1, workstream="w", provenance=BY)
    ars.call(
        "workstream_upsert", {"id": "w", "title": "Sign-in", "status": "live", "provenance": BY}
    )
    head = "| Id | Title | Status | Priority | Notes |\n| --- | --- | --- | --- | --- |\n"
    assert ars.board.export()["markdown"] == (
        f"# Board\n\n## Sign-in (w)\n\nStatus: live\n\n{head}| a | Fix | open | 1 |  |\n\n"
        f"## No workstream\n\n{head}| b | Loose |  |  |  |\n"
    )
    assert [stream["id"] for stream in every(ars.workstreams.list)] == ["w"]


def test_the_same_board_gives_the_same_export_whatever_its_history(open_store, clock):
    exports = []
    for name, order in (("one", "abc"), ("two", "cbab")):
        ars = open_store(name, account=name)
        for id in order:
            clock.advance(1)
            ars.board.upsert(id=id, title=id, workstream=id, provenance={"actor": name})
        exports.append(ars.board.export())
    assert exports[0] == exports[1]


def test_text_stays_text_in_the_export(ars):
    title = "a | b\n# <script>[x](y) \x1b[31m"
    ars.board.upsert(id="a", title=title, provenance=BY)
    row = ars.board.export()["markdown"].split("\n")[-2]
    assert row == r"| a | a \| b<br>\# \<script\>\[x\](y)  \[31m |  |  |  |"


@pytest.mark.parametrize(("noun", "key", "fields"), KINDS)
def test_a_record_is_stored_listed_and_removed(ars, noun, key, fields):
    for name in ("b", "a/../ü", "c"):
        stored = ars.call(f"{noun}_upsert", {key: name, **fields, "provenance": BY})
    assert fields.items() <= stored.items()
    assert ars.call(f"{noun}_get", {key: "c"}) == stored
    assert ars.call(f"{noun}_remove", {key: "b", "provenance": BY}) == {key: "b", "removed": True}
    listed = every(lambda **arguments: ars.call(f"{noun}_list", arguments), limit=1)
    assert [record[key] for record in listed] == ["a/../ü", "c"]
    with refused("not_found", "'b'"):
        ars.call(f"{noun}_get", {key: "b"})
    with refused("not_found", "'b'"):
        ars.call(f"{noun}_remove", {key: "b", "provenance": BY})


def test_any_json_value_comes_back_exactly(ars):
    for n, value in enumerate(AWKWARD):
        ars.driver_kv.upsert(key=f"{n:02}", value=value, provenance=BY)
        ars.log.append(type="odd", data=value, provenance=BY)
    assert repr([record["value"] for record in every(ars.driver_kv.list)]) == repr(AWKWARD)
    logged = [entry["data"] for entry in whole_log(ars) if entry["type"] == "odd"]
    assert repr(logged) == repr(AWKWARD)


def test_the_log_numbers_its_entries_and_pages_through_them(ars, clock):
    seqs = [ars.log.append(type="note", data=n, provenance=BY)["seq"] for n in range(3)]
    assert seqs == [1, 2, 3]
    assert ars.call("ars_log_read", {"after_seq": 1, "limit": 1}) == {
        "entries": [{"seq": 2, "at": clock.time(), "type": "note", "data": 1, "provenance": BY}],
        "next_after_seq": 2,
    }
    assert ars.log.read(after_seq=3) == {"entries": [], "next_after_seq": 3}


def test_a_write_is_logged_with_its_provenance(ars):
    ars.members.upsert(id="zoe", provenance={"actor": "a"})
    ars.members.remove(id="zoe", provenance={"actor": "b"})
    assert [(one["type"], one["data"], one["provenance"]) for one in whole_log(ars)] == [
        ("member-upserted", {"id": "zoe"}, {"actor": "a"}),
        ("member-removed", {"id": "zoe"}, {"actor": "b"}),
    ]


def test_the_registry_describes_each_tool():
    tool = TOOLS["ars_session_checkin"]
    assert (tool.noun, tool.verb, tool.writes) == ("session", "checkin", True)
    assert sorted(tool.schema["required"]) == ["class", "provenance", "role"]
    assert tool.schema["properties"]["class"]["enum"] == ["flight", "seat"]
    for tool in TOOLS.values():
        assert tool.description
        assert tool.schema["additionalProperties"] is False
        assert ("idempotency_key" in tool.schema["properties"]) == tool.writes


def test_every_argument_is_described_and_only_real_tools_are_named():
    for tool in TOOLS.values():
        texts = [
            tool.description,
            *(each["description"] for each in tool.schema["properties"].values()),
        ]
        assert all(text.endswith(".") and "Args:" not in text for text in texts), tool.name
        assert set(re.findall(r"\b(?:ars|board|driver)_\w+", " ".join(texts))) <= set(TOOLS)


def test_the_statuses_that_a_model_is_told_are_free_are_handed_out(ars):
    listed = re.search(r"one of: (.*?)\.", TOOLS["board_claim_next"].description)[1].split(", ")
    session_id = ars.sessions.checkin(role="r", class_="seat", provenance=BY)["session_id"]
    for status in listed:
        ars.board.upsert(id=status, title="T", status=status, provenance=BY)
        assert ars.board.claim_next(session_id=session_id, provenance=BY)["item"]["id"] == status
