"""Both servers, asked over HTTP: routes, fields, tools, reason codes and metrics."""

import os
import socket
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from reservoir import ReservoirError
from tests.compat.surface.facts import HAS_STREAMS, REQUIRED, default, facts
from tests.support.server import Server, wait_for

# Asked for one by one, since no description lists them all.
PAGES = ("/", "/healthz", "/metrics", "/openapi.json", "/readyz", "/v1/tools")
ACCOUNT = "/v1/accounts/{account}"
TOOLS = f"{ACCOUNT}/tools/"
DOOR = '[streams.sample]\nsender = "token"\nsecrets = ["a-dummy-token"]\npaths = ["/below"]'
MAX_DEPTH = 8  # a schema may contain itself


class ArsServer(Server):
    path_flag = "--data"


def describe(checkout):
    def started(kind, package, *arguments):
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        command = (sys.executable, "-P", "-m", package)
        return kind(*arguments, "--reserve-bytes", "off", command=command, env={"PYTHONPATH": path})

    with socket.create_server(("127.0.0.1", 0)) as downstream:
        url = f"http://127.0.0.1:{downstream.getsockname()[1]}"
        flags = ["--forward-to", url]
        if HAS_STREAMS:
            Path("door.toml").write_text(DOOR)
            flags += ["--config", "door.toml"]
        with started(Server, "reservoir", "served.db", *flags) as server:
            assert server.post("/v1/events", {}).status == 202
            document = server.get("/openapi.json").json()
            yield from of_openapi("server reservoir", document)
            yield from of_reasons(document["components"]["schemas"]["Problem"])
            yield from _pages_and_metrics("server reservoir", server)
            yield from _doors(server)

    with started(ArsServer, "ars_adapter", "data", "--objects", "objects") as server:
        tools = TOOLS.format(account="sample")
        entry = {"type": "sample", "data": 1, "provenance": {"actor": "sample"}}
        assert server.post(f"{tools}ars_log_append", entry).status == 200
        wait_for(lambda: b"ars_epoch{" in server.get("/metrics").body, "the account's metrics")
        yield from _pages_and_metrics("server ars", server)
        yield from _routes_of_an_account(server)
        for tool in server.get("/v1/tools").json()["tools"]:
            yield from of_tool(tool)
            # Only a route that is there gets as far as refusing the argument.
            if server.post(tools + tool["name"], {"made_up": 1}).status == 400:
                yield f"server ars > POST {TOOLS}{tool['name']}"


def _doors(server):
    for method in ("POST", "PUT"):
        for path, route in (("", "/in/{stream}"), ("/below", "/in/{stream}/{path}")):
            reply = server.request(method, f"/in/sample{path}?token=a-dummy-token", {})
            if reply.status < 300:
                yield from facts(f"server reservoir > {method} {route}", f"answers {reply.status}")


def _routes_of_an_account(server):
    account = ACCOUNT.format(account="sample")
    if server.get(f"{account}/readyz").status == 200:
        yield f"server ars > GET {ACCOUNT}/readyz"
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    reply = server.post(f"{account}/mcp", ping, {"Accept": "application/json, text/event-stream"})
    if reply.status != 404:
        # Otherwise a release that was recorded without the SDK would silently lack this route.
        assert reply.status == 200, reply.body
        yield f"server ars > POST {ACCOUNT}/mcp"


def _pages_and_metrics(subject, server):
    yield subject
    yield from (f"{subject} > GET {path}" for path in PAGES if server.get(path).status == 200)
    yield from of_metrics(subject, server.get("/metrics").body.decode())


def of_metrics(server, text):
    for family in text_string_to_metric_families(text):
        # The others are prometheus_client's own, and vary with its version and settings.
        if family.name.startswith(("reservoir_", "ars_")) and not family.name.endswith("_created"):
            for sample in family.samples:
                subject = f"{server} > metric {sample.name}"
                yield from facts(subject, f"is a {family.type}")
                for label, value in sample.labels.items():
                    yield from facts(f"{subject} > label {label}", f"can be {value}")


def of_reasons(problem):
    for reason in problem["properties"]["reason"]["enum"]:
        error = ReservoirError(reason, "a sample")
        retryable = "is retryable" if error.retryable else "is not retryable"
        yield from facts(f"reason {reason}", f"has status {error.status}", retryable)


def of_tool(tool):
    subject = f"tool {tool['name']}"
    yield from facts(subject, *(f"is listed with {name}" for name in tool))
    yield from facts(subject, *(f"{name} is {tool[name]}" for name in ("noun", "verb", "writes")))
    yield from _request(subject, tool["schema"], tool["schema"])


def of_openapi(server, document):
    yield from _reply(f"{server} > problem", document["components"]["schemas"]["Problem"], document)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{server} > {method.upper()} {path}"
            yield from facts(route, f"has the id {operation['operationId']}")
            for each in operation.get("parameters", ()):
                subject = f"{route} > {each['in']} {each['name']}"
                yield from facts(subject, each.get("required") and REQUIRED)
                yield from _request(subject, each["schema"], document)
            if body := operation.get("requestBody"):
                yield from facts(f"{route} > request", body.get("required") and REQUIRED)
                for kind, content in body["content"].items():
                    subject = f"{route} > request > {kind}"
                    yield from _request(subject, content.get("schema", {}), document)
            for status, reply in operation["responses"].items():
                for kind, content in reply.get("content", {}).items() if status < "400" else ():
                    subject = f"{route} > reply {status} {kind}"
                    yield from _reply(subject, content.get("schema", {}), document)


def _request(subject, schema, document):
    """A line for each thing that it takes, so that it may come to take more."""
    yield from facts(subject, "default" in schema and default(schema["default"]))
    for form in _forms(schema, document) if subject.count(" > ") < MAX_DEPTH else ():
        yield from facts(subject, *(f"takes {value!r}" for value in form.get("enum", ())))
        if "enum" not in form:
            yield f"{subject}: takes any {form.get('type', 'value')}"
        for name, field in form.get("properties", {}).items():
            yield from facts(f"{subject} > {name}", name in form.get("required", ()) and REQUIRED)
            yield from _request(f"{subject} > {name}", field, document)
        if form.get("items"):
            yield from _request(f"{subject} > each", form["items"], document)


def _reply(subject, schema, document):
    """One line for all its types, since a client is not ready for another, such as null."""
    forms = _forms(schema, document) if subject.count(" > ") < MAX_DEPTH else []
    types = sorted({form["type"] for form in forms if "type" in form})
    yield from facts(subject, types and f"is {' or '.join(types)}")
    for form in forms:
        yield from facts(subject, *(f"can be {value!r}" for value in form.get("enum", ())))
        for name, field in form.get("properties", {}).items():
            always = name in form.get("required", ())
            yield from facts(f"{subject} > {name}", always and "is always there")
            yield from _reply(f"{subject} > {name}", field, document)
        for inner in (form.get("items"), form.get("additionalProperties")):
            if inner and isinstance(inner, dict):
                yield from _reply(f"{subject} > each", inner, document)


def _forms(schema, document):
    """The alternatives that a schema allows, with references followed."""
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _forms(target, document)
    if "anyOf" in schema:
        return [form for each in schema["anyOf"] for form in _forms(each, document)]
    return [schema]
