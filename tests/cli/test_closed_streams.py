"""A command may be started without standard input, output or error, as by `>&-`."""

import subprocess
import sys

import pytest

from reservoir import Reservoir
from tests.support.server import COMMAND, Server, environment


def closing(redirections):
    return "sh", "-c", f'exec "$@" {redirections}', "sh"


def test_an_export_that_nobody_can_read_fails_and_claims_nothing(db):
    with Reservoir.open(db) as buffer:
        buffer.append(b"one")
    command = [*closing(">&-"), *COMMAND, "events", "export", "--db", db]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "Error: standard output is closed\n")


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("stdout", "events show 1 --raw"),
        ("stdout", "dead-letters show 1 --raw"),
        ("stdin", "append -"),
        ("stdin", "events import -"),
    ],
)
def test_a_command_that_needs_a_closed_stream_says_so(cli, db, monkeypatch, name, arguments):
    monkeypatch.setattr(sys, f"__{name}__", None)
    assert "put is closed" in cli(*arguments.split(), "--db", db).error
    assert not db.exists()


def test_a_server_needs_neither_input_nor_output(db):
    with Server(db, prefix=closing("<&- >&-")) as server:
        assert server.post("/v1/events", {}).status == 202
        assert server.stop() == 0, server.log


def test_an_append_needs_no_standard_error(db, stored, tmp_path):
    (file := tmp_path / "a.jsonl").write_text("{}")
    command = [*closing("2>&-"), *COMMAND, "append", file, "--db", db]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, stored()) == (0, "Appended 1 event.\n", [b"{}"])
