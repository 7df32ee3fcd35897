"""The `ars` command."""

import json
import re
import socket
import subprocess
import sys
from dataclasses import asdict, replace
from typing import NamedTuple

import pytest

from ars_adapter.cli import main, server_process
from ars_adapter.recovery.planning import time_text
from reservoir import Reservoir
from reservoir.http import HttpSettings
from tests.ars.harness import BY, contents, count, populate
from tests.ars.legacy_values import saved, small
from tests.ars.serving import COMMAND, ArsServer
from tests.support.links import linked_services


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, location, capsys):
    """Runs a command on account acme. `flags` may name another place or account."""

    def command(name, *flags):
        usual = {"--data": tmp_path / "data", "--objects": location}
        if name == "accounts":
            del usual["--data"]
        elif name != "serve" and "--all" not in flags:
            usual["--account"] = "acme"
        where = [f"{flag}={value}" for flag, value in usual.items() if flag not in flags]
        with pytest.raises(SystemExit) as exited:
            main([name, *map(str, [*where, *flags])])
        return Ran(exited.value.code or 0, *capsys.readouterr())

    return command


@pytest.fixture
def mirrored(ars):
    """A store with a snapshot, and a tail after it."""
    populate(ars)
    ars.alarm()
    ars.board.upsert(id="late", title="After the snapshot", provenance=BY)
    ars.alarm()
    return ars


@pytest.fixture
def old_value(tmp_path):
    (tmp_path / "state.json").write_bytes(saved(small()))
    return tmp_path / "state.json"


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("stdout", "export-unmirrored"),
        ("stdout", "board-export"),
        ("stdout", "mcp"),
        ("stdin", "import-legacy -"),
    ],
)
def test_a_command_that_needs_a_closed_stream_says_so(command, monkeypatch, name, arguments):
    monkeypatch.setattr(sys, f"__{name}__", None)
    ran = command(*arguments.split())
    assert (ran.status, ran.err.endswith("put is closed\n")) == (1, True)


def test_restore_brings_an_account_back_and_never_overwrites(command, mirrored, tmp_path):
    refusal = command("restore")
    assert (refusal.status, "never overwrites" in refusal.err) == (1, True)
    ran = command("restore", "--data", tmp_path / "new")
    assert ran.status == 0
    assert "2  board_items" in ran.out
    assert "replay changes" in ran.err
    assert contents(tmp_path / "new" / "acme.db") == contents(mirrored)


def test_a_damaged_tail_is_named_by_verify_fails_a_restore_and_is_mended_by_a_snapshot(
    command, mirrored, bucket, tmp_path
):
    assert command("verify").status == 0
    key = bucket.listed("changes/acme/")[-1]
    bucket.damage(key)

    verified, restored = command("verify"), command("restore", "--data", tmp_path / "new")
    assert (verified.status, key in verified.out) == (1, True)
    assert (restored.status, key in restored.err) == (1, True)
    assert list((tmp_path / "new").iterdir()) == []

    assert command("snapshot", "--collection-grace", "1ms").status == 0
    assert command("verify").status == 0
    assert command("restore", "--data", tmp_path / "new").status == 0


def test_a_restore_that_finds_a_body_missing_makes_the_store_and_still_fails(
    command, mirrored, bucket, tmp_path
):
    bucket.lose(key := bucket.listed("blobs/acme/")[0])
    ran = command("restore", "--data", tmp_path / "new")
    assert (ran.status, key in ran.out) == (1, True)
    assert contents(tmp_path / "new" / "acme.db") == contents(mirrored)


