"""What GitHub sends with a webhook, and the settings of a door that takes it."""

import hmac

SECRET = "only-for-benchmarks"
DOOR = f'sender = "github"\nsecrets = ["{SECRET}"]\n'


def headers(body: bytes, delivery: str) -> dict[str, str]:
    return {
        "Accept": "*/*",
        "User-Agent": "GitHub-Hookshot/0123abc",
        "X-GitHub-Delivery": delivery,
        "X-GitHub-Event": "pull_request",
        "X-GitHub-Hook-ID": "123456789",
        "X-GitHub-Hook-Installation-Target-ID": "12345678",
        "X-GitHub-Hook-Installation-Target-Type": "repository",
        "X-Hub-Signature": "sha1=" + hmac.digest(SECRET.encode(), body, "sha1").hex(),
        "X-Hub-Signature-256": "sha256=" + hmac.digest(SECRET.encode(), body, "sha256").hex(),
    }
