"""The ways in which senders sign a request. Each scheme can verify one, and sign one afresh.

A problem is logged and sent to the client, so it never quotes a signature or a secret.
"""

import base64
import hashlib
import hmac
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import cast
from urllib.parse import parse_qs, urlsplit

from msgspec import Struct

from reservoir.model.errors import InvalidRequest
from reservoir.senders.fields import FORM, form_fields, media_type

_TOLERANCE_SECONDS = 300


class Message(Struct, frozen=True):
    """A request, as far as any signature covers it. `headers` must ignore letter case."""

    headers: Mapping[str, str]
    body: bytes
    path: str = ""  # below the door
    query: str = ""


class Scheme(ABC):
    """Any of its keys admits. Where only one signature fits, the first key makes it."""

    headers: tuple[str, ...]  # a signed request has at least one of these
    covers: tuple[str, ...] = ()  # the other headers that it signs as they are, in lower case

    def __init__(self, secrets: Sequence[str]) -> None:
        self._keys = [self._key_in(secret) for secret in secrets]

    @abstractmethod
    def problem_with(self, message: Message) -> str | None:
        """None if it is validly signed."""

    @abstractmethod
    def sign(self, message: Message) -> dict[str, str]:
        """The headers that replace those of the signature that it arrived with."""

    def _key_in(self, secret: str) -> bytes:
        return _bytes(secret)


class BodyHmac(Scheme):
    """One header holds an HMAC of the body."""

    def __init__(
        self,
        secrets: Sequence[str],
        header: str,
        algorithm: str = "sha256",
        encoding: str = "hex",
        prefix: str = "",
    ) -> None:
        super().__init__(secrets)
        self.headers = (header,)
        self._algorithm, self._is_hex, self._prefix = algorithm, encoding == "hex", prefix

    def problem_with(self, message: Message) -> str | None:
        fold = str.lower if self._is_hex else str
        expected = (fold(self._signature(key, message.body)) for key in self._keys)
        return _mismatch(self.headers[0], [fold(message.headers[self.headers[0]])], expected)

    def sign(self, message: Message) -> dict[str, str]:
        return {self.headers[0]: self._signature(self._keys[0], message.body)}

    def _signature(self, key: bytes, body: bytes) -> str:
        digest = hmac.digest(key, body, self._algorithm)
        return self._prefix + (digest.hex() if self._is_hex else _base64(digest))


class GitHub(BodyHmac):
    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__(secrets, "X-Hub-Signature-256", prefix="sha256=")
        self._older = BodyHmac(secrets, "X-Hub-Signature", "sha1", prefix="sha1=")

    def sign(self, message: Message) -> dict[str, str]:
        older = self._older.sign(message) if "X-Hub-Signature" in message.headers else {}
        return super().sign(message) | older


class Stripe(Scheme):
    headers = ("Stripe-Signature",)

    def problem_with(self, message: Message) -> str | None:
        parts = [
            part.strip().partition("=") for part in message.headers[self.headers[0]].split(",")
        ]
        timestamp = next((value for name, _, value in parts if name == "t"), "")
        offered = [value for name, _, value in parts if name == "v1"]
        expected = self._signatures(timestamp, message.body)
        return _mismatch(self.headers[0], offered, expected) or _stale(self.headers[0], timestamp)

    def sign(self, message: Message) -> dict[str, str]:
        signatures = self._signatures(timestamp := _now(), message.body)
        return {self.headers[0]: ",v1=".join((f"t={timestamp}", *signatures))}

    def _signatures(self, timestamp: str, body: bytes) -> Iterable[str]:
        return (_sha256(key, f"{timestamp}.", body).hex() for key in self._keys)


class Slack(Scheme):
    headers = ("X-Slack-Signature",)
    _TIME = "X-Slack-Request-Timestamp"

    def problem_with(self, message: Message) -> str | None:
        timestamp, offered = message.headers.get(self._TIME, ""), message.headers[self.headers[0]]
        expected = (self._signature(key, timestamp, message.body) for key in self._keys)
        return _mismatch(self.headers[0], [offered], expected) or _stale(self._TIME, timestamp)

    def sign(self, message: Message) -> dict[str, str]:
        signature = self._signature(self._keys[0], timestamp := _now(), message.body)
        return {self._TIME: timestamp, self.headers[0]: signature}

    def _signature(self, key: bytes, timestamp: str, body: bytes) -> str:
        return "v0=" + _sha256(key, f"v0:{timestamp}:", body).hex()