def test_all_accounts_are_handed_over_listed_verified_and_restored(
    command, mirrored, open_store, bucket, tmp_path
):
    other = open_store("other", account="other")
    other.board.upsert(id="a", title="Not mirrored yet", provenance=BY)
    assert command("hand-over", "--all").out.count("Handed over") == 2
    listed = command("accounts").out.splitlines()
    assert [(line.split()[0], line.endswith("handed over")) for line in listed] == [
        ("acme", True),
        ("other", True),
    ]
    assert f"change {mirrored.status().watermark} at " in listed[0]
    verified = command("verify", "--all", "--data", tmp_path / "new")
    assert (verified.status, verified.out.count("Nothing was compared")) == (0, 2)

    bucket.damage(bucket.listed("changes/acme/")[-2])
    ran = command("restore", "--all", "--data", tmp_path / "new")
    assert (ran.status, "1 of 2 accounts failed: acme" in ran.err) == (1, True)
    assert contents(tmp_path / "new/other.db") == contents(other)


@pytest.mark.parametrize("spelling", ["{seq}", " {seq} ", "{time}", "{time_in_lower_case}"])
def test_a_copy_is_restored_until_a_change_or_a_time(command, mirrored, clock, tmp_path, spelling):
    seq, expected, time = (
        mirrored.status().watermark,
        contents(mirrored),
        time_text(clock.time() * 1e3),
    )
    clock.advance(5)
    mirrored.board.upsert(id="later", title="Later", provenance=BY)
    mirrored.alarm()
    until = spelling.format(seq=seq, time=time, time_in_lower_case=time.lower())
    ran = command("restore", "--copy", "--until", until, "--data", tmp_path / "new")
    assert (ran.status, "read-only copy" in ran.out) == (0, True)
    assert contents(tmp_path / "new/acme.db") == expected


def test_a_fenced_store_exports_what_it_never_mirrored(command, mirrored, restored):
    mirrored.board.upsert(id="lost", title="Zoë\n\x1b[2J", provenance=BY)
    restored()
    ran = command("export-unmirrored")
    rows = [json.loads(line)["row"] for line in ran.out.splitlines()]
    assert (rows[0]["title"], ran.err) == ("Zoë\n\x1b[2J", f"Exported {len(rows)} changes.\n")


def test_a_snapshot_goes_to_an_empty_location_only_when_told_to(command, ars, tmp_path):
    ars.board.upsert(id="a", title="A", provenance=BY)
    ars.alarm()
    (empty := tmp_path / "empty").mkdir()
    refusal = command("snapshot", "--objects", empty)
    assert (refusal.status, "--afresh" in refusal.err) == (1, True)
    assert list(empty.iterdir()) == []
    assert command("snapshot", "--objects", empty, "--afresh").status == 0
    assert command("restore", "--objects", empty, "--data", tmp_path / "new").status == 0
    assert count(tmp_path / "new" / "acme.db", "board_items") == 1


def test_import_mirrors_at_once_and_says_when_it_is_a_repeat(command, old_value, restored):
    assert "Imported 10 records" in command("import-legacy", old_value).out
    assert "imported before" in command("import-legacy", old_value).out
    assert restored().board.export()["markdown"] == command("board-export").out
    assert "Fix Zoë's login" in command("board-export").out


def test_an_import_that_cannot_be_mirrored_says_so_and_a_repeat_finishes_it(
    command, old_value, location, restored
):
    location.mkdir()
    (location / ".incoming").write_text("a file where uploads need a directory")
    ran = command("import-legacy", old_value)
    assert (ran.status, "imported, but not yet mirrored" in ran.err) == (75, True)
    (location / ".incoming").unlink()
    assert command("import-legacy", old_value).status == 0
    assert count(restored(), "sessions") == 1


