"""status, dead-letters, prune, check and backup."""

import base64
import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from reservoir import Limits, NewEvent, Reservoir, Retention
from reservoir.storage.queue import dead_letters
from tests.support.server import COMMAND, environment

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[bold red]x[/] :smile:"
WITHOUT_CREATING = [
    ("status",),
    ("check",),
    ("prune",),
    ("backup", "copy.db"),
    ("dead-letters", "list"),
    ("dead-letters", "show", 1),
    ("dead-letters", "redrive", "--all"),
    ("dead-letters", "purge", "--all"),
]


@pytest.fixture
def buffer(db):
    """Open throughout, as a server would be."""
    with Reservoir.open(db, limits=Limits(max_pending_rows=4), auto_maintain=False) as buffer:
        yield buffer


def bury(buffer, *events, error="400 Bad Request"):
    buffer.append_many(events)
    buffer.dead_letter(buffer.claim(len(events)), error=error)


def seqs(buffer, state):
    return [event.seq for event in buffer.events(state=state)]


@pytest.mark.parametrize("command", WITHOUT_CREATING, ids=str)
def test_a_missing_file_is_an_error_and_stays_missing(cli, db, command):
    assert "events.db" in cli(*command, "--db", db).error
    assert not list(db.parent.iterdir())


@pytest.mark.parametrize("command", WITHOUT_CREATING, ids=str)
def test_a_file_that_is_no_reservoir_is_an_error_and_stays_untouched(cli, db, command):
    db.write_text("a shopping list\n" * 100)
    assert cli(*command, "--db", db).error
    assert db.read_text() == "a shopping list\n" * 100


@pytest.mark.parametrize("command", WITHOUT_CREATING, ids=str)
def test_only_serve_and_append_change_the_stored_limits(cli, db, buffer, monkeypatch, command):
    bury(buffer, 1)
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_ROWS", "99")
    assert cli(*command, "--db", db).status == 0
    assert buffer.snapshot().limits.max_pending_rows == 4


def test_status_draws_each_quotas_utilization(cli, db, buffer):
    buffer.append_many([1, 2, 3])
    lines = [" ".join(line.split()) for line in cli("status", "--db", db).out.splitlines()]
    assert lines[0] == "Admitting"
    assert f"Pending rows {'█' * 15}{'░' * 5} 75% 3 of 4" in lines
    assert f"Pending bytes {'░' * 20} 0% 3 B of 1 GiB" in lines


def test_status_gives_the_reason_for_refusing_and_what_to_do(cli, db, buffer):
    buffer.append_many([1, 2, 3, 4])
    out = cli("status", "--db", db).out
    assert "Refusing: pending_rows" in out
    assert buffer.snapshot().action in out


def test_status_copes_with_limits_that_are_off_or_zero(cli, db):
    limits = Limits(max_pending_rows=0, max_pending_bytes=None, reserve_bytes=None)
    Reservoir.open(db, limits=limits).close()
    out = cli("status", "--db", db).out
    assert all(text in out for text in ("100%  0 of 0", "0 B, no limit", "reserve off"))


def test_status_as_json_is_the_snapshot(cli, db, buffer):
    buffer.append(b"12345")
    figures = json.loads(cli("status", "--json", "--db", db).out)
    assert figures.keys() == buffer.snapshot().as_dict().keys()
    assert (figures["pending_rows"], figures["pending_bytes"]) == (1, 5)


def test_watch_redraws_a_terminal_until_ctrl_c(db, buffer):
    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([screen], [], [], 30)[0], seen
            seen += os.read(screen, 65536)

    screen, terminal = pty.openpty()
    command = [*COMMAND, "status", "--watch", "--db", db]
    process = subprocess.Popen(command, stdout=terminal, env=environment({"TERM": "xterm"}))
    try:
        read_until(b"0 of 4")
        buffer.append_many([1, 2, 3, 4])
        read_until(b"Refusing: pending_rows")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)


