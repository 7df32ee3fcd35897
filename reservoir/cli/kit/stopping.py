"""Signals, and the deadline by which a server must have stopped."""

import asyncio
import logging
import os
import signal
import threading

from reservoir.cli.kit.exits import EXIT_FAILED

log = logging.getLogger(__name__)

STOP_SECONDS = 9.5  # for a process that runs forwarders, which promise ten


class StopRequest:
    """The request to stop a server, by SIGTERM, SIGINT or `ask`. It starts the deadline."""

    def __init__(self, deadline_seconds: float) -> None:
        self.asked = asyncio.Event()
        self._deadline_seconds = deadline_seconds
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.ask, number.name)

    def ask(self, why: str) -> None:
        # A second signal changes nothing. One Ctrl-C often arrives twice: from the terminal, and
        # from a parent such as make that passes it on.
        if not self.asked.is_set():
            self.asked.set()
            begin_stopping(why, self._deadline_seconds)


def begin_stopping(why: str, seconds: float) -> None:
    log.info("stopping: %s", why)
    late = f"could not stop within {seconds:g} s; exiting with everything accepted kept"
    exit_after(seconds, EXIT_FAILED, late)


def exit_after(seconds: float, status: int, error: str | None = None) -> None:
    """Ends the process then, even if a thread hangs. Whatever was accepted is already committed."""

    def give_up() -> None:
        if error:
            log.error(error)
        os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
