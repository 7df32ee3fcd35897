"""A bad `AWS_*` variable is named at start, and a panic of the client is an outage."""

import traceback

import pytest

from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.objects import open_objects
from tests.ars.harness import refused


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2\n"),
        ("AWS_ACCESS_KEY_ID", "\ufeffhunter2"),
        ("AWS_ACCESS_KEY_ID", "hunter2\udcff"),
        ("AWS_ACCESS_KEY_ID", "“hunter2”"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2\r"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2 "),
        ("AWS_SECRET_ACCESS_KEY", '"hunter2"'),
        ("AWS_SESSION_TOKEN", "hunter2\nhunter2"),
        ("AWS_REGION", "US East (hunter2)"),
        ("AWS_ENDPOINT_URL", ""),
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000"),
        ("AWS_ENDPOINT_URL", "https://"),
        ("AWS_ENDPOINT_URL", "https://<hunter2>.localhost"),
        ("AWS_ENDPOINT_URL", "https://id:hunter2@127.0.0.1"),
        ("AWS_ENDPOINT_URL", "https://127.0.0.1:99999"),
        ("AWS_ENDPOINT_URL_S3", "https://127.0.0.1/?key=hunter2"),
        ("AWS_CONDITIONAL_PUT", "disabled"),
        ("AWS_CONDITIONAL_PUT", "hunter2"),
        ("AWS_UNSIGNED_PAYLOAD", "hunter2"),
        ("AWS_CHECKSUM_ALGORITHM", "hunter2"),
        ("AWS_SERVER_SIDE_ENCRYPTION", "hunter2"),
    ],
    ids=ascii,
)
def test_a_bad_setting_is_named_at_start_and_never_shown(s3_url, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with refused("invalid_request") as caught:
        open_objects(s3_url)
    assert caught.value.detail.startswith(name) and " or AWS_" not in caught.value.detail
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_region_auto_needs_an_endpoint(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "auto")
    open_objects(s3_url)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with refused("invalid_request", "AWS_REGION must be the name of a region"):
        open_objects(s3_url)


def test_variables_of_other_programs_are_left_alone(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_PAGER", "less \n")
    assert list(open_objects(s3_url).keys("a/")) == []


@pytest.mark.parametrize(
    "use",
    [
        lambda store: list(store.read("a/key")),
        lambda store: list(store.keys("a/")),
        lambda store: store.create("a/key", b""),
        lambda store: store.delete("a/key"),
    ],
    ids=["read", "keys", "create", "delete"],
)
def test_a_panic_of_the_client_is_an_outage(s3_url, monkeypatch, use):
    # A real panic, from a setting that is let past the check at start.
    monkeypatch.setattr("ars_adapter.objects.aws_settings.AwsSettings._check_text", lambda *_: None)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester\n")
    monkeypatch.setenv("RUST_BACKTRACE", "0")
    with alarm_path(), pytest.raises(ObjectsUnreachable, match="InvalidHeaderValue"):
        use(open_objects(s3_url))
