"""What a request header's name says: whether it may be stored, and whether a proxy added it."""

import re
from collections.abc import Callable, Sequence
from fnmatch import translate
from functools import lru_cache

from multidict import MultiMapping

from reservoir.model.batches import HEADER_NAME
from reservoir.model.errors import InvalidRequest

FROM_A_PROXY = re.compile(
    r"forwarded|via|cdn-loop|x-(original-)?forwarded(-.*)?|x-envoy-.*|.*-(real|client|connecting)-ip",
    re.I,
)
_CREDENTIAL = re.compile(
    r"authorization|cookie|(?<!idempotency-)token|secret|password|api-?key|-auth$", re.I
)
# These describe one HTTP request, and would corrupt the request that forwards the event.
_ABOUT_THE_REQUEST = re.compile(
    r"content-(type|length|encoding)|transfer-encoding|host|connection|keep-alive|expect|upgrade",
    re.I,
)
# A wildcard matches names that nobody has reviewed, so it also leaves out headers that may be
# credentials or hop-by-hop. Each of these can still be kept by its full name.
_DOUBTFUL = re.compile(
    r"(^|[-_])(auth|key|session)([-_]|$)|authenticat|credential|passw|jwt|oidc|bearer|assertion"
    r"|(access|private|auth)key|^(te|trailer|http2-settings|accept(-.*)?|proxy-.*)$",
    re.I,
)
# What a door keeps although it is doubtful: the service may act on these.
_FOR_THE_SERVICE = re.compile(r"(x-)?idempotency-key|accept(-language|-charset)?", re.I)
# A service may believe these because they come from its proxy, and the forwarder stands there.
_VOUCHING = re.compile(
    r"x-(original|rewrite|ssl|client|webauth)-.*|(x-)?remote-.*|(ssl-)?client-(cert|dn|verify).*"
    r"|x-(http-)?method(-override)?|x-(url-)?scheme|proxy",
    re.I,
)
TRACING = (
    *("traceparent", "tracestate", "baggage", "b3", "X-B3-*", "uber-trace-id", "sentry-trace"),
    *("X-Request-Id", "X-Amzn-Trace-Id", "X-Cloud-Trace-Context"),
)


def describes_the_request(name: str) -> bool:
    return bool(_ABOUT_THE_REQUEST.fullmatch(name))


def may_pass_a_door(name: str) -> bool:
    # CGI and WSGI servers read `_` as `-`.
    name = name.replace("_", "-")
    is_plain = _suits_a_wildcard(name) and not _VOUCHING.fullmatch(name)
    return bool(HEADER_NAME.fullmatch(name) and (is_plain or _FOR_THE_SERVICE.fullmatch(name)))


def check_storable(setting: str, name: str, *, wildcard: bool = False) -> None:
    if not HEADER_NAME.fullmatch(name) or ("*" in name and not wildcard):
        raise InvalidRequest(f"{setting}: {name!r} is not a header name")
    if _CREDENTIAL.search(name):
        raise InvalidRequest(f"{setting}: {name} carries a credential, and none is ever stored")
    if _ABOUT_THE_REQUEST.fullmatch(name):
        raise InvalidRequest(f"{setting}: {name} describes the request, not the event")
    if "*" in name and not any(_suits_a_wildcard(name.replace("*", x)) for x in ("", "x")):
        raise InvalidRequest(
            f"{setting}: {name} would keep nothing, since a wildcard leaves out headers that look "
            "like credentials or describe the request. Name each header in full"
        )


def _suits_a_wildcard(name: str) -> bool:
    return not (
        _CREDENTIAL.search(name)
        or _DOUBTFUL.search(name)
        or _ABOUT_THE_REQUEST.fullmatch(name)
        or FROM_A_PROXY.fullmatch(name)
    )


class KeptHeaders:
    """Chooses the headers to store with an event.

    In `names`, `*` matches any characters, but only in a name that `suits` allows.
    """

    def __init__(
        self, names: Sequence[str], suits: Callable[[str], bool] = _suits_a_wildcard
    ) -> None:
        exact = {name.lower(): name for name in names if "*" not in name}
        wildcards = [re.compile(translate(name), re.I) for name in names if "*" in name]

        @lru_cache(maxsize=256)
        def stored_as(name: str) -> str | None:
            matches = any(each.match(name) for each in wildcards) and suits(name)
            return exact.get(name.lower(), str(name) if matches else None)

        self._stored_as = stored_as

    def among(self, sent: MultiMapping[str]) -> dict[str, str]:
        """Those to keep. One that is repeated, in any letter case, has its values joined."""
        kept = {name: value for each, value in sent.items() if (name := self._stored_as(each))}
        if len(set(map(str.lower, sent))) == len(sent):
            return kept
        spellings: dict[str, str] = {}
        for name in kept:
            spellings.setdefault(name.lower(), name)
        return {name: ", ".join(sent.getall(name)) for name in spellings.values()}
