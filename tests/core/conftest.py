from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from reservoir import Limits, Reservoir


@pytest.fixture
def opened(path, clock):
    """Opens the test's file. Keywords that are not options of `open` are limits."""
    with ExitStack() as stack:

        def open_(**named):
            limits = {name: named.pop(name) for name in vars(Limits()).keys() & set(named)}
            options = {"limits": Limits(**limits), "clock": clock, "auto_maintain": False} | named
            return stack.enter_context(Reservoir.open(path, **options))

        yield open_


@pytest.fixture
def buffer(opened):
    return opened()


@pytest.fixture
def disk(monkeypatch):
    """What psutil reports as free; None makes it fail. Really full disks are in tests/disk."""
    disk = SimpleNamespace(free=10**10, total=10**11)

    def usage(_):
        if disk.free is None:
            raise PermissionError("statvfs")
        return disk

    monkeypatch.setattr(psutil, "disk_usage", usage)
    return disk
