"""A door's settings, checked: who posts to a stream, and how that is proved."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from reservoir.model.batches import HEADER_NAME
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import PATH
from reservoir.model.limits import checked_integer
from reservoir.senders import signatures
from reservoir.senders.header_rules import check_storable, describes_the_request
from reservoir.senders.signatures import Scheme
from reservoir.senders.table import SENDERS

ALGORITHMS = ("sha1", "sha256", "sha384", "sha512")
_PLACEHOLDER = re.compile(r"\w*(\.\.\.|…)|\$\{\w+\}|\$[A-Z_]+|<[\w -]+>")


@dataclass(frozen=True, kw_only=True)
class Door:
    """Lets one sender post to a stream at `/in/NAME`, just as it would to the service.

    Give it to `HttpSettings` to take the requests, and to `HttpSink` to sign them afresh.
    """

    sender: str
    secrets: Sequence[str] = field(default=(), repr=False)
    paths: Sequence[str] = ()
    key_header: str | None = None
    key_field: str | None = None
    reply_status: int = 200
    reply_body: str | None = None
    public_url: str | None = field(default=None, repr=False)
    token_header: str | None = None
    signature_header: str | None = None
    signature_algorithm: str = "sha256"
    signature_encoding: Literal["hex", "base64"] = "hex"
    signature_prefix: str = ""

    def __post_init__(self) -> None:
        if self.sender not in SENDERS:
            raise InvalidRequest(f"sender must be one of {', '.join(SENDERS)}")
        for name in ("secrets", "paths"):
            if isinstance(getattr(self, name), str):
                raise InvalidRequest(f"{name} must be a list, not one string")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        self._check_secrets()
        self._check_senders_own_settings()
        self._check_keys()
        if not all(map(PATH.fullmatch, self.paths)):
            raise InvalidRequest("paths must each look like /v1/traces, with no query or wildcard")
        checked_integer("reply_status", self.reply_status, 200, 299)
        if self.reply_body and self.reply_status in (204, 205):
            raise InvalidRequest(f"reply_body cannot be sent with the status {self.reply_status}")
        _ = self._scheme  # it has checks of its own

    @cached_property
    def _scheme(self) -> Scheme | None:
        """None for a sender that signs nothing."""
        match self.sender:
            case "github":
                return signatures.GitHub(self.secrets)
            case "stripe":
                return signatures.Stripe(self.secrets)
            case "slack":
                return signatures.Slack(self.secrets)
            case "standard":
                return signatures.Standard(self.secrets)
            case "shopify":
                return signatures.BodyHmac(self.secrets, "X-Shopify-Hmac-Sha256", encoding="base64")
            case "twilio":
                return signatures.Twilio(self.secrets, _checked_url(self.public_url))
            case "hmac":
                return self._own_hmac()
        return None

    def _own_hmac(self) -> Scheme:
        if self.signature_header is None:
            raise InvalidRequest("the sender hmac needs signature_header")
        if self.signature_algorithm not in ALGORITHMS:
            raise InvalidRequest(f"signature_algorithm must be one of {', '.join(ALGORITHMS)}")
        if self.signature_encoding not in ("hex", "base64"):
            raise InvalidRequest("signature_encoding must be hex or base64")
        if not re.fullmatch("([!-~][ -~]*)?", self.signature_prefix):
            raise InvalidRequest("signature_prefix must be ASCII text, such as sha256=")
        how = self.signature_algorithm, self.signature_encoding, self.signature_prefix
        return signatures.BodyHmac(self.secrets, self.signature_header, *how)

    def _check_secrets(self) -> None:
        if self.sender == "none" and self.secrets:
            raise InvalidRequest("the sender none checks no secret; to check one, use token")
        if self.sender != "none" and not self.secrets:
            raise InvalidRequest(f"the sender {self.sender} needs secrets")
        pattern, wanted = SENDERS[self.sender].secret
        for number, secret in enumerate(self.secrets, 1):
            if isinstance(secret, str) and _PLACEHOLDER.fullmatch(secret):
                advice = "No variable is expanded here" if "$" in secret else "Put in the real one"
                raise InvalidRequest(
                    f"secret number {number} is a placeholder, which anyone could guess. {advice}"
                )
            if not (isinstance(secret, str) and secret.strip() and re.fullmatch(pattern, secret)):
                raise InvalidRequest(f"secret number {number} must be {wanted}")

    def _check_senders_own_settings(self) -> None:
        owners = {setting: name for name, each in SENDERS.items() for setting in each.settings}
        for each in fields(self):
            owner = owners.get(each.name, self.sender)
            if owner != self.sender and getattr(self, each.name) != each.default:
                raise InvalidRequest(f"{each.name} is for the sender {owner}, not {self.sender}")
        for setting in ("token_header", "signature_header"):
            name = getattr(self, setting)
            if name is not None and (
                not HEADER_NAME.fullmatch(name) or describes_the_request(name)
            ):
                raise InvalidRequest(f"{setting} must be the name of a header of the sender's own")

    def _check_keys(self) -> None:
        if self.key_header is not None:
            if self.key_field is not None:
                raise InvalidRequest("key_header and key_field cannot both give the key")
            check_storable("key_header", self.key_header)
            if self.key_header.lower() == (self.token_header or "").lower():
                raise InvalidRequest("key_header is the token's header, and no token is stored")
        if self.key_field is not None and not re.fullmatch(
            r"[^.\"\\]+(\.[^.\"\\]+)*", self.key_field
        ):
            raise InvalidRequest("key_field must be a field's name, or a path such as data.id")


def _checked_url(text: str | None) -> str:
    try:
        url = urlsplit(text or "")
        if text and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    except ValueError:
        pass
    raise InvalidRequest(
        "the sender twilio needs public_url: the door's whole URL, as Twilio calls it, such as "
        "https://example.com/in/sms"
    )
