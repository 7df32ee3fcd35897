"""What a door makes of a request: its token, what is kept of it, and the reply. No I/O."""

import base64
import string
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_plus

from msgspec import Struct
from multidict import MultiMapping

from reservoir.model import batches
from reservoir.model.batches import Batch
from reservoir.model.events import Origin
from reservoir.model.json_text import problem_with
from reservoir.senders.door import Door
from reservoir.senders.fields import field_in, is_json
from reservoir.senders.header_rules import TRACING, KeptHeaders, may_pass_a_door
from reservoir.senders.signatures import Message, Slack, Standard, is_among
from reservoir.senders.table import SENDERS

_MAX_KEY_CHARACTERS = 1024
# A shorter secret could be in any header by chance.
_TELLING_SECRET_CHARACTERS = 8

Headers = MultiMapping[str]


class Reply(Struct, frozen=True):
    status: int
    headers: dict[str, str]
    body: bytes = b""


class Reception:
    def __init__(self, door: Door, also_kept: Sequence[str] = ()) -> None:
        self.door = door
        self.scheme = door._scheme
        sender = SENDERS[door.sender]
        self._key_headers, self._key_field = sender.key_headers, sender.key_field
        if door.key_header or door.key_field:
            self._key_headers = (door.key_header,) if door.key_header else ()
            self._key_field = door.key_field
        own = (*sender.own_headers, *self._key_headers, "User-Agent", *TRACING)
        self._kept = KeptHeaders((*own, *also_kept), may_pass_a_door)
        self._token_header = [door.token_header] if door.token_header else []
        self._telling = [s for s in door.secrets if len(s) >= _TELLING_SECRET_CHARACTERS]
        body = sender.reply_body if door.reply_body is None else door.reply_body
        self._fixed_reply = _fixed_reply(door.reply_status, body)

    def tokens_in(self, headers: Headers, query: str) -> list[str]:
        """Each that the request offers, wherever a shipper can put one."""
        scheme, _, value = headers.get("Authorization", "").partition(" ")
        found = [value.strip()] if scheme.lower() == "bearer" else []
        if scheme.lower() == "basic":
            with suppress(ValueError):
                found.append(base64.b64decode(value).decode("latin-1").partition(":")[2])
        for name in self._token_header:
            found += headers.getall(name, ())
        # A + is taken as it is: no token has a space.
        return found + [
            unquote(part.partition("=")[2]) for part in query.split("&") if _is_token(part)
        ]

    def knows(self, tokens: list[str]) -> bool:
        return is_among(tokens, self.door.secrets)

    def open_handshake(self, headers: Headers) -> Reply | None:
        """The reply to a request that is no event, and that its sender need not have signed."""
        if isinstance(self.scheme, Standard) and (challenge := headers.get("webhook-challenge")):
            response = self.scheme.challenge_response(challenge)
            return Reply(204, {"webhook-challenge-response": response})
        return None

    def signed_handshake(self, body: bytes) -> Reply | None:
        """The reply to a request that is no event, once its signature has been verified."""
        if isinstance(self.scheme, Slack) and field_in(body, "", "type") == "url_verification":
            return _reply(200, "text/plain", field_in(body, "", "challenge") or "")
        return None

    def batch(self, stream: str, method: str, headers: Headers, message: Message) -> Batch:
        """A proved request as an event. What cannot be stored is left out, and costs no event."""
        content_type = _value(headers, "Content-Type")
        origin = Origin(
            method=method,
            path=message.path,
            query=message.query and self._kept_query(message.query),
            encoding=_value(headers, "Content-Encoding"),
            has_content_type=content_type is not None,
            proof=None if self.door.sender == "none" else self.door.sender,
        )
        key = self._key(headers, message.body, content_type or "")
        kept = self._kept_headers(headers)
        return batches.whole(stream, message.body, key, content_type, kept, origin)

    def reply(self, headers: Headers) -> Reply:
        """Unless it is fixed: an empty body of the request's type, which OTLP also accepts."""
        return self._fixed_reply or _empty_reply(
            self.door.reply_status, _value(headers, "Content-Type") or "text/plain"
        )

    def _key(self, headers: Headers, body: bytes, content_type: str) -> str | None:
        if self._key_field:
            key = field_in(body, content_type, self._key_field)
        else:
            key = next(filter(None, map(headers.get, self._key_headers)), None)
        is_usable = key and len(key) <= _MAX_KEY_CHARACTERS and key.isprintable()
        # U+FFFD stands in for any broken character, so different keys could look the same.
        return key if key and is_usable and not ("\ufffd" in key or self._has_secret(key)) else None

    def _kept_headers(self, headers: Headers) -> dict[str, str]:
        kept = wanted = self._kept.among(headers)
        # One look at all of the values together clears nearly every request.
        if not self._may_store(" ".join(kept.values())):
            kept = {name: value for name, value in kept.items() if self._may_store(value)}
        # Connection lists the headers that were meant for one hop only.
        if named := [*headers.getall("Connection", ()), *self._token_header]:
            private = ",".join(named).lower().replace(" ", "").split(",")
            kept = {name: value for name, value in kept.items() if name.lower() not in private}
        if self.scheme and (covers := self.scheme.covers):
            # These are kept as they were verified, since they will be signed again.
            kept |= {name: headers[name] for name in wanted if name.lower() in covers}
        return kept

    def _may_store(self, value: str) -> bool:
        return batches.is_one_line(value) and not self._has_secret(value)

    def _kept_query(self, query: str) -> str:
        kept = (p for p in query.split("&") if not (_is_token(p) or self._has_secret(p)))
        return quote("&".join(kept), safe=string.punctuation, errors="surrogateescape")

    def _has_secret(self, text: str) -> bool:
        """A proxy may have copied the URL, with its token, into a header of any name."""
        plain = unquote(text)
        in_url = "?token=" in plain.lower().replace("&", "?")
        return in_url or any(secret in plain or secret in text for secret in self._telling)


def _is_token(parameter: str) -> bool:
    return unquote_plus(parameter.partition("=")[0]).lower() == "token"


def _value(headers: Headers, name: str) -> str | None:
    """None if the header is missing or empty, or is not one line of text."""
    if not (values := headers.getall(name, None)):
        return None
    value = ", ".join(values)
    return value if value and batches.is_one_line(value) else None


def _fixed_reply(status: int, body: str | None) -> Reply | None:
    if status in (204, 205):
        return Reply(status, {})
    if body is None:
        return None
    if problem_with(body.encode()) is None:
        return _reply(status, batches.JSON, body)
    return _reply(status, "text/xml" if body.startswith("<") else "text/plain", body)


@lru_cache(maxsize=32)
def _empty_reply(status: int, content_type: str) -> Reply:
    return _reply(status, content_type, "{}" if is_json(content_type) else "")


def _reply(status: int, content_type: str, body: str) -> Reply:
    headers = {"Content-Type": content_type, "X-Content-Type-Options": "nosniff"}
    return Reply(status, headers, body.encode())
