"""Splits a URL into where to send, the credentials, and the parts to keep out of logs."""

import base64
import string
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from yarl import URL

from reservoir.model.errors import InvalidRequest


class Address(NamedTuple):
    url: URL  # without credentials
    authorization: str | None
    secrets: list[str]  # masked in errors, however short they are
    private: list[str]  # may be secret too, and are masked unless they are very short


def target_address(text: str) -> Address:
    if address := _address(text):
        return address
    # The message leaves out the URL, which may hold a password.
    raise InvalidRequest("the URL to forward to must look like http://host:port/path, or https")


def proxy_address(text: str) -> Address:
    address = _address(text)
    # A "#" left unescaped in a password would make the user's name pass for the host.
    if address and address.url.raw_path == "/" and "#" not in text:
        return address
    raise InvalidRequest("proxy must look like http://host:port, or https")


def below(url: URL, path: str, query: str) -> URL:
    """A target's URL with a sender's path and query. It may not replace a parameter of ours."""
    if not (path or query):
        return url
    own_path, _, own_query = url.raw_path.partition("?")
    if own_query:
        taken = {_name_of(parameter) for parameter in own_query.split("&")}
        added = (each for each in query.split("&") if each and _name_of(each) not in taken)
        query = "&".join((own_query, *added))
    whole = (own_path.rstrip("/") + path if path else own_path) + (query and f"?{query}")
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=whole, encoded=True)


def _name_of(parameter: str) -> str:
    return unquote(parameter.partition("=")[0]).lower()


def _address(text: str) -> Address | None:
    with suppress(ValueError):
        text = text.strip().partition("#")[0]
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port and text.isprintable():
            return _taken_apart(text, url)
    return None


def _taken_apart(text: str, normalized: URL) -> Address:
    # yarl would rewrite escapes and dot segments, which spoils a signed URL. So it gets path and
    # query as one encoded path, in which only what a request line cannot hold has been escaped.
    typed = urlsplit(text)
    query = f"?{typed.query}" if "?" in text else ""
    path = quote((typed.path or "/") + query, safe=string.punctuation)
    origin = normalized.origin()
    url = URL.build(scheme=origin.scheme, authority=origin.raw_authority, path=path, encoded=True)
    user, password = typed.username or "", typed.password or ""
    private = [path, *typed.path.split("/"), normalized.path, *normalized.parts, unquote(user)]
    private += [*normalized.query.values(), *(p.partition("=")[2] for p in typed.query.split("&"))]
    if not (user or password):
        return Address(url, None, [], private)
    basic = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return Address(url, f"Basic {basic}", [password, unquote(password), basic], private)
