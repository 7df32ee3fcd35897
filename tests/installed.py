"""Install the package in a new environment, and have both commands do their main job there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.ars.serving import ArsServer
from tests.support.server import Server

ROOT = Path(__file__).parents[1]


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


def built_wheel():
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    return next(Path("dist").glob("*.whl"))


def use_reservoir(command):
    with Server("events.db", command=[command]) as server:
        assert server.post("/v1/events", b"event").status == 202
        parts = [f"/static/{file.name}" for file in ROOT.glob("reservoir/http/static/*.*s")]
        assert parts
        for path in ("/", *parts, "/openapi.json", "/metrics"):
            assert server.get(path).status == 200, path
        claim = server.post("/v1/claims").json()
        assert claim["events"][0]["body"] == "event"
        assert server.post(f"/v1/claims/{claim['token']}/ack").json() == {"count": 1}
        assert server.stop() == 0
    run(command, "check", "--db", "events.db")


def use_ars(command):
    with ArsServer("data", "objects", command=[command]) as server:
        item = {"id": "a", "title": "Installed", "provenance": {"actor": "test"}}
        assert server.call("board_upsert", **item).status == 200
        assert server.stop() == 0
    shutil.rmtree("data")
    where = ("--data", "data", "--objects", "objects", "--account", "acme")
    run(command, "restore", *where)
    assert b"Installed" in run(command, "board-export", *where)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="from the last commit, not a wheel")
    from_git = parser.parse_args().git
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        source = f"git+{ROOT.as_uri()}" if from_git else built_wheel()
        run(sys.executable, "-m", "venv", "env")
        run("env/bin/pip", "install", "--quiet", "--disable-pip-version-check", source)
        assert len(list(Path("env").glob("lib/*/site-packages/[ar][re]s*/py.typed"))) == 2
        use_reservoir("env/bin/reservoir")
        use_ars("env/bin/ars")
    print(f"Both commands work, installed from {source}.")


if __name__ == "__main__":
    main()
