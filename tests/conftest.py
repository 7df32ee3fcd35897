import gc
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import apsw
import pytest
from hypothesis.internal.conjecture import providers

from reservoir import Limits, Reservoir
from reservoir.storage import opening
from reservoir.storage.space import headroom
from tests.support import FakeClock

# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hypothesis also draws the constants of whichever modules are imported by then, so one seed would
# give other histories in each run. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants

# No test has a reason to trust a public authority, and loading them all would be a fifth of what it
# costs to start a server.
os.environ["SSL_CERT_FILE"] = os.devnull

# SQLite takes a lock at every allocation, for statistics that nothing reads. It accepts this
# setting only while it is shut down.
apsw.shutdown()
apsw.config(apsw.SQLITE_CONFIG_MEMSTATUS, False)
apsw.initialize()

# These spend the headroom, or count on the real layout of the files. All others get a small one.
_WITH_WHOLE_HEADROOM = [
    Path(__file__).parent / part
    for part in (
        *("compat", "storage/space", "engine/test_posture.py"),
        *("faults/test_contention.py", "faults/test_machine.py", "faults/test_migration.py"),
        *("faults/test_power_cuts.py", "faults/test_processes.py"),
    )
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is made here lasts the whole run, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _small_headroom(request):
    """Writing 11 MiB of zeros for each new file would be much of what a short test costs."""
    # Not the `monkeypatch` fixture: this early, it would be undone only after every other teardown.
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(request.path.is_relative_to, _WITH_WHOLE_HEADROOM)):
            for size in ("WAL_BYTES", "SPARE_BYTES", "BALLAST_BYTES"):
                patch.setattr(headroom, size, 64 * 1024)
            patch.setattr(opening, "WAL_BYTES", headroom.WAL_BYTES)  # what each open tries to write
        yield


@pytest.fixture(autouse=True)
def _undo_what_serve_does_to_its_process():
    """Some tests run it in this one, as far as its first error."""
    hooks = sys.excepthook, sys.unraisablehook, threading.excepthook
    yield
    sys.excepthook, sys.unraisablehook, threading.excepthook = hooks
    logging.captureWarnings(False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"


@pytest.fixture
def clock():
    return FakeClock()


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
    """What statvfs says is free; None makes it fail. Real disks are in tests/storage/space."""
    disk = SimpleNamespace(free=10**10, total=10**11)

    def usage(_):
        if disk.free is None:
            raise PermissionError("statvfs")
        sizes = {"f_frsize": 1, "f_blocks": disk.total, "f_bfree": disk.free, "f_bavail": disk.free}
        return SimpleNamespace(**sizes, f_files=0)

    monkeypatch.setattr(os, "statvfs", usage)
    return disk
