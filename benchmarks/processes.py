"""Servers on loopback, each in a process of its own."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import psutil

from benchmarks.measuring import require


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def read(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url + path, timeout=30) as reply:
            return reply.read().decode()

    def get(self, path: str) -> Any:
        return json.loads(self.read(path))

    def wait_until_at_rest(self) -> None:
        """It answers before its forwarders have started, and starting hundreds is work."""
        shares = (psutil.Process(self.pid).cpu_percent(interval=0.5) for _ in range(60))
        require(any(share < 5 for share in shares), "the server comes to rest")

    def peak_memory_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} is not on PATH; see docs/performance.md")


def output(name: str, *arguments: object, cwd: Path | None = None) -> str:
    return subprocess.check_output([program(name), *map(str, arguments)], cwd=cwd, text=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(
    *command: object, ready_path: str | None = "/healthz", port: int | None = None
) -> Iterator[Server]:
    """Unless it has a port already, the command is given `--port`. Its log shows if it fails."""
    if port is None:
        command += ("--port", port := free_port())
    arguments = list(map(str, command))
    with TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            server = Server(port, process.pid)
            while not _answers(server, ready_path):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{arguments} did not start: {log.read().decode()}")
                time.sleep(0.01)
            yield server
        finally:
            process.terminate()


def reservoir_server(path: Path, *flags: object) -> AbstractContextManager[Server]:
    return serving(sys.executable, "-m", "reservoir", "serve", "--db", path, *flags)


def idle_server() -> AbstractContextManager[Server]:
    return serving(sys.executable, "-m", "benchmarks.stores_nothing")


def _answers(server: Server, path: str | None) -> bool:
    try:
        if path:
            server.get(path)
        else:
            socket.create_connection(("127.0.0.1", server.port)).close()
    except OSError:
        return False
    return True
