"""`with` blocks that still clean up when an interrupt arrives on their way in or out.

Ctrl-C, or an exception from a signal handler, can arrive inside `__enter__` after the generator has
yielded, or inside `__exit__` before it is resumed. `contextlib.contextmanager` then leaves the
generator suspended, holding its lock, for as long as anybody keeps the traceback.

A `with` statement looks up `__exit__` when it starts, and drops that object however it ends. Here
each lookup makes a new object, so a weak reference to it tells when the statement is over. If the
generator is still suspended then, it is closed.
"""

import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def interrupt_safe(
    function: Callable[P, Generator[T, None, None]],
) -> Callable[P, AbstractContextManager[T]]:
    """Use in place of `contextmanager` where the block holds a lock or a transaction."""

    @wraps(function)
    def begin(*args: P.args, **keywords: P.kwargs) -> Any:
        return _Block(function(*args, **keywords))

    return begin


class _WatchedExit:
    def __get__(self, block: "_Block | None", _: type) -> Callable[..., bool | None]:
        if block is None:  # as ExitStack looks it up
            return _Block.leave
        leave = partial(_Block.leave, block)
        block.watch = weakref.ref(leave, partial(_close_if_suspended, block.generator))
        return leave


class _Block:
    __exit__ = _WatchedExit()

    def __init__(self, generator: Generator[Any, None, None]) -> None:
        self.generator = generator
        self.watch: object = None
        self._manager = _as_manager(generator)

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def leave(self, *exception: Any) -> bool | None:
        handled = self._manager.__exit__(*exception)
        self.watch = None  # skip the callback, in which Python would swallow an interrupt
        return handled


_as_manager = contextmanager(lambda generator: generator)


def _close_if_suspended(generator: Any, _: object) -> None:
    if generator.gi_suspended:
        generator.close()
