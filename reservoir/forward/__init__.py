"""Delivers a reservoir's events to an HTTP service, NATS JetStream or a Python function."""

from reservoir.forward.forwarder import Forwarder
from reservoir.forward.function_sink import BadEvent, Outage
from reservoir.forward.http_sink import HttpSink
from reservoir.forward.metrics import ForwarderCollector
from reservoir.forward.nats_sink import NatsSink
from reservoir.forward.settings import ForwardSettings

__all__ = [
    "BadEvent",
    "ForwardSettings",
    "Forwarder",
    "ForwarderCollector",
    "HttpSink",
    "NatsSink",
    "Outage",
]
