import os
import secrets
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from ars_adapter import ArsStore, restore
from tests.ars.harness import Bucket
from tests.support import free_port, program, unavailable


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch):
    """Whatever the developer's shell has, no test may find its way to a real bucket."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "ARS_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture
def location(tmp_path):
    """Where the objects are. `on_both_backends` runs a test against MinIO as well."""
    return tmp_path / "objects"


@pytest.fixture
def bucket(request):
    backend = getattr(request, "param", "directory")
    return Bucket(request.getfixturevalue("s3_url" if backend == "s3" else "location"))


@pytest.fixture
def open_store(tmp_path, bucket, clock):
    """Opens `data/<name>.db` for account acme, and closes it when the test ends."""
    (tmp_path / "data").mkdir(exist_ok=True)
    with ExitStack() as stack:

        def open_store(name="acme", **options):
            options = {"account": "acme", "objects": bucket, "clock": clock, **options}
            return stack.enter_context(ArsStore.open(tmp_path / "data" / f"{name}.db", **options))

        yield open_store


@pytest.fixture
def ars(open_store):
    return open_store()


@pytest.fixture
def restored(tmp_path, bucket, open_store):
    """Restores account acme to a new file, and opens that."""

    def restored(until=None, copy=False, **options):
        name = f"restored-{secrets.token_hex(4)}"
        path = tmp_path / "data" / f"{name}.db"
        restore(path, account="acme", objects=bucket, until=until, copy=copy)
        return open_store(name, **options)

    return restored


class Minio(NamedTuple):
    folder: Path
    environment: dict[str, str]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real MinIO on loopback, with a bucket named `tests`."""
    if find_spec("obstore") is None:
        unavailable("obstore is not installed")
    command, folder = program("minio"), tmp_path_factory.mktemp("minio")
    (folder / "data" / "tests").mkdir(parents=True)
    address, user, password = f"127.0.0.1:{free_port()}", "tester", secrets.token_hex(16)
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    with (folder / "log").open("wb") as log:
        arguments = [command, "server", "--quiet", "--address", address, folder / "data"]
        server = subprocess.Popen(arguments, env=settings, stdout=log, stderr=log)
    try:
        _wait_until_ready(server, address, folder / "log")
        yield Minio(
            folder,
            {
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
            },
        )
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3_url(minio, monkeypatch, no_cloud_settings):
    """A fresh prefix in MinIO. The keys and the endpoint are in the environment."""
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{secrets.token_hex(8)}"


def _wait_until_ready(server, address, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(f"http://{address}/minio/health/cluster", timeout=5).close()
            return
        except OSError:
            time.sleep(0.05)
    pytest.fail(f"MinIO did not start: {log.read_text()}")
