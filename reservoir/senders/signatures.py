"""Webhook signatures: verifies GitHub's and Standard Webhooks', and makes Standard Webhooks'."""

import base64
import hmac
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from reservoir.model.errors import InvalidRequest

_TOLERANCE_SECONDS = 300
# Svix sends Standard Webhooks under the header names that it had before the standard.
_STANDARD_PREFIXES = ("webhook", "svix")


class Verifier(NamedTuple):
    """`header` holds the signature. `problem_with(headers, body)` is None if it is valid."""

    header: str
    problem_with: Callable[[Mapping[str, str], bytes], str | None]


def verifiers(github_secret: str | None, standard_secret: str | None) -> list[Verifier]:
    found = []
    if github_secret is not None:
        key = github_secret.encode(errors="surrogateescape")
        found.append(Verifier("X-Hub-Signature-256", partial(_verify_github, key)))
    if standard_secret is not None:
        key = signing_key(standard_secret)
        for prefix in _STANDARD_PREFIXES:
            found.append(Verifier(f"{prefix}-signature", partial(_verify_standard, key, prefix)))
    return found


def id_header_aliases(header: str) -> list[str]:
    """The other names of a header that holds a Standard Webhook's id."""
    names = [f"{prefix}-id" for prefix in _STANDARD_PREFIXES]
    return [name for name in names if name != header.lower()] if header.lower() in names else []


def signing_key(secret: str) -> bytes:
    """The key inside a `whsec_` secret. The prefix and the padding are optional."""
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise InvalidRequest("a Standard Webhooks secret is whsec_ followed by base64")
    return key


def sign(key: bytes, message_id: str, timestamp: str, body: bytes) -> str:
    """The value of the `webhook-signature` header."""
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def _verify_github(key: bytes, headers: Mapping[str, str], body: bytes) -> str | None:
    expected = f"sha256={hmac.digest(key, body, 'sha256').hex()}"
    if not _same(headers["X-Hub-Signature-256"].lower(), expected):
        return "X-Hub-Signature-256 does not match the body and the secret"
    return None


def _verify_standard(
    key: bytes, prefix: str, headers: Mapping[str, str], body: bytes
) -> str | None:
    message_id = headers.get(f"{prefix}-id", "")
    timestamp = headers.get(f"{prefix}-timestamp", "")
    if not message_id or not message_id.isprintable():
        return f"{prefix}-id is missing, or is not text"
    if not re.fullmatch(r"[0-9]{1,15}", timestamp):
        return f"{prefix}-timestamp must be whole seconds since 1970"
    expected = sign(key, message_id, timestamp, body)
    # A sender that is changing its secret signs with both the old one and the new.
    if not any(_same(offered, expected) for offered in headers[f"{prefix}-signature"].split()):
        return f"{prefix}-signature does not match the body and the secret"
    if abs(int(time.time()) - int(timestamp)) > _TOLERANCE_SECONDS:
        return f"{prefix}-timestamp is more than {_TOLERANCE_SECONDS} s from this server's clock"
    return None


def _same(offered: str, expected: str) -> bool:
    return offered.isascii() and hmac.compare_digest(offered, expected)
