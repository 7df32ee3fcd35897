import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from click import UsageError

from reservoir import Limits, Reservoir, Retention
from reservoir.cli.group import serve
from reservoir.cli.kit.flags import flag_name
from reservoir.cli.kit.sections import Given
from reservoir.cli.settings import CliSettings, DoorSection
from reservoir.cli.sources import load_settings

SECRET = "hunter2-hunter2"


@pytest.fixture
def configure(cli, db):
    """Appends nothing, which applies the settings; gives the snapshot afterwards."""

    def apply(*flags):
        Path("empty.jsonl").touch()
        outcome = cli("append", "empty.jsonl", "--db", db, *flags)
        assert outcome.status == 0, outcome.err
        with Reservoir.open(db, read_only=True) as buffer:
            return buffer.snapshot()

    return apply


def config(content):
    Path("reservoir.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "--config", "reservoir.toml"


def test_a_flag_beats_the_environment_which_beats_the_file(configure, monkeypatch):
    file = config("max_event_bytes = 1\nmax_pending_rows = 1\nmax_pending_bytes = 1")
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_ROWS", "2")
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_BYTES", "2")
    limits = configure(*file, "--max-pending-bytes", 3).limits
    assert limits == Limits(max_event_bytes=1, max_pending_rows=2, max_pending_bytes=3)


def test_off_beats_a_value_from_a_weaker_source(configure, monkeypatch):
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_ROWS", "2")
    assert configure("--max-pending-rows", "OFF").limits.max_pending_rows is None


def test_only_the_named_limits_and_retention_change_in_the_file(configure):
    configure("--max-pending-rows", 7, "--max-event-bytes", "2KiB", "--delivered-retention", "5m")
    snapshot = configure("--max-event-bytes", "1MiB", "--keys-retention", "off")
    assert snapshot.limits == Limits(max_pending_rows=7)
    assert snapshot.retention == Retention(delivered=300, keys=None)


def test_a_file_as_an_editor_on_windows_saves_it_reads_the_same(configure, monkeypatch):
    config(b'\xef\xbb\xbf# limits\r\n\r\nMax-Pending-Rows = 5\r\nunknown_disk = "Refuse"')
    monkeypatch.setenv("RESERVOIR_CONFIG", "reservoir.toml")
    assert configure().limits == Limits(max_pending_rows=5, unknown_disk="refuse")


@pytest.mark.parametrize(
    "setting, given, meaning",
    [
        ("max_pending_bytes", "512MiB", 512 * 2**20),
        ("max_pending_bytes", "1.5 gb", 1_500_000_000),
        ("max_pending_bytes", "512M", 512_000_000),
        ("max_pending_bytes", "1.005KB", 1005),
        ("max_pending_bytes", "1_000MB", 10**9),
        ("max_pending_bytes", "1000\r", 1000),
        ("max_pending_bytes", "9007199254740993", 2**53 + 1),
        ("max_pending_rows", "1_000_000", 1_000_000),
        ("max_pending_rows", "0", 0),
        ("pending_retention", "4h", 14400),
        ("pending_retention", "1h 30m", 5400),
        ("pending_retention", "250ms", 0.25),
        ("pending_retention", 90, 90),
        ("forward_ordered", "Yes", True),
        ("ingest_token", "a,b", ("a,b",)),
        ("ingest_token", ["a", "b"], ("a", "b")),
        ("github_secret", "a\nb", ("a\nb",)),
        ("keep_headers", "A, B", ("A", "B")),
        ("keep_headers", ["A", "B,C"], ("A", "B", "C")),
        ("forward_reject_statuses", [400, "404"], {400, 404}),
        ("forward_reject_statuses", "", frozenset()),
        ("forward_headers", "A: 1, 2\r\nB:x:y", {"A": "1, 2", "B": "x:y"}),
        ("forward_headers", {"A": "1"}, {"A": "1"}),
    ],
)
def test_values_read_as_people_type_them(parsed, setting, given, meaning):
    assert parsed(setting, given) == meaning


@pytest.mark.parametrize(
    "setting, given",
    [
        *(("max_pending_bytes", text) for text in ("1,5GB", "1,000", "1 GB 2", "-1", "1.5", True)),
        *(("max_pending_rows", text) for text in ("1.5", "ten", "", ["1"])),
        *(("pending_retention", text) for text in ("1month", "-5s", "nan", "1h30", "1,5h")),
        ("max_batch_bytes", "off"),
        ("port", "65536"),
        ("durability", "none"),
        ("ingest_token", " "),
        ("ingest_token", []),
        ("ingest_token", ["a", ""]),
        ("forward_headers", "no colon"),
    ],
)
def test_a_value_that_could_be_misread_is_refused(parsed, setting, given):
    with pytest.raises(UsageError, match=f"^{flag_name(setting)}: expected "):
        parsed(setting, given)


def test_a_bad_value_is_blamed_on_its_source(cli, monkeypatch):
    assert "port in reservoir.toml: expected" in cli("status", *config('port = "x"')).error
    monkeypatch.setenv("RESERVOIR_PORT", "y")
    assert "RESERVOIR_PORT: expected" in cli("status", *config("port = 1")).error


def test_an_unknown_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("RESERVOIR_MAX_PENDING_ROW", "5")
    outcome = cli("status")
    assert outcome.status == 2
    assert re.search("RESERVOIR_MAX_PENDING_ROW .* mean RESERVOIR_MAX_PENDING_ROWS", outcome.error)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("max_pendng_rows = 5", "unknown setting max_pendng_rows in reservoir.toml; did you mean"),
        ("_env_file = 'x'", "unknown setting _env_file"),
        ("[limits]\nmax_pending_rows = 5", "unknown setting [limits]"),
        ("port = 1\nPORT = 2", "port is set twice"),
        ("\nreserve_bytes = 1GB", "line 2"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
        pytest.param("#" * 2**20 + "\n", "too large", id="large"),
    ],
)
def test_a_bad_file_names_the_cause(cli, content, cause):
    assert cause in cli("status", *config(content)).error


