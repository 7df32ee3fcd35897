"""A bucket's calls are slow but independent, so several are kept in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(call: Callable[[T], R], items: Iterable[T], *, width: int = 8) -> Iterator[R]:
    """Like `map`, in order, but at most `width` calls ahead of the consumer."""
    with ThreadPoolExecutor(width, thread_name_prefix="ars-objects") as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(copy_context().run, call, item))
            if len(waiting) == width:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
