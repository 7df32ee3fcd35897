"""Each kind of check fails on a planted break, and lets a compatible change pass.

A case is an edit to a small made-up product, with the line that it must cause, or None.
"""

import json
from contextlib import chdir
from types import ModuleType

import pytest

from reservoir import ReservoirError
from tests.compat.surface import breaks, commands, python, servers

LIBRARY = """
from contextlib import asynccontextmanager
from dataclasses import dataclass
__all__ = ["Refused", "Settings", "Snapshot", "Store", "listen"]
class Refused(ValueError):
    def __init__(self): self.reason = 1
@dataclass
class Settings:
    rows: int = 5
@dataclass
class Snapshot:
    pending: int
class Board:
    def get(self, *, id): pass
class Store:
    def claim(self, limit, lease=30, *, ordered=False): pass
    @classmethod
    def open(cls): pass
    def __init__(self): self.board = Board()
    def __enter__(self): pass
@asynccontextmanager
async def listen(): yield
"""
LIBRARY_EDITS = [
    (', "listen"]', "]", "listen: is gone"),
    ("def claim", "def take", "Store > claim: is gone"),
    ("def claim", "async def claim", "claim: lost: is sync (now: is async)"),
    ("@asynccontextmanager\nasync def listen(): yield", "def listen(): 1", "lost: is for async"),
    ("ordered=", "in_order=", "claim > ordered: is gone"),
    ("lease=30, *,", "*, lease=30,", "claim > lease: lost: is argument 2"),
    ("limit, lease", "limit, wait=0, lease", "lease: lost: is argument 2 (now: is argument 3)"),
    ("limit, lease", "limit, /, lease", "claim > limit: lost: is a keyword"),
    ("lease=30", "lease=60", "lease: lost: defaults to 30 (now: defaults to 60)"),
    ("lease=30", "lease", "claim > lease: is now required"),
    ("*, ordered", "*, stream, ordered", "claim > stream: is now required"),
    ("@classmethod", "", "open: lost: is called on the class"),
    ("__enter__", "_enter", "Store: lost: has __enter__"),
    ("(ValueError)", "(Exception)", "Refused: lost: extends ValueError"),
    ("self.reason", "self.why", "Refused > reason: is gone"),
    ("*, id", "*, key=None", "Store > board > get > id: is gone"),
    ("pending: int", "waiting: int", "Snapshot > pending: is gone"),
    ("rows: int = 5", "rows: int = 6", "Settings > () > rows: lost: defaults to 5"),
    ("*, ordered", "*, stream=None, ordered", None),
    ("limit, lease=30", "limit=1, lease=30.0, wait=0", None),
    ("pending: int", "pending: int\n    streams: dict", None),
    ("pending: int", "@property\n    def pending(self): pass", None),
    ("    def __init__(self): self.b", "class Store(Store):\n    def __init__(self): self.b", None),
    ("Board", "Items", None),
    ("    @classmethod", "    def drop(self, name): pass\n    @classmethod", None),
]

PROGRAM = """
import os, tomllib, click
VARIABLES = {"MADE_ROWS"}
KEYS = {"rows"}
@click.group()
def group(): pass
@group.command("status")
@click.argument("file", required=False)
@click.option("--config")
@click.option("--rows", "-r", default=5)
@click.option("--json", is_flag=True)
@click.option("--mode", type=click.Choice(["full", "process"]))
@click.option("--size", metavar="SIZE|off", help="[default: 1 MiB]", multiple=True)
def command(config, **_):
    keys = set(tomllib.loads(open(config).read())) if config else set()
    if {name for name in os.environ if name.startswith("MADE_")} - VARIABLES or keys - KEYS:
        raise click.UsageError("unknown setting")
def main(arguments): group.main(arguments)
"""
PROGRAM_EDITS = [
    ('"--json"', '"--as-json"', "status > --json: is gone"),
    (', "-r"', "", "status > -r: is gone"),
    (", is_flag=True", "", "--json: lost: is a switch (now: takes a value)"),
    ('"process"', '"fast"', "--mode: lost: takes process"),
    ("SIZE|off", "SIZE", "--size: lost: takes off"),
    (", multiple=True", "", "--size: lost: repeats"),
    ("1 MiB", "2 MiB", "--size: lost: defaults to 1048576"),
    ('@click.argument("file", required=False)\n', "", "status > argument 1: is gone"),
    ('{"MADE_ROWS"}', "set()", "variable MADE_ROWS: is gone"),
    ('{"rows"}', "set()", "settings key rows: is gone"),
    ("1 MiB", "1024KiB", None),
    ('"--json"', '"--as-json", "--json"', None),
    ("def command", '@click.option("--stream")\ndef command', None),
]

STREAMS = """
import os, tomllib
METAVARS = {"sender": "github|stripe", "copy_of": "NAME"}
VARIABLES = {"MADE_STREAMS__SAMPLE__SENDER"}
KEYS = {"sender", "copy_of"}
def main(arguments):
    keys = tomllib.loads(open(arguments[2]).read())["streams"]["sample"] if arguments[1:] else ()
    if {name for name in os.environ if name.startswith("MADE_")} - VARIABLES or set(keys) - KEYS:
        print("unknown setting")
"""
STREAMS_EDITS = [
    (', "copy_of"}', "}", "settings key streams.NAME.copy_of: is gone"),
    ("|stripe", "|slack", "streams.NAME.sender: lost: takes stripe"),
    ("SAMPLE__SENDER", "SAMPLE__FROM", "variable MADE_STREAMS__NAME__SENDER: is gone"),
    ("|stripe", "|stripe|slack", None),
]