def test_a_missing_settings_file_is_not_passed_over(cli, db):
    assert "cannot read absent.toml" in cli("status", "--db", db, "--config", "absent.toml").error


def test_a_command_without_a_file_says_how_to_name_one(cli):
    assert "--db" in cli("status").error


@pytest.mark.parametrize(
    "setting, content, meaning",
    [
        ("ingest_token", "\ufeffa,b\r\n\r\n c \r\n", ("a,b", "c")),
        ("forward_to", "nats://t0ken@127.0.0.1/s\n", "nats://t0ken@127.0.0.1/s"),
        ("forward_headers", "A: Bearer x\nB: 1, 2", {"A": "Bearer x", "B": "1, 2"}),
    ],
)
def test_a_secret_can_be_in_a_file(tmp_path, setting, content, meaning):
    (file := tmp_path / "secret").write_text(content)
    settings = load_settings({f"{setting}_file": Given(str(file), "a flag")}, None)
    assert getattr(settings.with_files_read(), setting) == meaning


def test_whatever_holds_a_secret_has_a_file_form():
    declared = CliSettings.declared() | DoorSection.declared()
    kinds = ("SECRET", "URL", "'NAME: VALUE'")
    secret = [name for name, each in declared.items() if each.value_type.metavar.startswith(kinds)]
    assert len(secret) == 12 and all(f"{name}_file" in declared for name in secret)


def test_only_a_server_needs_to_read_the_files_of_secrets(configure):
    assert configure(*config('operate_token_file = "absent"\nmax_keys = 7')).retention.max_keys == 7


def test_the_repr_of_the_settings_holds_no_secret():
    assert SECRET not in repr(load_settings({"ingest_token": Given(SECRET, "a flag")}, None))


@pytest.mark.parametrize(
    "section",
    [each for each in (*CliSettings.__bases__, DoorSection) if each.target],
    ids=lambda s: s.target,
)
def test_everything_that_the_library_offers_is_a_setting(section):
    offered = inspect.signature(pkgutil.resolve_name(section.target).__init__).parameters
    keywords = {section.keyword(n) for n, each in section.declared().items() if not each.file_of}
    elsewhere = {"self", "access", "url", "door", "doors"}
    assert keywords == offered.keys() - elsewhere


def test_every_setting_is_a_flag_of_serve_and_is_in_the_manual():
    flags = {flag_name(setting) for setting in CliSettings.declared()}
    assert flags <= {name for param in serve.params for name in param.opts}
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    assert flags <= set(re.findall(r"`(--[a-z-]+)", manual))


def test_help_shows_the_librarys_own_defaults(cli):
    text = " ".join(cli("serve", "--help").out.split())
    assert "--max-event-bytes SIZE|off One event's size. [default: 1 MiB]" in text
    assert "How long an idle connection stays open. [default: 75s]" in text
    assert "--host NAME The address to listen on. [default: 127.0.0.1]" in text
