"""Settings that cannot work."""

import pytest

from reservoir import InvalidRequest
from reservoir.http import Door, HttpSettings

SECRET = "hunter2-hunter2"
TOKEN = {"sender": "token", "secrets": [SECRET]}
HMAC = {"sender": "hmac", "secrets": [SECRET], "signature_header": "X-Signature"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sender": "paypal"}, "sender must be one of github, stripe"),
        ({"sender": "github"}, "needs secrets"),
        ({"sender": "github", "secrets": SECRET}, "a list, not one string"),
        ({"sender": "github", "secrets": [SECRET, " "]}, "secret number 2"),
        ({"sender": "github", "secrets": [f"ghp_{SECRET}"]}, "not an access token"),
        ({"sender": "stripe", "secrets": [f"sk_test_{SECRET}"]}, "not an API key"),
        ({"sender": "stripe", "secrets": [f"whsec_a,whsec_{SECRET}"]}, "signing secret"),
        ({"sender": "slack", "secrets": [f"xoxb-{SECRET}"]}, "not a token"),
        ({"sender": "shopify", "secrets": [f"shpat_{SECRET}"]}, "not an access token"),
        ({"sender": "twilio", "secrets": ["AC" + "0" * 32]}, "not a SID"),
        ({"sender": "twilio", "secrets": [SECRET]}, "needs public_url"),
        ({"sender": "twilio", "secrets": [SECRET], "public_url": "/in/sms"}, "needs public_url"),
        ({"sender": "standard", "secrets": [f"whpk_{SECRET}"]}, "whsec_ followed by base64"),
        ({"sender": "stripe", "secrets": ["whsec_..."]}, "a placeholder"),
        ({"sender": "github", "secrets": ["${GH_SECRET}"]}, "a placeholder"),
        ({"sender": "none", "secrets": [SECRET]}, "checks no secret"),
        ({"sender": "token", "secrets": [f"Bearer {SECRET}"]}, "with no space"),
        (HMAC | {"signature_header": None}, "needs signature_header"),
        (HMAC | {"signature_header": "Content-Type"}, "a header of the sender's own"),
        (HMAC | {"signature_algorithm": "md5"}, "signature_algorithm must be"),
        (HMAC | {"signature_encoding": "base32"}, "hex or base64"),
        (HMAC | {"signature_prefix": "a\r\n"}, "signature_prefix must be"),
        (TOKEN | {"signature_header": "X-Signature"}, "for the sender hmac, not token"),
        (TOKEN | {"key_header": "X-Id", "key_field": "id"}, "cannot both"),
        (TOKEN | {"key_header": "Authorization"}, "carries a credential"),
        (TOKEN | {"key_header": "x-pass", "token_header": "X-Pass"}, "the token's header"),
        (TOKEN | {"key_field": "a..b"}, "key_field must be"),
        (TOKEN | {"reply_status": 404}, "reply_status"),
        (TOKEN | {"reply_status": 204, "reply_body": "ok"}, "cannot be sent with the status 204"),
        *((TOKEN | {"paths": [path]}, "paths must") for path in ("v1", "/*", "/a/../b", "/a?b")),
    ],
)
def test_a_setting_that_cannot_work_is_named_and_no_secret_is_repeated(settings, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        Door(**settings)
    assert SECRET not in str(raised.value)


def test_a_door_needs_a_streams_name_and_shows_no_secret():
    assert SECRET not in repr(HttpSettings(doors={"a": Door(**TOKEN)}))
    with pytest.raises(InvalidRequest, match="name"):
        HttpSettings(doors={"A/b": Door(**TOKEN)})
    with pytest.raises(InvalidRequest, match="to a Door"):
        HttpSettings(doors={"a": TOKEN})
