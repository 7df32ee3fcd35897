"""`ars mcp`, as a real process."""

import json
import signal
import subprocess
import sys

import pytest

from ars_adapter.cli import main
from tests.ars.harness import BY
from tests.ars.mcp_client import answer, sdk
from tests.ars.serving import COMMAND
from tests.support.server import environment

HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}


@pytest.fixture
def arguments(tmp_path, location):
    places = [f"--data={tmp_path / 'data'}", f"--objects={location}"]
    return ["mcp", "--account=acme", *places, "--alarm-interval=1h", "--max-body-bytes=9999"]


def line(**members):
    return json.dumps({"jsonrpc": "2.0", **members}, ensure_ascii=False).encode() + b"\r\n"


def upsert(title):
    arguments = {"id": "a", "title": title, "provenance": BY}
    return {"method": "tools/call", "params": {"name": "board_upsert", "arguments": arguments}}


OPENING = line(id=0, method="initialize", params=HELLO) + line(method="notifications/initialized")


async def test_what_the_official_client_wrote_is_mirrored_when_it_leaves(arguments, restored):
    server = sdk().StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], *arguments], env=environment()
    )
    async with sdk().Client(server) as agent:
        for title in ("First", "Last"):
            await answer(agent, "board_upsert", id="a", title=title, provenance=BY)
        assert (await answer(agent, "board_get", is_error=True, id="b"))["reason"] == "not_found"
    assert restored().call("board_get", {"id": "a"})["title"] == "Last"


def test_every_line_is_answered_even_if_it_is_bad_or_the_input_ends(arguments, restored):
    sdk()
    lines = [
        b"\xef\xbb\xbf" + OPENING,
        b"\r\n",
        line(id=1, **upsert("x" * 2**21)),
        line(**upsert("x" * 2**21), id="last"),
        line(id=2, **upsert("é")).decode().encode("latin-1"),
        b"hello\n",
        line(id=3, **upsert("Kept")).rstrip(),
    ]
    ran = subprocess.run([*COMMAND, *arguments], input=b"".join(lines), capture_output=True)
    assert ran.returncode == 0, ran.stderr
    answers = {each["id"]: each for each in map(json.loads, ran.stdout.splitlines())}
    assert {answers[id]["error"]["data"]["reason"] for id in (1, "last")} == {"event_too_large"}
    assert "not UTF-8" in answers[2]["error"]["message"]
    assert "not valid JSON" in answers[None]["error"]["message"]
    assert answers[3]["result"]["structuredContent"]["title"] == "Kept"
    assert restored().call("board_get", {"id": "a"})["title"] == "Kept"


def test_a_stop_ends_waiting_reads_and_fails_if_it_leaves_changes_unmirrored(
    arguments, ars, restored
):
    sdk()
    ars.call("board_upsert", {"id": "a", "title": "First", "provenance": BY})
    ars.alarm()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ars.call("board_upsert", {"id": "a", "title": "Stranded", "provenance": BY})
    restored()
    with subprocess.Popen([*COMMAND, *arguments], **pipes) as process:
        wait = {"name": "ars_log_read", "arguments": {"after_seq": 99, "wait_seconds": 60}}
        process.stdin.write(OPENING + line(id=1, method="tools/call", params=wait))
        process.stdin.write(line(id=2, method="ping"))
        process.stdin.flush()
        assert b"instructions" in process.stdout.readline()
        assert json.loads(process.stdout.readline())["id"] == 2
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.stdout.readline())["result"]["structuredContent"]["entries"] == []
        assert process.wait(timeout=30) == 1
        assert b"not mirrored" in process.stderr.read()


def test_without_the_extra_it_says_how_to_install_it(arguments, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "ars_adapter.server.mcp.tools", raising=False)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "pip install 'ingress-reservoir[mcp]'" in capsys.readouterr().err
    assert not (tmp_path / "data").exists()
