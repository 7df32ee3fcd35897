"""The commands `events`, `limits`, `pause` and `resume`."""

import json
import re
import signal
import subprocess
import time
from itertools import chain

import pytest

from reservoir import Limits, Reservoir, Retention
from tests.faults.disk import Disk, fault_points
from tests.support import noise
from tests.support.server import COMMAND, environment


@pytest.fixture
def run(cli, db):
    """On a file with a delivered event in each of two streams, and then a pending one."""
    with Reservoir.open(db) as buffer:
        orders = buffer.stream("orders")
        buffer.append(b"first", key="k1")
        orders.append(b"second \x1b[2J", key="\u009b2J", headers={"X-A": "1"})
        buffer.ack(buffer.claim() + orders.claim())
        orders.append(noise(50))
    return lambda line, *more: cli(*line.split(), *more, "--db", db)


def listed(outcome):
    assert outcome.status == 0, outcome.err
    return [int(line.split()[0]) for line in outcome.out.splitlines()[1:]]


def test_list_takes_each_filter(run):
    expected = {
        "": [1, 2, 3],
        "--newest-first": [3, 2, 1],
        "--stream orders": [2, 3],
        "--state Delivered,dead-letter": [1, 2],
        "--key k1": [1],
        "--contains second": [2],
        "--since 1h --after 1": [2, 3],
        "--until 2100-01-01T00:00+01:00 --before 3": [1, 2],
    }
    assert {flags: listed(run(f"events list {flags}")) for flags in expected} == expected
    assert run("events list --until 1h").out == "No events.\n"
    assert "--before 2" in run("events list --newest-first --limit 2").err
    event = json.loads(run("events show 2 --json").out)
    assert listed(run("events list --id", event["id"])) == [2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("events list --since 2026-01-01T12:00", "zone"),
        ("events list --since yesterday", "--since"),
        ("events list --state lost", "dead_letter"),
        ("events list --stream typo", "typo"),
        ("events show 9", "no event has seq 9"),
        ("events replay --stream orders", "--all"),
        ("events replay 1 --all", "not both"),
        ("pause delivery --stream typo", "typo"),
        ("pause delivery orders", "--stream"),
        ("resume", "ingress, delivery"),
        ("limits --stream typo --max-pending-rows 1", "typo"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(run, line, words):
    assert words in run(line).error


@pytest.mark.parametrize("line", ["list", "list --json", "show 2", "export"])
def test_an_events_text_cannot_command_the_terminal(run, line):
    out = run(f"events {line}").out
    assert "2J" in out and out.replace("\n", "").isprintable()


def test_show_gives_the_exact_bytes_from_any_stream(run):
    assert run("events show 3 --raw").out.encode(errors="surrogateescape") == noise(50)


def test_tail_lists_the_newest_and_then_each_new_one(run, db):
    command = [*COMMAND, "events", "tail", "--db", db, "--limit", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as tail:
        try:
            assert json.loads(tail.stdout.readline())["seq"] == 3
            with Reservoir.open(db) as buffer:
                buffer.stream("made-later").append_many([b"4", b"5"])
            assert [json.loads(tail.stdout.readline())["body"] for _ in "45"] == ["4", "5"]
        finally:
            tail.send_signal(signal.SIGINT)
        assert (tail.wait(30), tail.stdout.read()) == (0, b"")


def test_replay_says_how_many_and_fails_if_that_is_not_all(run):
    assert run("events replay --since 1h")[:2] == (0, "Replayed 2 events.\n")
    partly = run("events replay 1 3")
    assert (partly.out, "1 of those named" in partly.error) == ("Replayed 1 event.\n", True)


def test_replay_says_when_the_oldest_are_gone(run, db):
    with Reservoir.open(db, retention=Retention(delivered=0)) as buffer:
        buffer.maintain()
    assert "no longer kept" in run("events replay --since 1h").error


def test_a_replay_that_stops_says_how_to_go_on(run):
    run("limits --stream orders --max-pending-rows 1")
    stopped = run("events replay --all")
    assert (stopped.out, "--after 1 --before 4" in stopped.error) == ("Replayed 1 event.\n", True)
    run("limits --stream orders --max-pending-rows off")
    assert run("events replay --all --after 1 --before 4").out == "Replayed 1 event.\n"


def follow(advice, run, command):
    """Runs the command again as the advice says: its flags take the place of the command's."""
    flags = dict(re.findall(r"(--[a-z]+) (\S*[0-9a-zZ])", f"{command} {advice.split('go on')[1]}"))
    return run(command.split(" --")[0], *chain(*flags.items()))


def test_going_on_later_skips_none_that_have_aged_meanwhile(run, monkeypatch):
    run("limits --stream orders --max-pending-rows 1")
    stopped = run("events replay --since 1h")
    run("limits --stream orders --max-pending-rows off")
    later = time.time() + 7_200
    monkeypatch.setattr(time, "time", lambda: later)
    assert follow(stopped.error, run, "events replay --since 1h")[:2] == (0, "Replayed 1 event.\n")


def test_going_on_with_named_events_does_not_miss_those_already_replayed(run):
    run("limits --stream orders --max-pending-rows 1")
    stopped = run("events replay 1 2")
    run("limits --stream orders --max-pending-rows off")
    assert follow(stopped.error, run, "events replay 1 2")[:2] == (0, "Replayed 1 event.\n")


def test_after_a_failed_sync_no_advice_promises_a_replay_without_doubles(cli, tmp_path):
    with Disk(tmp_path) as disk:
        with Reservoir.open(path := disk.new_path()) as buffer:
            buffer.append_many([b"x"] * 150)
            buffer.ack(buffer.claim(150))
            start, doubtful = disk.moment(path), {}
        for fault in fault_points(disk, "sync"):
            with fault:
                outcome = cli("events", "replay", "--all", "--db", start.after_kill())
            if outcome.status and "outcome_unknown" in outcome.err:
                doubtful[outcome.out] = outcome.err
    assert "Replayed 100 events.\n" in doubtful
    for error in doubtful.values():
        assert "--newest-first" in error and "--after" not in error and "same key" not in error


def test_an_export_makes_a_new_file_with_the_same_events(run, cli, tmp_path):
    exported = run("events export")
    (tmp_path / "all.jsonl").write_text(exported.out)
    assert exported.err == "Exported 3 events.\n"
    first, again = (cli("events", "import", "all.jsonl", "--db", "new.db") for _ in range(2))
    assert (first.out, again.status) == ("Imported 3 events.\n", 0)
    assert "3 more had been stored" in again.out
    moved = cli("events", "export", "--db", "new.db").out
    assert [json.loads(line) | {"seq": 0} for line in moved.splitlines()] == [
        json.loads(line) | {"seq": 0} for line in exported.out.splitlines()
    ]


def test_an_import_that_stops_fails_and_says_what_is_stored(run, cli, tmp_path):
    (tmp_path / "cut.jsonl").write_text(run("events export").out[:-20])
    outcome = cli("events", "import", "cut.jsonl", "--db", "new.db")
    assert (outcome.out, "line 3" in outcome.error) == ("Imported 2 events.\n", True)


def test_an_export_of_pending_events_mentions_those_that_a_claim_holds(run, db):
    with Reservoir.open(db) as buffer:
        buffer.stream("orders").claim()
    assert "pending,replaying" in run("events export --state pending").err


@pytest.mark.parametrize(
    "line", ["limits", "limits --max-pending-rows 1", "pause ingress", "events replay --all"]
)
def test_no_file_is_made(cli, db, line):
    assert "events.db" in cli(*line.split(), "--db", db).error
    assert list(db.parent.iterdir()) == []


def test_limits_changes_what_its_flags_name_and_nothing_else(run, db, tmp_path, monkeypatch):
    (tmp_path / "r.toml").write_text("max_pending_rows = 5\nmax_event_bytes = 6")
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_BYTES", "7")
    outcome = run("limits --config r.toml --max-pending-rows 9 --delivered-retention 2h")
    shown = dict(line.split(maxsplit=1) for line in outcome.out.splitlines())
    assert (shown["max_pending_rows"], shown["delivered_retention"]) == ("9", "2h")
    assert "also name max_pending_rows" in outcome.err
    with Reservoir.open(db) as buffer:
        assert buffer.snapshot().limits == Limits(max_pending_rows=9)
    assert json.loads(run("limits --json").out)["retention"]["delivered"] == 7200


def test_a_pause_is_shown_by_the_commands_that_look(run, db):
    assert run("pause Delivery --stream orders").out == "Paused delivery in orders.\n"
    assert all("paused" in run(line).out for line in ("status", "streams list"))
    with Reservoir.open(db) as buffer:
        buffer.append(b"x")
        assert (len(buffer.claim()), buffer.stream("orders").claim()) == (1, [])
    run("resume delivery"), run("pause ingress")
    assert "Ingress is paused, since 20" in run("status").out
    run("resume ingress")
    assert "paused" not in run("status").out