def test_a_mistake_is_one_line_that_names_it_and_makes_no_file(command, old_value, tmp_path):
    for arguments, status, naming in [
        (["verify"], 1, "there is no database"),
        (["board-export"], 1, "ars restore"),
        (["snapshot"], 1, "there is no database"),
        (["restore", "--until", "soon"], 2, "the number of a change"),
        (["restore", "--until", "2026-01-31T12:00"], 2, "with its zone"),
        (["restore", "--all", "--until", "5"], 2, "takes a time"),
        (["hand-over", "--all", "--account", "a"], 2, "either --account"),
        (["hand-over", "--all"], 1, "no account was found"),
        (["restore"], 75, "no such directory"),
        (["restore", "--account", "../up"], 2, "account must be"),
        (["restore", "--objects", "ftp://user:hunter2@localhost/x"], 2, "objects must be"),
        (["import-legacy", tmp_path / "absent.json"], 2, "absent.json"),
        (["import-legacy", __file__], 2, "not valid JSON"),
        (["import-legacy", old_value, "--max-body-bytes", 100], 2, "larger than 100 bytes"),
        (["serve", "--alarm-interval", "0"], 2, "--alarm-interval"),
        (["serve", "--alarm-interval", "off"], 2, "--alarm-interval"),
        (["serve", "--resident-rows", "1.500"], 2, "--resident-rows"),
        (["serve", "--resident-bytes", "1,5GB"], 2, "--resident-bytes"),
        (["serve", "--max-open-accounts", "0"], 2, "--max-open-accounts"),
        (["import-legacy", old_value, "--resident-rows", "0"], 2, "resident_rows must be"),
        (["serve", "--tls-cert", tmp_path / "absent.pem"], 2, "--tls-cert"),
        (["serve", "--operate-token", "my", "hunter2"], 2, "extra argument"),
        (["serve", "--data", ""], 2, "--data"),
        (["verify", "--account", "a", "--account", "b"], 2, "--account is given more than once"),
        (["snapshot", "--account", "--afresh"], 2, "--account has no value"),
        (["serve", "--operate-token", "off", "--max-accounts", "x"], 2, "--operate-token"),
    ]:
        ran = command(*arguments)
        assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1), ran
        assert naming in ran.err
        assert "hunter2" not in ran.err
    assert list(tmp_path.iterdir()) == [old_value]


@pytest.mark.parametrize(
    ("name", "value"), [("ARS_OPERATOR_TOKEN", "x"), ("ARS_OPERATE_TOKEN", "")]
)
def test_a_misspelt_or_empty_token_stops_the_server(command, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    ran = command("serve", "--port", 0)
    assert (ran.status, name in ran.err) == (2, True)


def test_a_port_in_use_is_named(tmp_path, location):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        arguments = ["serve", "--data", tmp_path, "--objects", location, "--port", port]
        ran = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, f"port {port}" in ran.stderr) == (2, True)


@pytest.fixture
def served(command, monkeypatch):
    """The settings with which `serve` would run."""

    def served(*flags):
        calls = []
        monkeypatch.setattr(server_process, "run", calls.append)
        ran = command("serve", *flags)
        assert ran.status == 0, ran.err
        return calls[0]

    return served


def test_the_defaults_that_help_shows_are_the_real_ones(command, served):
    def figures(*flags):
        settings = served(*flags)
        keep_alive = settings.keep_alive or HttpSettings().keep_alive_seconds
        return asdict(replace(settings.for_server(), clock=None, objects=None)), keep_alive

    text = " ".join(command("serve", "--help").out.split())
    shown = re.findall(r"(--[a-z-]+) (?:N|SIZE|TIME)\b[^[]*\[default: (.*?)\]", text)
    assert len(shown) == 17
    for flag, default in shown:
        assert figures(flag, default) == figures()
        assert figures(flag, "7") != figures()


def test_a_flag_beats_the_environment_and_amounts_read_as_people_type_them(served, monkeypatch):
    monkeypatch.setenv("ARS_ALARM_INTERVAL", "500ms")
    monkeypatch.setenv("ARS_RESIDENT_ROWS", "1")
    settings = served(
        *("--resident-rows", "2_000", "--resident-bytes", "1.5 gib", "--verify-interval", "OFF"),
        *("--reserve-bytes", "off"),
    ).for_server()
    assert settings.alarm_interval_seconds == 0.5
    assert (settings.retention.max_rows, settings.retention.max_bytes) == (2000, 3 * 2**29)
    assert settings.verify_interval_seconds is settings.limits.reserve_bytes is None


def test_allowed_hosts_add_up(served, monkeypatch):
    assert served("--allowed-hosts", "a,b", "--allowed-hosts", "c").allowed_hosts == ("a", "b", "c")
    monkeypatch.setenv("ARS_ALLOWED_HOSTS", "a b, c")
    assert served().allowed_hosts == ("a", "b", "c")


