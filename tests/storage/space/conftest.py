"""A test that asks for `disk` runs in a child process, which has a filesystem to itself."""

import inspect
import os
import signal
import subprocess
import traceback
from contextlib import suppress

import pytest

from tests.storage.space.tmpfs import Disk, Ext4, fork
from tests.support import program, unavailable


@pytest.fixture(scope="session")
def may_mount(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    command = [program("unshare"), "-Urm", "mount", "-t", "tmpfs", "tmpfs", folder]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        unavailable(f"cannot mount a tmpfs in a user namespace: {probe.stderr}")


@pytest.fixture(scope="session")
def may_mount_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    image = folder.with_suffix(".img")
    subprocess.run([program("mkfs.ext4"), "-q", image, "4M"], check=True, capture_output=True)
    command = [program("unshare"), "-m", "mount", "-o", "loop", image, folder]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        # Even in CI: no package can give a container loop devices.
        pytest.skip(f"cannot mount an image on a loop device: {probe.stderr}")


@pytest.fixture
def disk(request, tmp_path):
    """A tmpfs, unless the test is marked `on_ext4` or `on_both`."""
    kind = getattr(request, "param", Disk)
    request.getfixturevalue("may_mount_images" if kind is Ext4 else "may_mount")
    return kind(tmp_path / "disk")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "disk" not in pyfuncitem.funcargs:
        return None
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    results, report = fork.Pipe(duplex=False)

    def run():
        os.setpgid(0, 0)
        try:
            fixtures["disk"].mount()
            test(**{name: fixtures[name] for name in inspect.signature(test).parameters})
        except BaseException:
            report.send(traceback.format_exc())
        else:
            report.send(None)

    child = fork.Process(target=run)
    child.start()
    report.close()
    try:
        failure = results.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with whatever it started
        child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
