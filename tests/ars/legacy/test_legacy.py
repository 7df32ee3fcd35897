"""Importing the old value. klappy://canon/constraints/ars-bounded-storage#P1"""

import json

import pytest

from ars_adapter import legacy
from reservoir import Limits
from tests.ars.harness import (
    BY,
    KIB,
    contents,
    count,
    every,
    everything,
    largest_row_bytes,
    query,
    refused,
    whole_log,
)
from tests.ars.legacy_values import JULY_2026_MS, frozen, saved, small


def load(ars, value):
    return legacy.load(ars, legacy.parse(saved(value)))


def test_the_freeze_is_lifted(ars, bucket, restored):
    value = frozen()
    assert len(saved(value)) > 2 * KIB * KIB
    report = load(ars, value)

    beat = ars.sessions.heartbeat(session_id="s1", provenance=BY)

    assert (beat["status"], beat["lease_ids"]) == ("open", ["l1"])
    statuses = {lease["lease_id"]: lease["status"] for lease in every(ars.leases.list)}
    assert statuses == {"l0": "expired", "l1": "active", "l2": "expired", "l3": "active"}
    assert largest_row_bytes(ars) <= 64 * KIB

    # The alarm rotates the old log, which is past its age, and nothing reads any differently.
    assert ars.alarm().rotated_rows == 2000
    assert bucket.get(report.source_key) == saved(value)
    again = restored()
    assert contents(again) == contents(ars)
    log = whole_log(again)
    old, new = log[:2000], log[2000:]
    assert [(e["seq"], e["data"]) for e in old] == [(e["seq"], e["data"]) for e in value["log"]]
    assert [(e["seq"], e["type"], e["data"].get("superseded_by")) for e in new] == [
        (2501, "lease-expired", "l1"),
        (2502, "lease-expired", "l1"),
        (2503, "legacy-imported", None),
        (2504, "session-heartbeat", None),
    ]
    for run_id, run in value["runs"].items():
        assert again.runs.result(run_id=run_id)["result"] == run["result"]
        assert again.runs.seed(run_id=run_id)["prompt"] == value["seeds"][run_id]


def test_every_noun_is_read_back_through_its_tools(ars):
    load(ars, small())
    item = ars.board.get(id="login")
    assert (item["title"], item["priority"], item["workstream"]) == ("Fix Zoë's login", 1, "auth")
    assert item["provenance"] == {"actor": "ars-import-legacy"}
    assert every(ars.workstreams.list)[0]["title"] == "Sign-in"
    assert every(ars.sessions.list)[0]["class"] == "flight"
    assert every(ars.leases.list, session_id="s1")[0]["item_id"] == "login"
    assert ars.runs.result(run_id="r1")["result"] == {"summary": "done", "n": 2**70}
    assert ars.runs.seed(run_id="r1")["prompt"] == "Make login work"
    assert ars.members.get(id="m1")["name"] == "Builder one"
    assert ars.driver_flights.get(id="f1")["status"] == "up"
    assert ars.driver_kv.get(key="paused")["value"] is False
    first = whole_log(ars)[0]
    assert (first["seq"], first["at"], first["data"]) == (7, JULY_2026_MS / 1000, {"a": 1})


def test_arrays_and_camel_case_give_the_same_rows_as_maps():
    value = small()
    for name in ("sessions", "runs", "members"):
        value[name] = [{"id": id, **record} for id, record in value[name].items()]
    value["leases"] = [{"leaseId": "l1", "itemId": "login", "sessionId": "s1", "Status": "active"}]
    value["log"] = {"7": {"ts": JULY_2026_MS, "type": "note", "data": {"a": 1}}}
    assert legacy.parse(saved({"ars_state_v1": value})).rows == legacy.parse(saved(small())).rows


def test_what_no_column_takes_is_kept(ars):
    value = small() | {"schema": 3}
    value["board"]["items"]["login"] |= {"labels": ["x" * 100_000], "notes": {"not": "text"}}
    value["board"]["markdown"] = "| ghost | Only in board.md |"
    load(ars, value)
    [item] = every(ars.board.list)
    assert item["extra"] == {"labels": ["x" * 100_000], "notes": {"not": "text"}}
    kept = whole_log(ars)[-1]["data"]["extra"]
    assert kept == {"schema": 3, "board": {"markdown": "| ghost | Only in board.md |"}}


def test_a_status_that_had_to_be_guessed_is_reported_and_the_original_kept(ars):
    runs = {"a": {"status": "Completed"}, "b": {"status": "odd"}, "c": {"result": 1}}
    state = legacy.parse(saved({"runs": runs}))
    assert state.warnings == [
        "a run with the unknown status 'odd' was taken as running (records: 1)",
        "a run with no status was taken as lost (records: 1)",
    ]
    legacy.load(ars, state)
    assert [(run["status"], run.get("extra")) for run in every(ars.runs.list)] == [
        ("succeeded", {"status": "Completed"}),
        ("running", {"status": "odd"}),
        ("lost", None),
    ]


def test_a_part_that_became_no_records_is_named():
    value = small() | {"boardItems": {"a": {}}, "logs": [{}, {}], "taskRuns": [{}], "spare": []}
    value["board"]["cards"] = [{"id": "a"}]
    assert [text.partition(" is no part")[0] for text in legacy.parse(saved(value)).warnings] == [
        "'boardItems' (entries: 1)",
        "'logs' (entries: 2)",
        "'taskRuns' (entries: 1)",
        "'board.cards' (entries: 1)",
    ]


