"""How the lines of a surface are spelt."""

import inspect

from reservoir import Reservoir

REQUIRED = "is required"
HAS_STREAMS = hasattr(Reservoir, "stream")  # release 0.1.0 has none, and no doors or MCP either


def facts(subject, *traits):
    """The subject's own line, and one for each trait that is not false."""
    return [subject, *(f"{subject}: {trait}" for trait in traits if trait)]


def default(value):
    """The same for equal values, and free of addresses and of the names of private modules."""
    if inspect.ismodule(value):
        return f"defaults to the module {value.__name__}"
    if inspect.isroutine(value):
        return "defaults to a function"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"defaults to {value!r}"