def test_dead_letters_are_listed_a_page_at_a_time(cli, db, buffer):
    assert cli("dead-letters", "list", "--db", db).out == "No dead letters.\n"
    bury(buffer, "a", "b", "c")
    buffer.append("pending")
    first = cli("dead-letters", "list", "--db", db, "--limit", 2)
    assert [line.split()[0] for line in first.out.splitlines()] == ["SEQ", "1", "2"]
    assert "400 Bad Request" in first.out
    assert "--after 2" in first.err
    rest = cli("dead-letters", "list", "--db", db, "--limit", 1, "--after", 2, "--json")
    assert (json.loads(rest.out)["body"], rest.err) == ('"c"', "")


def test_show_gives_the_details_or_the_exact_bytes(cli, db, buffer):
    body = b"\xff\x00binary\r\n"
    bury(buffer, NewEvent(body, key="order-1", headers={"x-kind": "push"}))
    show = ("dead-letters", "show", 1, "--db", db)
    assert all(text in cli(*show).out for text in ("order-1", "x-kind: push", r"\xff\x00binary"))
    assert cli(*show, "--raw").out.encode(errors="surrogateescape") == body
    assert base64.b64decode(json.loads(cli(*show, "--json").out)["body_base64"]) == body


def test_show_does_not_offer_a_neighbour_for_a_seq_that_is_no_dead_letter(cli, db, buffer):
    bury(buffer, "a", "b")
    buffer.purge([1])
    assert "no dead letter has seq 1" in cli("dead-letters", "show", 1, "--db", db).error


def test_raw_bytes_are_never_written_to_a_terminal(cli, db, buffer, monkeypatch):
    bury(buffer, HOSTILE.encode())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    outcome = cli("dead-letters", "show", 1, "--raw", "--db", db)
    assert "redirect" in outcome.error
    assert outcome.out == ""


@pytest.mark.parametrize("command", ["list", "list --json", "show 1", "show 1 --json"])
def test_event_text_cannot_command_the_terminal(cli, db, buffer, command):
    bury(buffer, NewEvent(HOSTILE.encode(), key="\u202e[/]"), error=f"{HOSTILE}\nforged row")
    out = cli("dead-letters", *command.split(), "--db", db).out
    assert out.replace("\n", "").isprintable()
    assert "[bold red]x[/] :smile:" in out
    assert "\nforged" not in out


def test_an_owners_name_is_not_markup(cli, db):
    Reservoir.open(db, owner="[red]x[/] :smile:").close()
    assert "[red]x[/] :smile:" in cli("status", "--db", db).out


def test_an_error_that_quotes_a_name_cannot_command_the_terminal(cli):
    assert cli("status", "--db", f"{HOSTILE}\n.db").error[:-1].isprintable()


def test_redrive_and_purge_touch_only_the_named_dead_letters(cli, db, buffer):
    bury(buffer, "a", "b", "c")
    assert cli("dead-letters", "redrive", 1, 1, "--db", db).out == "Redrove 1 dead letter.\n"
    assert cli("dead-letters", "purge", 3, "--db", db).out == "Purged 1 dead letter.\n"
    assert (seqs(buffer, "pending"), seqs(buffer, "dead_letter")) == ([1], [2])


@pytest.mark.parametrize("verb", ["redrive", "purge"])
@pytest.mark.parametrize("selection", [(), (1, "--all"), (7,)])
def test_an_unclear_or_wrong_selection_fails_and_moves_nothing(cli, db, buffer, verb, selection):
    bury(buffer, "a")
    assert cli("dead-letters", verb, *selection, "--db", db).error
    assert seqs(buffer, "dead_letter") == [1]


def test_redriving_more_than_fits_says_how_many_are_left(cli, db, buffer):
    bury(buffer, "a", "b", "c")
    buffer.append_many([1, 2])
    outcome = cli("dead-letters", "redrive", "--all", "--db", db)
    assert (outcome.status, outcome.out) == (75, "Redrove 2 dead letters.\n")
    assert "1 dead letter left: pending_rows: 4 events are pending" in outcome.error
    outcome = cli("dead-letters", "redrive", "--all", "--db", db)
    assert (outcome.status, outcome.out) == (75, "Redrove 0 dead letters.\n")
    assert "1 dead letter left: pending_rows" in outcome.error


