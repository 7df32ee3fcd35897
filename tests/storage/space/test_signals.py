"""What a caller's signal handler raises is the caller's own, though it be an OSError."""

import errno
import os
import signal

import pytest

from reservoir import Reservoir
from tests.storage.space.backlog import opened

ERRORS = [
    TimeoutError(),
    OSError("mine"),
    TimeoutError(errno.ETIMEDOUT, "too slow"),
    InterruptedError(errno.EINTR, "stop"),
    PermissionError("mine"),
    OSError(errno.ENOSPC, "mine"),
]


@pytest.fixture(params=ERRORS, ids=repr)
def interrupt(request, monkeypatch):
    """Has the handler raise inside the named function, and returns a check that it came through."""

    def handler(*_):
        raise request.param.with_traceback(None)

    def inside(module, name):
        monkeypatch.setattr(module, name, lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
        return pytest.raises(OSError, check=lambda error: error is request.param)

    usual = signal.signal(signal.SIGUSR1, handler)
    yield inside
    signal.signal(signal.SIGUSR1, usual)


def test_it_is_not_taken_for_unknown_free_space(path, interrupt):
    with Reservoir.open(path, auto_maintain=False) as buffer, interrupt(os, "statvfs"):
        buffer.snapshot()


def test_it_is_not_taken_for_a_failing_disk(path, interrupt):
    with Reservoir.open(path, auto_maintain=False) as buffer, interrupt(os, "fsync"):
        buffer.backup(path.with_name("copy.db"))


def test_it_is_not_swallowed_by_a_start_on_a_full_disk(disk, interrupt):
    opened(disk).close()
    disk.fill()
    with interrupt(os, "link"):
        opened(disk)
