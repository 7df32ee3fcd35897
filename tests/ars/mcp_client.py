"""The official MCP client, for tests."""

import json
from contextlib import asynccontextmanager

from tests.support import unavailable

try:
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client
except ImportError:
    mcp = None


def sdk():
    return mcp or unavailable("mcp is not installed")


@asynccontextmanager
async def over_http(url, account="acme", token=None, **options):
    client = sdk().Client
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    # Nothing here is HTTPS, and loading the certificates would take most of a test's time.
    async with httpx2.AsyncClient(headers=headers, verify=False, timeout=30) as http:
        transport = streamable_http_client(f"{url}/v1/accounts/{account}/mcp", http_client=http)
        async with client(transport, **options) as agent:
            yield agent


async def answer(agent, tool, *, is_error=False, **arguments):
    result = await agent.call_tool(tool, arguments)
    assert result.is_error == is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content
