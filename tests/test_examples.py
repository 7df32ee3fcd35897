"""The programs in `examples/`, under real servers with three workers."""

import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import psutil
import pytest

from reservoir import Reservoir
from tests.support import free_port
from tests.support.server import Endpoint, environment, wait_for

EXAMPLES = Path(__file__).parents[1] / "examples"
QUOTA = 200
STACKS = {
    "fastapi": (
        "-m uvicorn fastapi_app:app --workers 3 --port {}",
        "-m reservoir work worker:ship --db orders.db --max-failures 5",
    ),
    "flask": ("-m gunicorn flask_app:app --preload -w 3 -b 127.0.0.1:{}", "-m worker"),
}


@contextmanager
def running(command, folder, name):
    path = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    with (folder / name).open("w") as out, (folder / "log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=folder,
            env=environment({"PYTHONPATH": path, "HOME": str(folder)}),
            stdout=out,
            stderr=log,
            process_group=0,
        )
    try:
        yield process
        process.terminate()
        assert process.wait(30) == 0, (folder / "log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def workers_with_the_file_open(server):
    children = psutil.Process(server.pid).children()
    return sum(any(f.path.endswith(".db-wal") for f in each.open_files()) for each in children)


@pytest.mark.parametrize("stack", STACKS)
def test_three_workers_fill_the_quota_exactly_refuse_the_rest_and_are_drained(stack, tmp_path):
    serve, work = STACKS[stack]
    app = Endpoint(free_port())

    def post(number):
        order = {"id": str(UUID(int=number)), "total": "19.90"}
        return app.post("/orders", order, {"Idempotency-Key": order["id"]})

    def all_have_answered():
        with suppress(ConnectionError):
            assert {reply.status for reply in threads.map(post, [0] * 12)} == {202}
            return workers_with_the_file_open(server) == 3

    with (
        ThreadPoolExecutor(12) as threads,
        running(serve.format(app.port), tmp_path, "a") as server,
    ):
        wait_for(all_have_answered, "three workers", 90)
        replies = list(threads.map(post, range(QUOTA + 60)))
        assert Counter(reply.status for reply in replies) == {202: QUOTA, 503: 60}
        for refusal in (reply for reply in replies if reply.status == 503):
            assert refusal.headers["Retry-After"] == "1"
            assert refusal.headers["Content-Type"] == "application/problem+json"
            assert refusal.json()["reason"] == "pending_rows"

        with Reservoir.open(tmp_path / "orders.db") as buffer, running(work, tmp_path, "shipped"):
            wait_for(lambda: not buffer.snapshot().pending_rows, "the worker", 90)
            totals = buffer.snapshot().streams["default"]
        assert (totals.total_accepted, totals.total_acknowledged) == (QUOTA, QUOTA)
        assert post(QUOTA + 60).status == 202

    accepted = [UUID(int=n) for n, reply in enumerate(replies) if reply.status == 202]
    shipped = sorted((tmp_path / "shipped").read_text().splitlines())
    assert shipped == [f"shipped {each} for 19.90" for each in accepted]


def test_each_example_is_short():
    lengths = {file.name: len(file.read_text().splitlines()) for file in EXAMPLES.glob("*.py")}
    assert len(lengths) == 3 and max(lengths.values()) < 40, lengths
