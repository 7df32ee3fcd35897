"""Decides who may use a route: by bearer token, by signature, or by being a local program."""

import hashlib
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from aiohttp import HttpVersion11

from reservoir.http.denials import Cause, Denied
from reservoir.http.head import Head
from reservoir.http.settings import TOKENS, HttpSettings
from reservoir.senders.header_rules import FROM_A_PROXY
from reservoir.senders.reception import Reception
from reservoir.senders.signatures import GitHub, Scheme, Standard, is_among, one_or_more

Role = Literal["ingest", "consume", "operate"]


class Guard:
    """Who may come in under one set of settings. A reload puts another in its place."""

    def __init__(self, settings: HttpSettings) -> None:
        access = settings.access
        tokens = {kind: one_or_more(kind, getattr(access, f"{kind}_token")) for kind in TOKENS}
        self._tokens = {kind: known for kind, known in tokens.items() if known}
        # There may be thousands. A lookup by digest takes a time that tells nothing of any token.
        self._accounts = {
            _digest(token): account
            for account, its_tokens in access._tokens_by_account().items()
            for token in its_tokens
        }
        secrets = {GitHub: settings.github_secret, Standard: settings.webhook_secret}
        self._verifiers: list[Scheme] = [
            scheme(one_or_more("secret", given)) for scheme, given in secrets.items() if given
        ]
        kept = settings.keep_headers
        self.doors = {name: Reception(door, kept) for name, door in settings.doors.items()}
        self._hosts = {"localhost", *(host.lower().rstrip(".") for host in access.allowed_hosts)}

        self.open_roles: set[Role] = set()
        if not (access.ingest_token or self._verifiers):
            self.open_roles.add("ingest")
        # Both of these roles can read events, so a token for either one protects both. So does the
        # scrape token or an account's, whose holder could otherwise do more by leaving it out.
        if not (self._tokens.keys() - {"ingest"} or self._accounts):
            self.open_roles.update(("consume", "operate"))
        # Protected ingest suggests a proxy in front, whose clients must not reach the open roles.
        is_protected = "ingest" not in self.open_roles or bool(settings.doors)
        self.local_only = is_protected and not access.allow_unprotected

    def admit(self, role: Role, head: Head, scrapable: bool, for_accounts: bool) -> Scheme | None:
        """Raises `Denied`, or admits. If it returns a verifier, the caller must check the body."""
        headers = head.headers
        if role in self.open_roles:
            if self.local_only:
                _refuse_proxies(head)
                if role == "ingest":  # beside doors, the server may listen beyond loopback
                    _refuse_other_machines(head)
            self.refuse_web_pages(headers)
            return None

        scheme, _, token = headers.get("Authorization", "").partition(" ")
        offered = [token.strip()] if scheme.lower() == "bearer" else []
        held = [name for name, known in self._tokens.items() if is_among(offered, known)]
        if role in held or "operate" in held or (scrapable and "scrape" in held):
            return None
        owner = self._accounts.get(_digest(offered[0])) if offered and self._accounts else None
        if for_accounts and owner is not None and head.match_info.get("account", owner) == owner:
            return None

        good = dict.fromkeys(["scrape"] * scrapable + [role, "operate"])
        wanted = [f"the {name} token" for name in good if name in self._tokens]
        if for_accounts and self._accounts:
            wanted.append("the account's own token")
        if role == "ingest":
            for verifier in self._verifiers:
                if any(map(headers.__contains__, verifier.headers)):
                    return verifier
                wanted.append(f"a signature in {' or '.join(verifier.headers)}")
        need = " or ".join(wanted) or "the operate token, and the server has none set"
        cause: Cause = "role" if held or owner else "wrong_token" if scheme else "no_credentials"
        raise Denied(cause, f"this route needs {need}")

    def refuse_web_pages(self, headers: Mapping[str, str], door: str | None = None) -> None:
        # A web page can point its own host name at this machine (DNS rebinding). Its requests are
        # then same-origin, and only the name in Host gives them away.
        host = headers.get("Host", "localhost")
        name = _name_in(host)
        if name is not None and name not in self._hosts and "*" not in self._hosts:
            raise Denied(
                "web_page",
                f"Host {name!r} is not in allowed_hosts, and this route has no token",
                door,
            )
        # Any page may post a form to any address, but the browser names that page in Origin.
        origin = headers.get("Origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise Denied(
                "web_page", f"Origin {origin!r} is another site, and this route has no token", door
            )


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _refuse_proxies(head: Head) -> None:
    sign = next(filter(FROM_A_PROXY.fullmatch, head.headers), None)
    # By default nginx adds no header, but before version 1.29.7 it speaks HTTP/1.0.
    if sign or head.version < HttpVersion11:
        raise Denied(
            "proxy",
            f"this route has no token, so it refuses what came through a proxy, as "
            f"{sign or 'HTTP/1.0'} suggests this did: set operate_token, and send it",
        )


def _refuse_other_machines(head: Head) -> None:
    if head.remote and not ipaddress.ip_address(head.remote).is_loopback:
        detail = "this route has no token, so it serves only this machine: set ingest_token"
        raise Denied("no_credentials", detail)


@lru_cache(maxsize=64)
def _name_in(host: str) -> str | None:
    """The name in a Host header, or None for an IP address, which DNS rebinding cannot use."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower().rstrip(".")
    return None
