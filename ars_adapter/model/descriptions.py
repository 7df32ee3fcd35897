"""What a caller is told of a tool. For a model, that may be all that it ever reads.

A tool's docstring is its description. Under `Args:` it describes its own arguments, each as
`name: text`, with further lines indented. The rest mean the same in every tool.
"""

import inspect
import re

_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)

_SHARED = {
    "provenance": 'Who is writing, such as {"actor": "builder-1"}. Other members are stored too.',
    "idempotency_key": (
        "Makes a retry safe: the same call with the same key gets the first reply, and changes "
        "nothing. Use a new key for each new call."
    ),
    "session_id": "Your session, from ars_session_checkin.",
    "lease_id": (
        "Your lease on the item. Give it whenever you hold one: if you have lost the item, the "
        "write is then refused with `conflict`, and you should stop work on it."
    ),
    "run_id": "The run, from ars_task_run or ars_task_list.",
    "ttl_seconds": (
        "How long the lease lasts without a heartbeat or a renewal. "
        "If left out, the store's setting applies: 900 unless it was changed."
    ),
    "cursor": (
        "The `next_cursor` of the page before. Go on until that is null, even past an empty page."
    ),
    "limit": "The most to return in one page.",
}


def of_tool(docstring: str | None) -> str:
    return _one_line(_sections(docstring)[0])


def of_arguments(docstring: str | None) -> dict[str, str]:
    own = _ENTRY.findall(_sections(docstring)[1])
    return _SHARED | {name: _one_line(text) for name, text in own}


def _sections(docstring: str | None) -> tuple[str, str]:
    summary, _, arguments = inspect.cleandoc(docstring or "").partition("\nArgs:\n")
    return summary, arguments


def _one_line(text: str) -> str:
    return " ".join(text.split())
