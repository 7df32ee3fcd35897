"""The six webhook senders. Each signs and judges with its maker's SDK, where there is one."""

import base64
import hashlib
import hmac
import json
import time
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from reservoir.http import Door
from tests.http.client import FORM, JSON

PUBLIC_URL = "https://hooks.example.com/in/twilio"


class Sent(NamedTuple):
    body: bytes
    headers: dict
    query: str = ""

    def to(self, door):
        """The arguments of a client's `post`."""
        return f"/in/{door}{self.query and '?'}{self.query}", self.body, self.headers


class Maker:
    """The SDKs are imported late, since together they take two seconds."""

    settings = ()

    def __init__(self, secret=None):
        self.secret = secret or self.usual_secret

    def __repr__(self):
        return self.name

    def door(self, *secrets):
        return Door(sender=self.sender, secrets=secrets or [self.secret], **dict(self.settings))

    def event(self, number, attempt=0, seconds_ago=0):
        """A signed request. Each attempt at one event has another body, as Stripe's have."""
        fields = {"id": f"evt_{number}", "event_id": f"Ev{number}", "attempt": attempt}
        body = json.dumps(fields | {"text": "naïve"}, ensure_ascii=False, indent=1).encode()
        at = int(time.time()) - seconds_ago
        return Sent(body, JSON | self.sign(body, f"key-{number}", at))

    def accepts(self, sent):
        headers = {name.lower(): value for name, value in sent.headers.items()}
        return self.judge(sent._replace(headers=headers))


class GitHub(Maker):
    name = sender = "github"
    usual_secret = "an ordinary phrase, with a comma"

    def sign(self, body, key, at):
        named = {"X-GitHub-Event": "push", "X-GitHub-Delivery": key}
        return named | {
            "X-Hub-Signature": self._mac("sha1", body),
            "X-Hub-Signature-256": self._mac("sha256", body),
        }

    def judge(self, sent):
        wanted = self.sign(sent.body, sent.headers["x-github-delivery"], 0)
        return all(sent.headers.get(name.lower()) == value for name, value in wanted.items())

    def _mac(self, algorithm, body):
        return f"{algorithm}={hmac.digest(self.secret.encode(), body, algorithm).hex()}"


class Shopify(Maker):
    name = sender = "shopify"
    usual_secret = "shpss_for_the_tests_alone"

    def sign(self, body, key, at):
        mac = base64.b64encode(hmac.digest(self.secret.encode(), body, "sha256")).decode()
        named = {"X-Shopify-Topic": "orders/create", "X-Shopify-Webhook-Id": key}
        return named | {"X-Shopify-Hmac-Sha256": mac}

    def judge(self, sent):
        wanted = self.sign(sent.body, sent.headers["x-shopify-webhook-id"], 0)
        return all(sent.headers.get(name.lower()) == value for name, value in wanted.items())


class Stripe(Maker):
    name = sender = "stripe"
    usual_secret = "whsec_forTheTestsAlone"

    def sign(self, body, key, at):
        from stripe import WebhookSignature

        header = WebhookSignature.generate_signature_header(body.decode(), self.secret, at)
        return {"Stripe-Signature": header}

    def judge(self, sent):
        import stripe

        try:
            stripe.Webhook.construct_event(sent.body, sent.headers["stripe-signature"], self.secret)
        except stripe.SignatureVerificationError:
            return False
        return True


class Slack(Maker):
    name = sender = "slack"
    usual_secret = "51ac0000f0e7e575"

    def sign(self, body, key, at):
        signature = self._sdk().generate_signature(timestamp=str(at), body=body)
        return {"X-Slack-Request-Timestamp": str(at), "X-Slack-Signature": signature}

    def judge(self, sent):
        return self._sdk().is_valid_request(sent.body, sent.headers)

    def _sdk(self):
        from slack_sdk.signature import SignatureVerifier

        return SignatureVerifier(self.secret)


class Standard(Maker):
    name = sender = "standard"
    usual_secret = "whsec_Zm9yLXRoZS10ZXN0cy1hbG9uZQ=="
    family = "webhook"

    def sign(self, body, key, at):
        signature = self._sdk().sign(key, datetime.fromtimestamp(at, UTC), body.decode())
        parts = {"id": key, "timestamp": str(at), "signature": signature}
        return {f"{self.family}-{part}": value for part, value in parts.items()}

    def judge(self, sent):
        from standardwebhooks import WebhookVerificationError

        try:
            self._sdk().verify(sent.body, sent.headers)
        except WebhookVerificationError:
            return False
        return True

    def _sdk(self):
        from standardwebhooks import Webhook

        return Webhook(self.secret)


class Svix(Standard):
    name = family = "svix"

    def _sdk(self):
        from svix.webhooks import Webhook

        return Webhook(self.secret)


class Twilio(Maker):
    name = sender = "twilio"
    usual_secret = "7e57000000000000000000000000a10e"
    settings = (("public_url", PUBLIC_URL),)

    def event(self, number, attempt=0, seconds_ago=0, url=PUBLIC_URL):
        """Odd events are forms, and even ones JSON."""
        fields, query = {"Body": f"naïve & {attempt}", "Empty": "", "Sid": f"SM{number}"}, "a=b%20c"
        if number % 2:
            body, headers = urlencode(fields).encode(), FORM
        else:
            body, headers, fields = json.dumps(fields).encode(), JSON, {}
            query += f"&bodySHA256={hashlib.sha256(body).hexdigest()}"
        signature = self._sdk().compute_signature(f"{url}?{query}", fields)
        own = {"X-Twilio-Signature": signature, "I-Twilio-Idempotency-Token": f"key-{number}"}
        return Sent(body, headers | own, query)

    def judge(self, sent):
        text = sent.body.decode()
        signed = text if "bodySHA256" in sent.query else dict(parse_qsl(text, True))
        signature = sent.headers["x-twilio-signature"]
        return self._sdk().validate(f"{PUBLIC_URL}?{sent.query}", signed, signature)

    def _sdk(self):
        from twilio.request_validator import RequestValidator

        return RequestValidator(self.secret)


MAKERS = [GitHub(), Stripe(), Slack(), Shopify(), Twilio(), Standard(), Svix()]
TIMED = [maker for maker in MAKERS if maker.sender in ("stripe", "slack", "standard")]
# Every sender's rules for a secret allow it.
OTHER_SECRET = "whsec_b3RoZXItc2VjcmV0"
