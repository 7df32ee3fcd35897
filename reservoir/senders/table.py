"""What is known of each sender."""

from typing import NamedTuple

from reservoir.model.limits import MIB
from reservoir.model.streams import OwnSettings

# Senders retry for up to three days.
_KEYS_SECONDS = 7 * 86400.0
_TWIML = '<?xml version="1.0" encoding="UTF-8"?><Response/>'


class Sender(NamedTuple):
    own_headers: tuple[str, ...] = ("*",)  # `*` matches any characters
    key_headers: tuple[str, ...] = ()
    key_field: str | None = None
    # A pattern that its secrets match, and what to say of one that does not. The patterns rule out
    # the other credentials that lie beside the right one in the sender's console.
    secret: tuple[str, str] = (".+", "text")
    settings: tuple[str, ...] = ()  # those of `Door` that no other sender has
    reply_body: str | None = None
    max_event_bytes: int | None = None

    def usual_settings(self) -> OwnSettings:
        """What its stream gets, unless that says otherwise."""
        limits = {"max_event_bytes": self.max_event_bytes} if self.max_event_bytes else {}
        return OwnSettings(limits, {"keys": _KEYS_SECONDS})


SENDERS = {
    "github": Sender(
        ("X-GitHub-*", "X-Hub-Signature*"),
        ("X-GitHub-Delivery",),
        secret=("(?!gh[pousr]_|github_pat_).+", "the webhook's secret, not an access token"),
        max_event_bytes=25 * MIB,
    ),
    "stripe": Sender(
        ("Stripe-*",),
        key_field="id",
        secret=(r"whsec_[^\s,]+", "the endpoint's signing secret (whsec_...), not an API key"),
    ),
    "slack": Sender(
        ("X-Slack-*",),
        key_field="event_id",
        secret=(r"(?!xox[a-z][-.]|xapp-)[^\s,]+", "the app's signing secret, not a token"),
    ),
    "shopify": Sender(
        ("X-Shopify-*",),
        ("X-Shopify-Webhook-Id",),
        secret=(r"(?!shp(at|ca|pa)_)[^\s,]+", "the app's client secret, not an access token"),
    ),
    "twilio": Sender(
        ("X-Twilio-*", "I-Twilio-*", "X-Home-Region"),
        ("I-Twilio-Idempotency-Token",),
        secret=(r"(?!(AC|SK)[0-9a-f]{32}$)[^\s,]+", "the auth token, not a SID"),
        settings=("public_url",),
        reply_body=_TWIML,
    ),
    "standard": Sender(("webhook-*", "svix-*"), ("webhook-id", "svix-id")),
    "hmac": Sender(
        settings=(
            "signature_header",
            "signature_algorithm",
            "signature_encoding",
            "signature_prefix",
        )
    ),
    "token": Sender(
        secret=("[!-~]+", "visible ASCII characters, with no space"), settings=("token_header",)
    ),
    "none": Sender(),
}
