"""Delivers a reservoir's events to an HTTP service, NATS JetStream or a Python function."""

from reservoir.forward.forwarder import Forwarder
from reservoir.forward.metrics import ForwarderCollector
from reservoir.forward.settings import ForwardSettings
from reservoir.forward.sinks.function import BadEvent, Outage
from reservoir.forward.sinks.http import HttpSink
from reservoir.forward.sinks.nats import NatsSink

__all__ = [
    "BadEvent",
    "ForwardSettings",
    "Forwarder",
    "ForwarderCollector",
    "HttpSink",
    "NatsSink",
    "Outage",
]