class Standard(Scheme):
    """Standard Webhooks. Svix sends them under the names that it had before the standard."""

    _FAMILIES = ("webhook", "svix")
    headers = tuple(f"{family}-signature" for family in _FAMILIES)
    ID_HEADERS = tuple(f"{family}-id" for family in _FAMILIES)
    covers = ID_HEADERS

    def problem_with(self, message: Message) -> str | None:
        signed = (family for family in self._FAMILIES if f"{family}-signature" in message.headers)
        problems = [self._problem_in(family, message) for family in signed]
        if all(problems):
            return problems[0]
        # Or the id that was not signed could be taken for the key, and be signed on the way out.
        if len({message.headers[name] for name in self.ID_HEADERS if name in message.headers}) > 1:
            return "webhook-id and svix-id differ"
        return None

    def sign(self, message: Message) -> dict[str, str]:
        """Svix's SDK prefers any `svix-*` header, so each family that has one is made whole."""
        message_id = next(filter(None, map(message.headers.get, self.ID_HEADERS)), "")
        timestamp = _now()
        signatures = " ".join(self._signatures(message_id, timestamp, message.body))
        fresh = {"id": message_id, "timestamp": timestamp, "signature": signatures}
        return {
            f"{family}-{part}": value
            for family in self._FAMILIES
            if any(f"{family}-{part}" in message.headers for part in fresh)
            for part, value in fresh.items()
        }

    def challenge_response(self, challenge: str) -> str:
        """The answer to an endpoint's verification. Its key is derived, and signs nothing else."""
        return "v1," + _base64(_sha256(_sha256(self._keys[0], "wev-v1"), challenge))

    def _problem_in(self, family: str, message: Message) -> str | None:
        message_id = message.headers.get(f"{family}-id", "")
        timestamp = message.headers.get(f"{family}-timestamp", "")
        if not message_id or not message_id.isprintable():
            return f"{family}-id is missing, or is not text"
        # A sender that is changing its secret signs with both the old one and the new.
        header = f"{family}-signature"
        expected = self._signatures(message_id, timestamp, message.body)
        return _mismatch(header, message.headers[header].split(), expected) or _stale(
            f"{family}-timestamp", timestamp
        )

    def _signatures(self, message_id: str, timestamp: str, body: bytes) -> Iterable[str]:
        start = f"{message_id}.{timestamp}."
        return ("v1," + _base64(_sha256(key, start, body)) for key in self._keys)

    def _key_in(self, secret: str) -> bytes:
        """The prefix and the padding are optional."""
        encoded = secret.strip().removeprefix("whsec_").rstrip("=")
        try:
            key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            key = b""
        if not key:
            raise InvalidRequest("a Standard Webhooks secret is whsec_ followed by base64")
        return key


class Twilio(Scheme):
    """It signs the URL and a form's fields. For any other body, the URL has the body's hash."""

    headers = ("X-Twilio-Signature",)
    _SETTINGS = "X-Twilio-Webhooks-Signature-Settings"

    def __init__(self, secrets: Sequence[str], public_url: str) -> None:
        super().__init__(secrets)
        url = urlsplit(public_url)
        # Twilio leaves out any credentials, and signs a port in some products but not in others.
        typed = url.netloc.rpartition("@")[2]
        host = typed.removesuffix(f":{url.port}")
        port = url.port or (443 if url.scheme == "https" else 80)
        hosts = dict.fromkeys((typed, host, f"{host}:{port}"))
        self._urls = [f"{url.scheme}://{each}{url.path}" for each in hosts]

    def problem_with(self, message: Message) -> str | None:
        if (fields := self._fields(message)) is None:
            return "the body is neither a form nor the one that bodySHA256 names"
        expected = (self._signature(k, u, message, fields) for k in self._keys for u in self._urls)
        problem = _mismatch(self.headers[0], [message.headers[self.headers[0]]], expected)
        return problem and f"{problem}, or Twilio does not call public_url, {self._urls[0]}"

    def sign(self, message: Message) -> dict[str, str]:
        fields = self._fields(message) or ""
        return {self.headers[0]: self._signature(self._keys[0], self._urls[0], message, fields)}

    def _fields(self, message: Message) -> str | None:
        """What is signed after the URL. None if the signature would not cover the body."""
        if hashes := parse_qs(message.query).get("bodySHA256"):
            return "" if hashes == [hashlib.sha256(message.body).hexdigest()] else None
        if message.body and media_type(message.headers.get("Content-Type", "")) != FORM:
            return None
        fields = form_fields(message.body)
        return None if fields is None else "".join(map("".join, sorted(set(fields))))

    def _signature(self, key: bytes, url: str, message: Message, fields: str) -> str:
        url = url.rstrip("/") + message.path if message.path else url
        signed = url + (message.query and f"?{message.query}") + fields
        is_newer = "HMAC_SHA256" in message.headers.get(self._SETTINGS, "").upper()
        return _base64(hmac.digest(key, _bytes(signed), "sha256" if is_newer else "sha1"))


def one_or_more(setting: str, secrets: str | Sequence[str] | None) -> tuple[str, ...]:
    """A secret, or several while it is being rotated. Only None stands for none."""
    if secrets is None:
        return ()
    found = tuple(secrets) if isinstance(secrets, list | tuple) else (secrets,)
    if not found or not all(isinstance(each, str) and each for each in found):
        raise InvalidRequest(f"{setting} must be text that is not empty, or a list of such")
    return cast("tuple[str, ...]", found)


def is_among(offered: Iterable[str], expected: Iterable[str]) -> bool:
    """Each comparison takes a time that tells nothing of where the two differ."""
    offers = [_bytes(each) for each in offered]
    return any(hmac.compare_digest(o, each) for each in map(_bytes, expected) for o in offers)


def _mismatch(header: str, offered: Iterable[str], expected: Iterable[str]) -> str | None:
    return (
        None if is_among(offered, expected) else f"{header} does not match the body and the secret"
    )


def _stale(header: str, timestamp: str) -> str | None:
    if not re.fullmatch(r"[0-9]{1,15}", timestamp):
        return f"{header} must have whole seconds since 1970"
    if abs(int(_now()) - int(timestamp)) > _TOLERANCE_SECONDS:
        return f"{header} is more than {_TOLERANCE_SECONDS} s from this server's clock"
    return None


def _sha256(key: bytes, start: str, body: bytes = b"") -> bytes:
    mac = hmac.new(key, _bytes(start), "sha256")
    mac.update(body)
    return mac.digest()


def _now() -> str:
    return str(int(time.time()))


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
