"""The registry's tools as an MCP server."""

import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext

from ars_adapter.model.json_values import parse_json, quoted, to_json
from ars_adapter.model.replies import Reply
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.server.calls import facts_of
from reservoir import ReservoirError

Call = Callable[[str, Any], Awaitable[Reply]]

INSTRUCTIONS = """\
ARS coordinates agents that share a board of work. Every write takes provenance: {"actor": YOU}.
1. ars_session_checkin gives you a session_id.
2. board_claim_next gives you the best free item and a lease on it. Do not list and then claim.
3. While you work, call ars_session_heartbeat well before the lease's expires_at.
4. Finish with board_upsert, giving the item's id and title, status "done" and your lease_id, \
then ars_lease_release. If the lease has ended, the upsert is refused: the item may be another \
agent's, so leave it.
5. Go back to 2. If no item is free, try later or end with ars_session_checkout.
An error has a reason, a detail and an action. If it is retryable, or no answer came, repeat the \
call with the same idempotency_key. "fenced": true means that the account has moved to another \
server: nothing more can be written here."""

_VERSION = version("ingress-reservoir")
_LISTED = {
    name: types.Tool(
        name=name,
        description=tool.description,
        input_schema=tool.schema,
        annotations=types.ToolAnnotations(read_only_hint=not tool.writes, open_world_hint=False),
    )
    for name, tool in TOOLS.items()
}


def server_for(call: Call, *, may_write: bool) -> Server[Any]:
    """`call` runs a tool of the registry, for one account."""

    async def list_tools(_: ServerRequestContext[Any], __: object) -> types.ListToolsResult:
        allowed = [tool for name, tool in _LISTED.items() if may_write or not TOOLS[name].writes]
        return types.ListToolsResult(tools=allowed)

    async def call_tool(
        _: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            if (tool := TOOLS.get(asked.name)) is None:
                detail = f"there is no tool {quoted(asked.name)}; tools/list lists them"
                raise ReservoirError("not_found", detail)
            if tool.writes and not may_write:
                raise ReservoirError("forbidden", f"{tool.name} writes, and this token only reads")
            # Cancelling would not stop the write's thread, which could then commit after the
            # account's last alarm.
            with anyio.CancelScope(shield=tool.writes):
                reply = await call(tool.name, asked.arguments or {})
        except ReservoirError as error:
            return _result(problem_of(error), is_error=True)
        return _result(reply, is_error=False)

    return Server(
        "ars",
        version=_VERSION,
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # Without this, the SDK would list every tool at each call to find the one schema.
        get_tool_input_schema=lambda name: TOOLS[name].schema if name in TOOLS else None,
    )


def checked_message(data: bytes) -> str:
    """The message for the SDK, read as the plain routes read a body.

    The SDK's own parser would keep the last of two values for a name, and refuse half an emoji.
    """
    return json.dumps(parse_json(data, "the message"))


def problem_of(error: ReservoirError) -> Reply:
    problem: Reply = json.loads(error.response(**facts_of(error)).body)
    return problem


def _result(value: Reply, *, is_error: bool) -> types.CallToolResult:
    """As text too, since many clients show a model nothing else."""
    text = types.TextContent(type="text", text=to_json(value))
    return types.CallToolResult(content=[text], structured_content=value, is_error=is_error)
