"""Runs the SDK's transport on standard input and output, and ends it in good order.

Left to itself, the SDK reads a line of any length, cannot be stopped while it waits for one, does
not answer one that is not JSON, and drops the answers that it owes when the input ends.
"""

import asyncio
import json
import logging
import re
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from ars_adapter.server.mcp.tools import checked_message, problem_of
from reservoir import InvalidRequest, ReservoirError

log = logging.getLogger(__name__)

# At the end, reads are dropped once no answer has gone out for this long. It is short, because a
# client soon kills a server that lingers, and the last alarm is still to come.
_QUIET_SECONDS = 1.0
_PART_BYTES = 64 * 1024
_EDGE_BYTES = 256
# A client waits for the answer that has its id. Clients put that before or after the parameters,
# so it can be found at an edge of a message that cannot be parsed.
_ID = rb'"id"\s*:\s*(-?[1-9]\d*|0|"[\w .:-]*")'
_ID_AT_AN_EDGE = re.compile(rb"^\s*\{[^{]*?%b\s*,|%b[^}]*\}\s*$" % (_ID, _ID))


class _Refused(NamedTuple):
    error: ReservoirError
    edges: bytes

    def answer(self) -> SessionMessage:
        found = _ID_AT_AN_EDGE.search(self.edges)
        request_id = json.loads(found[1] or found[2]) if found else None
        error = types.ErrorData(
            code=types.PARSE_ERROR, message=str(self.error), data=problem_of(self.error)
        )
        return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error))


async def serve(
    server: Server[Any], max_line_bytes: int, stop: asyncio.Event, no_more_calls: Callable[[], None]
) -> None:
    """Until the input ends or `stop` is set. Every write has ended by the time that it returns."""
    to_server, server_reads = anyio.create_memory_object_stream[SessionMessage | Exception]()
    server_writes, from_server = anyio.create_memory_object_stream[SessionMessage]()
    owed: set[types.RequestId | None] = set()
    answered = asyncio.Event()

    async def good_lines() -> AsyncIterator[str]:
        async for line in _lines_until(stop, max_line_bytes):
            if isinstance(line, _Refused):
                log.error("%s", line.error.detail)
                await client_reads.send(line.answer())
            else:
                yield line

    async def pass_requests() -> None:
        async with to_server:
            async for item in client_sends:
                if isinstance(item, SessionMessage) and type(item.message) is types.JSONRPCRequest:
                    owed.add(item.message.id)
                await to_server.send(item)
            no_more_calls()
            with suppress(TimeoutError):
                while owed:
                    answered.clear()
                    async with asyncio.timeout(_QUIET_SECONDS):
                        await answered.wait()

    async def pass_answers() -> None:
        async with client_reads:
            async for item in from_server:
                await client_reads.send(item)
                if isinstance(item.message, types.JSONRPCResponse | types.JSONRPCError):
                    owed.discard(item.message.id)
                    answered.set()

    try:
        async with (
            stdio_server(cast("anyio.AsyncFile[str]", good_lines())) as streams,
            anyio.create_task_group() as tasks,
        ):
            client_sends, client_reads = streams
            tasks.start_soon(pass_requests)
            tasks.start_soon(pass_answers)
            await server.run(server_reads, server_writes, server.create_initialization_options())
    except* (ConnectionError, anyio.BrokenResourceError):
        log.warning("the client has gone, and did not get every answer")


async def _lines_until(stop: asyncio.Event, max_bytes: int) -> AsyncIterator[str | _Refused]:
    loop, taken = asyncio.get_running_loop(), threading.Semaphore(0)
    lines: asyncio.Queue[str | _Refused | None] = asyncio.Queue()

    def read() -> None:
        # A RuntimeError says that the loop has closed, so that nobody wants the lines.
        with suppress(RuntimeError):
            try:
                for line in _read_lines(max_bytes):
                    loop.call_soon_threadsafe(lines.put_nowait, line)
                    taken.acquire()
            finally:
                loop.call_soon_threadsafe(lines.put_nowait, None)

    # A daemon, since nothing can interrupt its read.
    threading.Thread(target=read, name="ars-stdin", daemon=True).start()
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: lines.put_nowait(None))
    try:
        while (line := await lines.get()) is not None:
            yield line
            taken.release()
    finally:
        stopping.cancel()


def _read_lines(max_bytes: int) -> Iterator[str | _Refused]:
    # Not `sys.stdin` itself: Python aborts at exit if a thread is still reading from that.
    with open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
        while line := stdin.readline(max_bytes + 1):
            head, tail = line[:_EDGE_BYTES], line[-_EDGE_BYTES:]
            if len(line) > max_bytes and not line.endswith(b"\n"):
                while not tail.endswith(b"\n") and (part := stdin.readline(_PART_BYTES)):
                    tail = (tail + part)[-_EDGE_BYTES:]
                detail = f"the message is larger than {max_bytes} bytes (see max_body_bytes)"
                error = ReservoirError("event_too_large", detail, limit=max_bytes)
                yield _Refused(error, head + b"{}" + tail)
            elif line.strip():
                try:
                    yield checked_message(line)
                except InvalidRequest as invalid:
                    yield _Refused(invalid, head + b"{}" + tail)
