"""Every tool by its name."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ars_adapter.db.account import Account
from ars_adapter.model.json_values import quoted
from ars_adapter.model.replies import Reply
from ars_adapter.nouns.board import Board, Workstreams
from ars_adapter.nouns.driver import DriverFlights, DriverKv
from ars_adapter.nouns.leases import Leases
from ars_adapter.nouns.log import Log
from ars_adapter.nouns.members import Members
from ars_adapter.nouns.noun import Noun, Tool, run
from ars_adapter.nouns.runs import Runs
from ars_adapter.nouns.sessions import Sessions
from reservoir import ReservoirError

_NOUNS = (Sessions, Leases, Board, Workstreams, Runs, Log, Members, DriverFlights, DriverKv)

_REGISTRY: dict[str, tuple[Tool, type[Noun]]] = {
    method.tool.name: (method.tool, noun)
    for noun in _NOUNS
    for method in vars(noun).values()
    if hasattr(method, "tool")
}

TOOLS: Mapping[str, Tool] = MappingProxyType({name: tool for name, (tool, _) in _REGISTRY.items()})


def call(account: Account, name: str, arguments: Any) -> Reply:
    tool, noun = _entry(name)
    return run(tool, noun(account), arguments)


def check_call(name: str, arguments: Any) -> Tool:
    """Refuse an unknown tool or bad arguments just as a call would, but without any store."""
    tool, _ = _entry(name)
    tool._signature.check(arguments)
    return tool


def _entry(name: str) -> tuple[Tool, type[Noun]]:
    if not isinstance(name, str) or name not in _REGISTRY:
        raise ReservoirError("not_found", f"there is no tool {quoted(name)}")
    return _REGISTRY[name]