def test_what_kubernetes_and_docker_set_for_a_service_is_no_setting(command, served, monkeypatch):
    for name, value in linked_services("ARS").items():
        monkeypatch.setenv(name, value)
    assert "there is no database" in command("verify").err
    assert served().port == 8471
    monkeypatch.setenv("ARS_METRICS_PORT", "9000")
    assert "unknown setting ARS_METRICS_PORT" in command("verify").err


@pytest.mark.parametrize("source", ["flags", "variables", "lower-case variables"])
def test_values_are_spelt_as_for_the_reservoir_command(command, old_value, monkeypatch, source):
    typed = {
        "max-pending-bytes": "512M",
        "max-pending-rows": "Off",
        "reserve-bytes": "0",
        "snapshot-interval": "1H30m",
    }
    flags = []
    for name, text in typed.items():
        variable = f"ARS_{name.replace('-', '_').upper()}"
        if source == "flags":
            flags += [f"--{name}", text]
        else:
            monkeypatch.setenv(variable if source == "variables" else variable.lower(), text)
    ran = command("import-legacy", old_value, *flags)
    assert ran.status == 0, ran.err
    with Reservoir.open(old_value.parent / "data" / "acme.db", read_only=True) as outbox:
        limits = outbox.snapshot().limits
    assert (limits.max_pending_bytes, limits.max_pending_rows) == (512_000_000, None)
    assert limits.reserve_bytes == 0


def test_a_quota_of_zero_refuses_writes_for_now(command, old_value):
    ran = command("import-legacy", old_value, "--max-pending-rows", "0")
    assert (ran.status, "pending_rows" in ran.err) == (75, True), ran


def test_a_command_ignores_the_variables_of_flags_that_it_lacks(
    command, mirrored, monkeypatch, tmp_path
):
    monkeypatch.setenv("ARS_MAX_PENDING_ROWS", "7")
    monkeypatch.setenv("ARS_PORT", "not a port")
    monkeypatch.setenv("ARS_INSTANCE_CREDENTIALS", "false")
    assert command("board-export").status == 0
    with Reservoir.open(tmp_path / "data" / "acme.db", read_only=True) as outbox:
        assert outbox.snapshot().limits.max_pending_rows != 7


def test_an_error_keeps_the_advice_that_was_written_for_it(command, mirrored, old_value):
    ran = command("import-legacy", old_value)
    assert (ran.status, "Import into a new account." in ran.err) == (1, True), ran


def test_a_missing_flag_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["restore", "--account", "acme"])
    assert "Missing option '--data'" in capsys.readouterr().err


def test_starting_loads_no_slow_library_and_no_command_of_the_core():
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert " reservoir.cli.kit.values" in loaded
    slow = ("pydantic", "aiohttp", "rich", "reservoir.cli.group")
    assert [name for name in slow if f" {name}\n" in loaded] == []


def test_sighup_rotates_the_servers_tokens_and_a_bad_file_leaves_them(tmp_path):
    def status(token, path="/v1/tools"):
        return server.get(path, {"Authorization": f"Bearer {token}"}).status

    (tokens := tmp_path / "tokens").write_text("old\n")
    flags = ("--operate-token-file", tokens, "--scrape-token", "s", "--consume-token", "c")
    with ArsServer(tmp_path / "data", tmp_path / "objects", *flags, "--log-format=json") as server:
        assert [status("s"), status("s", "/metrics"), status("c", "/metrics")] == [403, 200, 200]
        tokens.write_text("new\nnewer\n")
        assert server.reload() is None
        tokens.write_text("")
        assert "has no secret" in server.reload()
        assert [status(token) for token in ("old", "new", "newer")] == [401, 200, 200]
        metrics = server.get("/metrics", {"Authorization": "Bearer s"}).body
        assert b"ars_config_last_reload_successful 0" in metrics
        assert server.stop() == 0
        assert [json.loads(line)["message"] for line in server.log.splitlines()][-1] == "stopped"
