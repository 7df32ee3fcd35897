"""Both commands do what was typed or say why not, whatever a container's runtime adds."""

from pathlib import Path

import pytest
from click import UsageError

from reservoir import Reservoir
from reservoir.cli.settings import CliSettings
from reservoir.cli.sources import load_settings
from tests.support.links import linked_services


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("serve --forward-to nats://a/hunter2 --forward-to=nats://b/c", "--forward-to is given"),
        ("serve --forward-ordered --no-forward-ordered", "--forward-ordered is given"),
        ("serve --config a.toml --config b.toml", "--config is given"),
        ("append - --skip 1 --skip 2", "--skip is given"),
        ("dead-letters list --db a.db --db b.db", "--db is given"),
        ("serve --ingest-token --allow-unprotected", "--ingest-token has no value"),
        ("serve --github-secret --port=0", "--github-secret has no value"),
    ],
)
def test_a_flag_that_would_be_lost_is_an_error(cli, arguments, cause):
    outcome = cli(*arguments.split())
    assert (outcome.status, cause in outcome.error) == (2, True)
    assert "hunter2" not in outcome.error


def test_a_flag_may_be_repeated_with_the_same_value(cli, db):
    Reservoir.open(db).close()
    assert cli("status", "--db", db, "--json", "--db", db, "--json").status == 0


@pytest.mark.parametrize(
    "setting, given",
    [
        ("forward_headers", ("X-Tag: 1", "x-tag: 2")),
        ("forward_headers", {"X-Tag": ["a", "b"]}),
        ("forward_headers", {"X-Tag": True}),
        ("ingest_token", "off"),
        ("ingest_token", False),
        ("github_secret", 1.10),
        ("keep_headers", False),
        ("max_pending_bytes", "0.0001KB"),
    ],
)
def test_a_value_that_would_mean_something_else_is_refused(parsed, setting, given):
    with pytest.raises(UsageError, match=setting.replace("_", "-")):
        parsed(setting, given)


def test_a_variable_counts_in_any_letter_case_but_only_once(cli, monkeypatch):
    Path("a.toml").write_text("port = 'x'")
    monkeypatch.setenv("reservoir_config", "a.toml")
    assert "port in a.toml" in cli("status").error
    monkeypatch.setenv("RESERVOIR_CONFIG", "b.toml")
    assert "RESERVOIR_CONFIG is set twice" in cli("status").error


def test_what_kubernetes_and_docker_set_for_a_service_is_no_setting(monkeypatch, tmp_path):
    for name, value in linked_services("RESERVOIR").items():
        monkeypatch.setenv(name, value)
    assert load_settings({}, None).named(CliSettings) == []
    (config := tmp_path / "a.toml").write_text("port = 9")
    assert load_settings({}, config).port == 9


@pytest.mark.parametrize(
    "name", ["PROT", "SERVICE_HOSTS", "METRICS_PORT", "PORT_NUMBER", "DB_NAME", "DB_ENV_FILE"]
)
def test_a_misspelt_setting_among_them_is_still_an_error(monkeypatch, name):
    for each, value in (linked_services("RESERVOIR") | {f"RESERVOIR_{name}": "9000"}).items():
        monkeypatch.setenv(each, value)
    with pytest.raises(UsageError, match=f"unknown setting RESERVOIR_{name} "):
        load_settings({}, None)
