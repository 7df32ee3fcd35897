"""Reads the tokens that are good for one account only. No message repeats any of the text."""

import re
from collections.abc import Sequence

from ars_adapter.model.settings import check_account
from reservoir import InvalidRequest
from reservoir.cli.kit.values import SECRETS, ValueType

# The characters of RFC 6750. With any others, a pair of quotes, or a comma and a second account,
# would become part of the token without a word.
_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")


def _by_account(value: object) -> dict[str, Sequence[str]]:
    tokens: dict[str, list[str]] = {}
    for number, entry in enumerate(SECRETS.read(value), 1):
        # Not "=", which ends many tokens: one without its account would pass for a pair.
        account, colon, token = map(str.strip, entry.partition(":"))
        try:
            if not colon or token.lower() in ("", "off"):
                raise InvalidRequest("expected ACCOUNT:TOKEN, one on each line")
            check_account(account)
            if not _TOKEN.fullmatch(token):
                raise InvalidRequest(
                    "a token has only letters, digits and -._~+/ and may end in =. "
                    "Put one ACCOUNT:TOKEN on each line, without quotes"
                )
        except InvalidRequest as error:
            raise InvalidRequest(f"entry {number}: {error.detail}") from None
        tokens.setdefault(account, []).append(token)
    return dict(tokens)


ACCOUNT_TOKENS = ValueType(
    "ACCOUNT:TOKEN", "ACCOUNT:TOKEN, one on each line", _by_account, repeats=True
)
