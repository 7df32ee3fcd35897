"""Signals, and the deadline by which a server must have stopped."""

import asyncio
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable

from reservoir.cli.kit.exits import EXIT_FAILED

log = logging.getLogger(__name__)

STOP_SECONDS = 9.5  # for a process that runs forwarders, which promise ten


def _never() -> float:
    return -math.inf


class StopRequest:
    """The request to stop a server, by SIGTERM, SIGINT or `ask`. It starts the deadline."""

    def __init__(
        self, deadline_seconds: float, progressed_at: Callable[[], float] = _never
    ) -> None:
        """`progressed_at` gives a `time.monotonic()` from which the deadline counts anew."""
        self._progressed_at = progressed_at
        self.asked = asyncio.Event()
        self._deadline_seconds = deadline_seconds
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.ask, number.name)

    def ask(self, why: str) -> None:
        # A second signal changes nothing. One Ctrl-C often arrives twice: from the terminal, and
        # from a parent such as make that passes it on.
        if not self.asked.is_set():
            self.asked.set()
            begin_stopping(why, self._deadline_seconds, self._progressed_at)


def begin_stopping(why: str, seconds: float, progressed_at: Callable[[], float] = _never) -> None:
    log.info("stopping: %s", why)
    late = f"could not stop within {seconds:g} s; exiting with everything accepted kept"
    exit_after(seconds, EXIT_FAILED, late, progressed_at)


def exit_after(
    seconds: float,
    status: int,
    error: str | None = None,
    progressed_at: Callable[[], float] = _never,
) -> None:
    """Ends the process then, even if a thread hangs. Whatever was accepted is already committed."""

    def give_up() -> None:
        while (left := progressed_at() + seconds - time.monotonic()) > 0:
            time.sleep(left)
        if error:
            log.error(error)
        os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