OPENAPI = """{
"paths": {"/v1/claims": {"post": {
    "operationId": "claim",
    "parameters": [{"name": "state", "in": "query", "schema": {"enum": ["pending", "dead"]}}],
    "requestBody": {"content": {"json": {"schema": {
        "required": [], "properties": {"limit": {"type": "integer", "default": 1}}}}}},
    "responses": {"200": {"content": {"json": {"schema": {"$ref": "#/components/schemas/A"}}}}}}}},
"components": {"schemas": {
    "A": {"required": ["seq"], "properties": {"seq": {"type": "number"}}},
    "Problem": {"properties": {"reason": {"enum": ["closed", "conflict"]}}}}}
}"""
OPENAPI_EDITS = [
    ('"post"', '"put"', "POST /v1/claims: is gone"),
    ('"state"', '"kind"', "query state: is gone"),
    (', "dead"', "", "query state: lost: takes 'dead'"),
    ('"in": "query"', '"in": "query", "required": true', "query state: is now required"),
    ('"required": []', '"required": ["limit"]', "limit: is now required"),
    ('"default": 1', '"default": 2', "limit: lost: defaults to 1"),
    ('"integer"', '"string"', "limit: lost: takes any integer"),
    ('"200"', '"201"', "reply 200 json: is gone"),
    ('"seq"', '"number"', "reply 200 json > seq: is gone"),
    ('["seq"]', "[]", "seq: lost: is always there"),
    ('{"type": "number"}', '{"anyOf": [{"type": "number"}, {"type": "null"}]}', "lost: is number"),
    (', "conflict"', "", "reason: lost: can be 'conflict'"),
    ('"dead"', '"dead", "paused"', None),
    ('{"limit"', '{"stream": {"required": ["a"], "properties": {"a": {}}}, "limit"', None),
    ('{"seq"', '{"streams": {"items": {"$ref": "#/components/schemas/A"}}, "seq"', None),
]

TOOL = """{"name": "board_get", "noun": "item", "verb": "get", "writes": false,
"schema": {"required": ["id"], "properties": {"id": {"type": "string"}, "deep": {}}}}"""
TOOL_EDITS = [
    ("board_get", "item_get", "tool board_get: is gone"),
    ('"deep"', '"full"', "tool board_get > deep: is gone"),
    ('["id"]', '["id", "deep"]', "deep: is now required"),
    ("false", "true", "lost: writes is False"),
    ('["id"]', "[]", None),
]

METRICS = '# TYPE reservoir_rows gauge\nreservoir_rows{state="pending"} 1\n'
METRICS_EDITS = [
    ("_rows", "_events", "metric reservoir_rows: is gone"),
    ("gauge", "untyped", "metric reservoir_rows: lost: is a gauge"),
    ("state=", "kind=", "label state: is gone"),
    ("pending", "waiting", "label state: lost: can be pending"),
    ("{state", '{stream="default",state', None),
    ("1\n", '1\nreservoir_rows{state="paused"} 2\n', None),
]


def module_of(source):
    module = ModuleType(__name__)
    exec(source, vars(module))
    return module


def library(source):
    module = module_of(source)
    return python.of_modules([module], [module.Store(), module.Refused()])


def streams(source):
    module = module_of(source)
    return ["command made", *commands.of_streams("made", module.main, "status", module.METAVARS)]


PRODUCTS = {
    "library": (library, LIBRARY, LIBRARY_EDITS),
    "program": (
        lambda text: commands.of_program("made", module_of(text).main, "status"),
        PROGRAM,
        PROGRAM_EDITS,
    ),
    "streams": (streams, STREAMS, STREAMS_EDITS),
    "openapi": (
        lambda text: ["made", *servers.of_openapi("made", json.loads(text))],
        OPENAPI,
        OPENAPI_EDITS,
    ),
    "tool": (lambda text: servers.of_tool(json.loads(text)), TOOL, TOOL_EDITS),
    "metrics": (lambda text: ["made", *servers.of_metrics("made", text)], METRICS, METRICS_EDITS),
}


@pytest.mark.parametrize(
    ("product", "old", "new", "line"),
    [(product, *edit) for product, (_, _, edits) in PRODUCTS.items() for edit in edits],
)
def test_an_edit_is_named_in_one_line_if_it_breaks_a_program(product, old, new, line, tmp_path):
    describe, source, _ = PRODUCTS[product]
    assert old in source
    with chdir(tmp_path):
        found = breaks(list(describe(source)), list(describe(source.replace(old, new))))
    assert [line in each for each in found] == ([] if line is None else [True]), found


def test_a_lost_subcommand_and_a_new_required_flag_are_named(tmp_path):
    released = "@group.command()\ndef prune(): pass\n@group.command()\ndef check(): pass"
    today = '@group.command()\n@click.option("--db", required=True)\ndef check(db): pass'
    describe = PRODUCTS["program"][0]
    with chdir(tmp_path):
        assert breaks(list(describe(PROGRAM + released)), list(describe(PROGRAM + today))) == [
            "command made > check > --db: is now required",
            "command made > prune: is gone",
        ]


def test_a_reason_with_another_status_is_named(monkeypatch):
    problem = {"properties": {"reason": {"enum": ["closed"]}}}
    released = list(servers.of_reasons(problem))
    monkeypatch.setattr(servers, "ReservoirError", lambda *_: ReservoirError("overloaded", ""))
    assert breaks(released, servers.of_reasons(problem)) == []
    monkeypatch.setattr(servers, "ReservoirError", lambda *_: ReservoirError("request_timeout", ""))
    assert breaks(released, servers.of_reasons(problem)) == [
        "reason closed: lost: has status 503 (now: has status 408)"
    ]
