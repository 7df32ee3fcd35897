"""What a request header's name says: whether it may be stored, and whether a proxy added it."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from reservoir.model.batches import HEADER_NAME
from reservoir.model.errors import InvalidRequest

FROM_A_PROXY = re.compile(
    r"forwarded|via|cdn-loop|x-(original-)?forwarded(-.*)?|x-envoy-.*|.*-(real|client|connecting)-ip",
    re.I,
)
_CREDENTIAL = re.compile(r"authorization|cookie|token|secret|password|api-?key|-auth$", re.I)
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


class KeptHeaders:
    """Chooses the headers to store with an event. In `names`, `*` matches any characters."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name.lower(): name for name in names if "*" not in name}
        patterns = "|".join(translate(name) for name in names if "*" in name)
        self._wildcards = re.compile(patterns, re.I) if patterns else None

    def candidates(self, sent: Iterable[str]) -> Iterable[str]:
        """The names to keep if they were sent. Each comes once, whatever its letter case."""
        if self._wildcards is None:
            return self._exact.values()
        names = dict(self._exact)
        for name in sent:
            if self._wildcards.match(name) and _suits_a_wildcard(name):
                names.setdefault(name.lower(), str(name))
        return names.values()


def _suits_a_wildcard(name: str) -> bool:
    return not (
        _CREDENTIAL.search(name)
        or _DOUBTFUL.search(name)
        or _ABOUT_THE_REQUEST.fullmatch(name)
        or FROM_A_PROXY.fullmatch(name)
    )
