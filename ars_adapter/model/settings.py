"""The settings of one open store. They are not saved in its file."""

import re
from dataclasses import dataclass, fields

from reservoir import InvalidRequest

DAY_SECONDS = 86_400

# Lower case only: two accounts must not share a file on a filesystem that ignores case.
ACCOUNT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


def check_account(account: object) -> str:
    """Return a name that is safe as a file name and as a part of an object key."""
    if not isinstance(account, str) or not ACCOUNT_NAME.fullmatch(account):
        raise InvalidRequest(
            "account must be 1 to 63 lower-case letters, digits, '-' or '_', "
            "and start with a letter or a digit"
        )
    return account


@dataclass(frozen=True)
class _Bounds:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_duration = field.name.endswith("_seconds")
            kinds = (int, float) if is_duration else (int,)
            if type(value) not in kinds or not 0 < value < 1e12:
                kind = "number" if is_duration else "whole number"
                raise InvalidRequest(f"{field.name} must be a {kind} above 0 and below 10^12")


@dataclass(frozen=True, kw_only=True)
class ResidentWindow(_Bounds):
    """How much of the log, and of each kind of ended record, stays in the database.

    Whichever bound is passed first starts a rotation. The defaults are those of
    klappy://canon/constraints/ars-bounded-storage#P3.
    """

    max_age_seconds: float = 30 * DAY_SECONDS
    max_bytes: int = 50_000_000
    max_rows: int = 100_000


@dataclass(frozen=True, kw_only=True)
class ArsSettings(_Bounds):
    max_body_bytes: int = 32 * 1024 * 1024
    max_idempotency_keys: int = 100_000
    session_timeout_seconds: float = 900
    lease_ttl_seconds: float = 900
    run_timeout_seconds: float = 7 * DAY_SECONDS
    snapshot_interval_seconds: float = DAY_SECONDS
    collection_grace_seconds: float = DAY_SECONDS
