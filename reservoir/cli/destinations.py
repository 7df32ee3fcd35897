"""Where one stream's events go, as its settings say."""

from dataclasses import dataclass, field, replace
from typing import Self

import click

from reservoir import AsyncStream
from reservoir.cli.settings import (
    DownstreamSection,
    ForwardSection,
    HttpSinkSection,
    StreamSettings,
)
from reservoir.forward import Forwarder, ForwardSettings, HttpSink, NatsSink
from reservoir.http import Door

_HTTP = ("http", "https")


@dataclass(frozen=True, repr=False)
class Destination:
    """A reload replaces a stream's forwarder unless the old and the new of these are equal."""

    url: str
    forwarding: ForwardSettings
    for_http: dict[str, object]
    _settings: StreamSettings = field(compare=False)
    door: Door | None = None

    @classmethod
    def of(cls, own: StreamSettings) -> Self | None:
        for_http = {name: getattr(own, name) for name in own.named(HttpSinkSection)}
        idle = [*own.named(ForwardSection), *for_http]
        if idle and not own.named(DownstreamSection):
            raise click.UsageError(f"{idle[0]} needs forward_to")
        if own.forward_to is None:
            return None
        destination = cls(own.forward_to, own.build(ForwardSection), for_http, own)
        destination._sink()  # only to check its settings
        return destination

    def signing_as(self, door: Door | None) -> Self:
        return replace(self, door=door) if self._scheme() in _HTTP else self

    def forwarder(self, stream: AsyncStream) -> Forwarder:
        return Forwarder(stream, self._sink(), self.forwarding)

    def _scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    def _sink(self) -> HttpSink | NatsSink:
        if self._scheme() in _HTTP:
            sink: HttpSink = self._settings.build(HttpSinkSection, url=self.url, door=self.door)
            return sink
        if self._scheme() not in ("nats", "tls"):
            raise click.UsageError(
                "forward_to must begin with http://, https://, nats:// or tls://"
            )
        for name in self.for_http:
            raise click.UsageError(f"{name} is for HTTP, but forward_to names NATS")
        return NatsSink(self.url)
