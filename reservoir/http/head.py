"""What the rules may read of a request. aiohttp's `Request` has it all, and so has the lane's."""

from collections.abc import Mapping
from typing import Protocol

from aiohttp import HttpVersion
from multidict import MultiMapping
from yarl import URL


class Head(Protocol):
    @property
    def method(self) -> str: ...
    @property
    def rel_url(self) -> URL: ...
    @property
    def version(self) -> HttpVersion: ...
    @property
    def headers(self) -> MultiMapping[str]: ...
    @property
    def match_info(self) -> Mapping[str, str]: ...
    @property
    def remote(self) -> str | None: ...
