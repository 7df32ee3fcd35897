"""How a server is run. Unlike the limits, none of this is stored in the file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reservoir.model.errors import InvalidRequest
from reservoir.model.limits import MIB, checked_integer, checked_seconds
from reservoir.model.streams import checked_name
from reservoir.senders.door import Door
from reservoir.senders.header_rules import check_storable
from reservoir.senders.signatures import Standard, one_or_more

Secrets = str | Sequence[str] | None  # any one of several admits
TOKENS = ("ingest", "consume", "operate", "scrape")

_TOKEN = re.compile(r"[!-~]+")
_HOST_NAME = re.compile(r"\*|[\w.-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may do what. The operate token is good for every route, and the scrape token only
    for the metrics. Each may be a list of tokens, so that one can be rotated with an overlap.

    A role without a token is open, except to web pages: `Host` must be `localhost`, an IP address
    or in `allowed_hosts`. Unless `allow_unprotected` is set, `listen` serves open roles only on
    loopback, and once ingest is protected they also refuse requests that came through a proxy.
    """

    ingest_token: Secrets = field(default=None, repr=False)
    consume_token: Secrets = field(default=None, repr=False)
    operate_token: Secrets = field(default=None, repr=False)
    scrape_token: Secrets = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    allow_unprotected: bool = False

    def __post_init__(self) -> None:
        for name in (f"{kind}_token" for kind in TOKENS):
            checked_tokens(name, getattr(self, name))
            _frozen_secrets(self, name)
        object.__setattr__(self, "allowed_hosts", _names("allowed_hosts", self.allowed_hosts))
        for host in self.allowed_hosts:
            if not _HOST_NAME.fullmatch(host):
                raise InvalidRequest(
                    f"allowed_hosts: {host!r} must be a host name with no scheme or port, or *"
                )

    def _tokens_by_account(self) -> dict[str, tuple[str, ...]]:
        """Only the subclass in accounts.py has any."""
        return {}


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    """The bounds on requests, and what is taken from their headers."""

    access: Access = field(default_factory=Access)
    max_batch_bytes: int = 16 * MIB
    max_batch_events: int = 10_000
    max_in_flight_bytes: int = 64 * MIB
    read_timeout_seconds: float = 30.0
    keep_alive_seconds: float = 75.0
    keep_headers: Sequence[str] = ()
    key_header: str = "Idempotency-Key"
    github_secret: Secrets = field(default=None, repr=False)
    webhook_secret: Secrets = field(default=None, repr=False)
    doors: Mapping[str, Door] = field(default_factory=dict, hash=False)  # by the stream's name

    def __post_init__(self) -> None:
        checked_integer("max_batch_bytes", self.max_batch_bytes, low=1)
        checked_integer("max_batch_events", self.max_batch_events, low=1, high=100_000)
        checked_integer("max_in_flight_bytes", self.max_in_flight_bytes, low=1)
        for name in ("read_timeout_seconds", "keep_alive_seconds"):
            if not (seconds := checked_seconds(name, getattr(self, name))):
                raise InvalidRequest(f"{name} must be more than zero")
            object.__setattr__(self, name, seconds)

        object.__setattr__(self, "keep_headers", _names("keep_headers", self.keep_headers))
        for name in self.keep_headers:
            check_storable("keep_headers", name, wildcard=True)
        check_storable("key_header", self.key_header)

        _frozen_secrets(self, "github_secret")
        Standard(_frozen_secrets(self, "webhook_secret"))
        object.__setattr__(self, "doors", dict(self.doors))
        for name, door in self.doors.items():
            if not isinstance(door, Door):
                raise InvalidRequest(f"doors must map names to a Door, and {name!r} has none")
            checked_name(name)


def checked_tokens(setting: str, given: Secrets) -> tuple[str, ...]:
    tokens = one_or_more(setting, given)
    if not all(map(_TOKEN.fullmatch, tokens)):
        raise InvalidRequest(
            f"{setting} must be visible ASCII characters, with no space or line break"
        )
    return tokens


def _frozen_secrets(settings: object, name: str) -> tuple[str, ...]:
    """Checks that field, and puts a tuple in the place of a list."""
    secrets = one_or_more(name, given := getattr(settings, name))
    if isinstance(given, list):
        object.__setattr__(settings, name, secrets)
    return secrets


def _names(setting: str, names: Sequence[str]) -> tuple[str, ...]:
    """The names without repeats, ignoring letter case."""
    if isinstance(names, str):
        raise InvalidRequest(f"{setting} must be a list of names, not one string")
    return tuple({name.lower(): name for name in names}.values())
