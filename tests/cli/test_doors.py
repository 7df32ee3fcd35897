"""A door's settings, as `serve` reads them."""

import pytest
from click import UsageError

from reservoir import Reservoir
from reservoir.cli.sources import load_settings
from tests.forward.harness import Downstream, until
from tests.support.makers import Sent, Stripe
from tests.support.server import Server

SECRET = "hunter2-hunter2"


@pytest.fixture
def settings(tmp_path):
    def write(text):
        (path := tmp_path / "reservoir.toml").write_text(f"[streams.billing]\n{text}")
        return path

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('sender = "stripe"', "needs secrets"),
        (f'sender = "stripe"\nsecrets = ["sk_live_{SECRET}"]', "not an API key"),
        (f'sender = "twilio"\nsecrets = ["{SECRET}"]', "needs public_url"),
        (f'sender = "{SECRET}"', "github or stripe"),
        (f'secrets = ["{SECRET}"]', "secrets needs sender"),
        ('sender = "token"\nsecrets = []', "secrets"),
        ('sender = "token"\nsecrets = [""]', "secrets"),
        (f'sender = "token"\nsecrets = \'["{SECRET}"]\'', "secrets"),
        ('sender = "token"\nsecrets_file = "missing"', "no such file"),
        (f'sender = "token"\nsecrets = ["{SECRET}"]\nsecrets_file = "a"', "not both"),
        ('sender = "none"\ncopy_of = "default"', "a copy"),
    ],
)
def test_a_door_that_cannot_work_stops_the_start_with_its_name(cli, db, settings, text, message):
    outcome = cli("serve", "--db", db, "--config", settings(text))
    assert outcome.status == 2 and not db.exists()
    assert "billing" in outcome.error and message in outcome.error and SECRET not in outcome.error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "has no secret"),
        (f"# the old one\n{SECRET}".encode(), "line 1 .* is a comment"),
        (f"{SECRET}\n#\n".encode(), "line 2 .* is a comment"),
        (SECRET.encode("utf-16"), "not UTF-8"),
        (SECRET.encode("utf-16-le"), "line 1 .* is not text"),
        (bytes(100_000), "too large"),
    ],
    ids=["empty", "comment", "empty comment", "UTF-16", "UTF-16 with no mark", "large"],
)
def test_a_file_that_is_not_plainly_secrets_is_refused(settings, tmp_path, content, message):
    (file := tmp_path / "secrets").write_bytes(content)
    loaded = load_settings({}, settings(f'sender = "github"\nsecrets_file = "{file}"'))
    with pytest.raises(UsageError, match=message) as raised:
        loaded.streams["billing"].with_files_read()
    assert SECRET not in str(raised.value)


def test_secrets_are_the_same_from_a_list_a_file_or_the_environment(
    settings, tmp_path, monkeypatch
):
    def secrets(text):
        loaded = load_settings({}, settings(f'sender = "GitHub"\n{text}'))
        return loaded.streams["billing"].with_files_read().door().secrets

    (file := tmp_path / "secrets").write_bytes("\ufeffa,b \r\n\r\n#ç\r\n".encode())
    assert secrets(f'secrets_file = "{file}"') == ("a,b", "#ç")
    assert secrets('secrets = ["a,b", "\\u0023\\u00e7"]') == ("a,b", "#ç")
    monkeypatch.setenv("RESERVOIR_STREAMS__BILLING__SECRETS", "a,b\n#ç\n")
    assert secrets("") == ("a,b", "#ç")


async def test_a_copy_is_signed_with_its_originals_secrets(db, settings):
    with Reservoir.open(db) as buffer:
        buffer.stream("billing")
        buffer.stream("earlier", copy_of="billing")  # it stays one, though the settings do not say
    downstream, old = Downstream(), Stripe("whsec_old")
    await downstream.start()
    text = f"""sender = "stripe"
        secrets = ["{Stripe().secret}", "{old.secret}"]
        [streams.audit]
        copy_of = "billing"
        forward_to = "{downstream.url}"
        [streams.earlier]
        forward_to = "{downstream.url}"
        """
    try:
        with Server(db, "--config", settings(text)) as server:
            server.wait_for_log(r"\[streams.billing\] has no forward_to")
            assert server.post(*old.event(1).to("billing")).status == 200
            await until(lambda: len(downstream.taken) == 2)
    finally:
        await downstream.stop()
    assert all(Stripe().accepts(Sent(each.body, each.headers)) for each in downstream.taken)
