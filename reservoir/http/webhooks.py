"""Verifies webhook senders, who sign the body since they cannot send a token."""

import hmac
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from reservoir.http.denials import Denied
from reservoir.http.settings import HttpSettings
from reservoir.senders.signatures import sign, signing_key

_TOLERANCE_SECONDS = 300
# Svix sends Standard Webhooks under the names that it had before the standard.
_STANDARD_PREFIXES = ("webhook", "svix")


class Verifier(NamedTuple):
    header: str
    verify: Callable[[Mapping[str, str], bytes], None]


def verifiers(settings: HttpSettings) -> list[Verifier]:
    found = []
    if settings.github_secret is not None:
        key = settings.github_secret.encode(errors="surrogateescape")
        found.append(Verifier("X-Hub-Signature-256", partial(_verify_github, key)))
    if settings.webhook_secret is not None:
        key = signing_key(settings.webhook_secret)
        for prefix in _STANDARD_PREFIXES:
            found.append(Verifier(f"{prefix}-signature", partial(_verify_standard, key, prefix)))
    return found


def other_names(header: str) -> list[str]:
    """For a Standard Webhook's id, the names under which other senders put it."""
    names = [f"{prefix}-id" for prefix in _STANDARD_PREFIXES]
    return [name for name in names if name != header.lower()] if header.lower() in names else []


def _verify_github(key: bytes, headers: Mapping[str, str], body: bytes) -> None:
    expected = f"sha256={hmac.digest(key, body, 'sha256').hex()}"
    if not _same(headers["X-Hub-Signature-256"].lower(), expected):
        raise _unauthorized("X-Hub-Signature-256 does not match the body and the secret")


def _verify_standard(key: bytes, prefix: str, headers: Mapping[str, str], body: bytes) -> None:
    message_id = headers.get(f"{prefix}-id", "")
    timestamp = headers.get(f"{prefix}-timestamp", "")
    if not message_id or not message_id.isprintable():
        raise _unauthorized(f"{prefix}-id is missing, or is not text")
    if not re.fullmatch(r"[0-9]{1,15}", timestamp):
        raise _unauthorized(f"{prefix}-timestamp must be whole seconds since 1970")
    expected = sign(key, message_id, timestamp, body)
    # A sender that is changing its secret signs with both.
    if not any(_same(offered, expected) for offered in headers[f"{prefix}-signature"].split()):
        raise _unauthorized(f"{prefix}-signature does not match the body and the secret")
    if abs(int(time.time()) - int(timestamp)) > _TOLERANCE_SECONDS:
        raise _unauthorized(
            f"{prefix}-timestamp is more than {_TOLERANCE_SECONDS} s from this server's clock"
        )


def _same(offered: str, expected: str) -> bool:
    return offered.isascii() and hmac.compare_digest(offered, expected)


def _unauthorized(detail: str) -> Denied:
    return Denied("wrong_signature", detail)
