"""`reservoir work`."""

import json
import signal
import subprocess
import sys

import pytest

from reservoir import Reservoir

HANDLERS = """
import os, time

def picky(event):
    event.json()["sku"]

async def count(events):
    print(len(events))

def signalled(event):
    os.kill(os.getpid(), event.json())
    time.sleep(0.3)

not_a_function = 3
"""


@pytest.fixture
def work(tmp_path, db):
    (tmp_path / "jobs.py").write_text(HANDLERS)

    def run(*arguments):
        # -P keeps the folder off the import path, as it is for the installed command.
        command = [sys.executable, "-P", "-m", "reservoir", "work", "--db", db, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


@pytest.fixture
def buffer(db):
    with Reservoir.open(db) as buffer:
        yield buffer


def test_a_poison_event_is_set_aside_and_its_traceback_logged(work, buffer):
    buffer.append_many([{"sku": 1}, {}])
    done = work("jobs:picky", "--until-empty", "--max-failures", "2", "--log-format", "json")
    assert done.returncode == 0
    assert [event.state for event in buffer.events()] == ["delivered", "dead_letter"]
    entries = [json.loads(line) for line in done.stderr.splitlines()]
    [traceback] = [entry["traceback"] for entry in entries if "traceback" in entry]
    assert "jobs.py" in traceback and traceback.endswith("KeyError: 'sku'")


def test_a_stream_is_taken_in_batches(work, buffer):
    buffer.stream("orders").append_many(range(25))
    flags = ["--stream", "Orders", "--batch-events", "10", "--batch-bytes", "1KiB", "--ordered"]
    assert work("jobs:count", "--until-empty", *flags).stdout.split() == ["10", "10", "5"]


@pytest.mark.parametrize(
    ("number", "flags", "status"),
    [(signal.SIGTERM, [], 0), (signal.SIGHUP, [], 0), (signal.SIGINT, ["--until-empty"], 1)],
)
def test_a_signal_lets_the_call_under_way_finish(work, buffer, number, flags, status):
    buffer.append_many([int(number)] * 2)
    done = work("jobs:signalled", "--ordered", *flags)
    assert done.returncode == status
    assert done.stderr.endswith("1 event pending\n" if status else "stopped\n")
    assert [event.state for event in buffer.events()] == ["delivered", "pending"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["jobs.py"], "as module:function"),
        (["jobs.py:picky"], "as module:function"),
        (["nowhere:f"], "No module named 'nowhere'"),
        (["jobs:missing"], "no attribute 'missing'"),
        (["jobs:not_a_function"], "is not a function"),
        (["jobs:picky", "--max-failures", "0"], "max_failures must be"),
        (["jobs:picky", "--until-empty"], "there is no reservoir"),
    ],
)
def test_a_mistake_is_named_and_makes_no_file(work, cli, db, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    outcome = cli("work", "--db", db, *arguments)
    assert outcome.status != 0 and message in outcome.err.splitlines()[-1]
    assert not db.exists()