def test_a_dead_letter_that_can_never_fit_is_named_and_waiting_is_not_advised(cli, db, buffer):
    bury(buffer, "a", "b" * 100, "c")
    Reservoir.open(db, limits=Limits(max_pending_bytes=50)).close()
    outcome = cli("dead-letters", "redrive", "--all", "--db", db)
    assert (outcome.status, outcome.out) == (1, "Redrove 1 dead letter.\n")
    assert "2 dead letters left: event_too_large: dead letter 2 " in outcome.error


def test_prune_removes_what_retention_allows_and_nothing_pending(cli, db):
    with Reservoir.open(db, retention=Retention(delivered=0), auto_maintain=False) as buffer:
        buffer.append_many(range(5001))
        buffer.ack(buffer.claim(5000))
        assert "After:  1 pending, 0 delivered" in cli("prune", "--db", db).out
        assert buffer.snapshot().delivered_rows == 0


def test_check_reports_a_wrong_ledger_and_leaves_it_as_evidence(cli, db, buffer):
    buffer.append("a")
    assert cli("check", "--db", db) == (0, "No problems found.\n", "")
    with closing(apsw.Connection(str(db))) as by_hand:
        by_hand.execute("UPDATE reservoir_ledger SET pending_rows = 3")
    for _ in range(2):
        outcome = cli("check", "--db", db)
        assert "found 1 problem" in outcome.error
        assert "ledger" in outcome.out


def test_a_backup_opens_with_the_same_events_and_is_never_overwritten(cli, db, buffer, tmp_path):
    buffer.append(b"first")
    assert cli("backup", "copy.db", "--db", db).status == 0
    buffer.append(b"second")
    assert "copy.db" in cli("backup", "copy.db", "--db", db).error
    with Reservoir.open(tmp_path / "copy.db") as copy:
        assert [event.body for event in copy.events()] == [b"first"]


def test_salvage_exits_with_1_only_if_something_was_lost_and_names_it(cli, db):
    with Reservoir.open(db) as buffer:
        buffer.append_many([b"first", b"second", b"third"])
    whole = cli("salvage", "whole.db", "--db", db)
    assert whole[:2] == (0, "Wrote whole.db with 3 events. Nothing was lost.\n")
    assert "Copying events of default" in whole.err
    db.write_bytes(db.read_bytes().replace(b"second", b"secone"))
    part = cli("salvage", "part.db", "--db", db)
    assert (part.status, "(seqs: 2)" in part.out, "with 2 events" in part.out) == (1, True, True)
    assert cli("check", "--db", "part.db").status == 0
    assert "never overwrites" in cli("salvage", "part.db", "--db", db).error


def test_a_bug_is_one_line_too(cli, db, monkeypatch):
    monkeypatch.setattr(Reservoir, "open", lambda *_, **__: 1 / 0)
    outcome = cli("status", "--db", db)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert "ZeroDivisionError" in outcome.err


def test_a_command_loads_no_slow_library_that_it_does_not_need(db, buffer):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "status", "--json", "--db", db]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)
    assert " reservoir.cli.status" in result.stderr
    slow = ("aiohttp", "uvloop", "prometheus_client", "rich", "apsw.ext")
    assert [name for name in slow if f" {name}\n" in result.stderr] == []


@pytest.mark.parametrize(
    "arguments, shown", [("append a.jsonl", "1 event"), ("salvage new.db", "Copying events")]
)
def test_a_terminal_is_shown_bars(cli, db, buffer, monkeypatch, tmp_path, arguments, shown):
    buffer.append(b"one")
    (tmp_path / "a.jsonl").write_text("{}\n")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    outcome = cli(*arguments.split(), "--db", db)
    assert (outcome.status, shown in outcome.err, "━" in outcome.err) == (0, True, True)


def test_a_redrive_that_storage_stops_halfway_says_how_many_moved(cli, db, buffer, monkeypatch):
    bury(buffer, "a", "b", "c")
    step = dead_letters.redrive_next

    def fail_second_step(write, name, after):
        if after:
            raise apsw.IOError("disk I/O error")
        return step(write, name, after)

    monkeypatch.setattr(dead_letters, "STEP_BYTES", 6)
    monkeypatch.setattr(dead_letters, "redrive_next", fail_second_step)
    outcome = cli("dead-letters", "redrive", "--all", "--db", db)
    assert (outcome.status, buffer.snapshot().pending_rows) == (75, 2)
    assert "stopped after 2 dead letters" in outcome.error