@pytest.mark.parametrize("spell", [str, float, "{:04}".format])
def test_a_priority_and_a_seq_are_numbers_however_they_are_spelled(spell):
    value = small()
    value["board"]["items"]["login"]["priority"], value["log"][0]["seq"] = spell(1), spell(7)
    assert repr(legacy.parse(saved(value)).rows) == repr(legacy.parse(saved(small())).rows)


def lease_with(**fields):
    return legacy.parse(saved({"leases": {"l": {"item": "a", "status": "held", **fields}}}))


@pytest.mark.parametrize("ttl", [600, 600.0, "600", " 600.0 "])
def test_a_number_may_be_written_as_text(ars, ttl):
    state = lease_with(ttlSeconds=ttl)
    legacy.load(ars, state)
    assert query(ars, "SELECT ttl_ms FROM leases") == [(600_000,)]
    assert state.warnings == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("ttlSeconds", "10m"), ("ttlSeconds", "nan"), ("ttlSeconds", 0), ("ttlMs", 600_000)],
)
def test_a_field_that_had_no_effect_is_named(name, value):
    [warning] = lease_with(**{name: value}).warnings
    assert warning.startswith(f"'{name}' in leases") and warning.endswith("(records: 1)")


def test_warnings_are_few_however_odd_the_file():
    warnings = lease_with(**{f"field{number}": 1 for number in range(1000)}).warnings
    assert warnings[50:] == ["and 950 more warnings"]


def test_work_that_was_live_at_the_freeze_gets_one_fresh_term(ars, clock):
    load(ars, small())
    clock.advance(899)
    assert ars.alarm().expired_records == 0
    clock.advance(2)
    ars.alarm()
    assert every(ars.sessions.list)[0]["status"] == "lost"


def test_a_log_with_holes_and_out_of_order_keeps_its_numbers_through_rotation(ars):
    load(ars, {"log": [{"seq": seq, "at": JULY_2026_MS} for seq in (90, 3, 2**53, 4)]})
    assert ars.alarm().rotated_rows == 4
    assert [entry["seq"] for entry in whole_log(ars, limit=1)] == [3, 4, 90, 2**53, 2**53 + 1]


def test_a_repeat_changes_nothing_however_the_file_was_saved_and_even_after_a_restore(
    ars, restored
):
    first = load(ars, small())
    ars.board.upsert(id="login", title="Changed since", provenance=BY)
    ars.alarm()
    again = restored()
    before = everything(again)
    text = json.dumps(small(), indent=2, sort_keys=True).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        report = legacy.load(again, legacy.parse(text.encode(encoding)))
        assert (report.repeated, report.source_key) == (True, first.source_key)
    assert everything(again) == before


def test_utf_16_text_whose_bytes_look_like_half_a_surrogate_pair_is_kept(ars):
    title = rb"\ud83d".decode("utf-16-le")
    text = json.dumps({"board": {"items": {"a": {"title": title}}}}, ensure_ascii=False)
    legacy.load(ars, legacy.parse(text.encode("utf-16-le")))
    assert ars.board.get(id="a")["title"] == title


def test_an_account_that_is_in_use_refuses_an_import(open_store):
    imported, written = open_store(), open_store("other", account="other")
    load(imported, small())
    with refused("conflict", "another value"):
        load(imported, small() | {"members": {}})
    written.log.append(type="note", data=None, provenance=BY)
    with refused("conflict", "has been written to"):
        load(written, small())
    assert count(written, "sessions") == 0


def test_an_import_that_stops_part_way_leaves_nothing_and_can_be_repeated(open_store):
    def interrupt(stage, done, total):
        if done == total - 1:
            raise KeyboardInterrupt

    with open_store(limits=Limits(max_pending_rows=5)) as ars:
        empty = contents(ars)
        with pytest.raises(KeyboardInterrupt):
            legacy.load(ars, legacy.parse(saved(small())), interrupt)
        with refused("batch_too_large"):
            load(ars, small())
        assert contents(ars) == empty
        assert ars.status().mirror_lag_events == 0
    assert not load(open_store(limits=Limits(max_pending_rows=None)), small()).repeated


@pytest.mark.parametrize(
    ("source", "naming"),
    [
        (b"", "not valid JSON"),
        (b"# Board\n\n| Id | Title |\n", "not valid JSON"),
        (saved(small())[:-20], "not valid JSON"),
        (b'{"members": {"a": {}, "a": {}}}', "has 'a' twice"),
        (b'{"members": {"caf\xe9": {}}}', "not UTF-8"),
        (b"[]", "must be a JSON object"),
        (b'{"name": "a package"}', "is no ars_state_v1"),
        (b'{"sessions": 3}', "sessions: must be a map by id, or an array"),
        (b'{"sessions": [{"role": "x"}]}', "sessions[0]: needs 'id'"),
        (b'{"members": [{"id": 7}, {"id": "7"}]}', "members[1]: repeats the id '7'"),
        (b'{"members": {"m": {"data": NaN}}}', "members['m']: is not a JSON value"),
        (b'{"leases": {"l": {}}}', "leases['l']: needs 'item_id'"),
        (b'{"runs": {"r": {"started_at": "01/02/2026"}}}', "started_at is '01/02/2026'"),
        (b'{"log": [{"seq": 1}, {"type": "x"}]}', "log[1]: needs 'seq'"),
        (b'{"log": [{"seq": 1}, {"seq": 1}]}', "log[1]: repeats the seq"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_imported_whole_is_refused_with_the_place(source, naming):
    with refused("invalid_request", naming):
        legacy.parse(source)
