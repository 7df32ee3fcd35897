"""Real `reservoir` processes: a server on a free port, and single commands."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support import program

COMMAND = (sys.executable, "-m", "reservoir")


def environment(extra=None):
    """This process's environment, without the developer's own RESERVOIR_* settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RESERVOIR_")}
    return kept | (extra or {})


def run(*arguments, input=None, env=None):
    """Run one command to its end; the result has returncode, stdout and stderr as text."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=input,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=60,
    )


def patched(code):
    """The command, with `code` run first."""
    return sys.executable, "-c", f"from reservoir.cli import main, server_process\n{code}\nmain()"


def make_certificate(folder):
    """A new one for 127.0.0.1, and its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    command = [program("openssl"), *options.split(), *names, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def wait_for(condition, what, timeout_seconds=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Endpoint:
    """Sends requests to a port on loopback."""

    def __init__(self, port, tls=None):
        self.port = port
        self._tls = tls

    def connect(self):
        if self._tls:
            return http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=30, context=self._tls
            )
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def request(self, method, path, body=None, headers=None):
        """Bytes are sent as they are, and any other body as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers = {"Content-Type": "application/json", **(headers or {})}
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)


class Server(Endpoint):
    """`with Server(path, "--max-pending-rows", 5) as server:` is listening at `server.url`.

    `prefix` goes before the command, for a wrapper that ends by exec'ing it. `tls` is the client's
    SSLContext. Leaving the block kills whatever is still running.
    """

    path_flag = "--db"

    def __init__(self, db, *flags, env=None, prefix=(), command=COMMAND, tls=None):
        # A file, since a pipe that nobody reads would in time block the server.
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name, "log")
        arguments = [*prefix, *command, "serve", self.path_flag, db, "--port", 0, *flags]
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = self.wait_for_log(r'listening on ([^\s"]+)[\s"]')[1]
        except BaseException:
            self.__exit__()
            raise
        super().__init__(urlsplit(self.url).port, tls)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"the server ended without logging {pattern}:\n{self.log}"
            return match

        return wait_for(found, f"the server to log {pattern}")

    def reload(self):
        """Send SIGHUP. Returns None once it has reloaded, or else the log's reason why not."""

        def outcomes():
            assert self.process.poll() is None, self.log
            return re.findall(r"reloaded the settings|stay in force: (.+)\n", self.log)

        before = len(outcomes())
        self.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: outcomes()[before:], "the reload")[0] or None

    def stop(self, signal_number=signal.SIGTERM):
        """Ask it to end, and return its exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(timeout=30)

    def kill(self):
        self.process.kill()
        self.process.wait()
