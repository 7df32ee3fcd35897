"""The tools over MCP, through the official SDK. Call `require_sdk` before importing a module.

tools.py makes the SDK's server, and stdio.py and streamable_http.py join it to a client.
"""

from importlib import import_module

from reservoir import InvalidRequest


def require_sdk() -> None:
    try:
        import_module("ars_adapter.server.mcp.tools")
    except ImportError as cause:
        error = InvalidRequest(
            "MCP needs the mcp extra where `ars` runs: pip install 'ingress-reservoir[mcp]'"
        )
        error.status, error.action = 501, "Install the extra, and restart."
        raise error from cause
