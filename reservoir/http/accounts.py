"""Tokens that are good for one account's routes alone. This is for ARS, and is not public."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiohttp import web

from reservoir.http.denials import Denied
from reservoir.http.gate import Gate, Route
from reservoir.http.settings import TOKENS, Access, Secrets, checked_tokens
from reservoir.model.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class AccountAccess(Access):
    """`account_tokens` maps an account's name to its tokens."""

    account_tokens: Mapping[str, Secrets] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        taken: set[str] = set()
        for name in (f"{kind}_token" for kind in TOKENS):
            taken.update(checked_tokens(name, getattr(self, name)))
        by_account = self._tokens_by_account()
        for tokens in by_account.values():
            if not taken.isdisjoint(tokens):
                raise InvalidRequest(
                    "account_tokens must be good for one account only, and one is also that of "
                    "another account or of a role"
                )
            taken.update(tokens)
        object.__setattr__(self, "account_tokens", by_account)

    def _tokens_by_account(self) -> dict[str, tuple[str, ...]]:
        return {
            account: checked_tokens("account_tokens", given or ())
            for account, given in self.account_tokens.items()
        }


class AccountRoute(Route):
    """Also open to the token of the `{account}` in its path, or of any if its path names none."""

    _for_accounts = True


def may_operate(gate: Gate, request: web.Request) -> bool:
    """For an `AccountRoute` that lets readers in, and does more for those who may write."""
    try:
        gate._guard.admit("operate", request, scrapable=False, for_accounts=True)
    except Denied:
        return False
    return True
