"""Standard Webhooks signatures, for verifying on the way in and signing on the way out."""

import base64
import hmac

from reservoir.model.errors import InvalidRequest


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
