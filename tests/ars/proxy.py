"""A real proxy on loopback, between the store and MinIO: it counts, delays, slows and hangs.

with Proxy(minio.environment["AWS_ENDPOINT_URL"]) as proxy:
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
"""

import io
import socket
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_PIECE_BYTES = 16 * 1024
STAGES = ("request", "upload", "reply", "download")


@dataclass
class _Hang:
    method: str | None
    path: str
    at: str
    times: float


class Proxy:
    def __init__(self, upstream_url):
        self.requests = []  # the method and the path of each, in order of arrival
        self.delay_seconds = 0  # before each request is passed on
        self.bytes_per_second = None  # of one link, which all bodies share in both directions
        self.most_in_flight = 0
        self._upstream = urlsplit(upstream_url).netloc
        self._hangs = []
        self._in_flight = 0
        self._lock, self._link = threading.Lock(), threading.Lock()
        self._connections = set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def counts(self):
        """Requests by method. A listing is a GET."""
        return Counter(method for method, _ in list(self.requests))

    def hang(self, method=None, path="", *, at="request", times=1):
        """Fall silent on the next requests whose path holds `path`, until the client gives up.

        `at` is "request" (MinIO sees nothing), "upload" (it gets half of the body), "reply" (it
        does the work, and the client hears nothing) or "download" (the client gets half).
        `times` may be `math.inf`.
        """
        assert at in STAGES
        self._hangs.append(_Hang(method, path, at, times))

    def mend(self):
        """Hang no further request."""
        self._hangs = []

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _arrive(self, method, path):
        """Count the request, and return the stage at which it is to hang, if any."""
        with self._lock:
            self.requests.append((method, path))
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            for hang in self._hangs:
                if hang.times > 0 and hang.method in (None, method) and hang.path in path:
                    hang.times -= 1
                    return hang.at
        return None

    def _leave(self):
        with self._lock:
            self._in_flight -= 1

    def _carry(self, read, write, size):
        while size:
            if not (piece := read(min(size, _PIECE_BYTES))):
                raise ConnectionAbortedError
            if rate := self.bytes_per_second:
                with self._link:
                    time.sleep(len(piece) / rate)
            write(piece)
            size -= len(piece)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.proxy._connections.add(self.connection)
        with suppress(OSError):  # Either end may hang up, and the other then sees just that.
            super().handle()
        self.server.proxy._connections.discard(self.connection)

    def relay(self):
        proxy = self.server.proxy
        stage = proxy._arrive(self.command, self.path)
        try:
            with closing(HTTPConnection(proxy._upstream)) as upstream:
                if stage != "request":
                    time.sleep(proxy.delay_seconds)
                    self._exchange(proxy, upstream, stage)
                while stage and self.rfile.read1(_PIECE_BYTES):
                    pass
        finally:
            proxy._leave()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _exchange(self, proxy, upstream, stage):
        # The Host header is signed, so it goes on as it came.
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            upstream.putheader(name, value)
        upstream.endheaders()

        def send(piece):
            with suppress(OSError):  # MinIO refuses a taken key without reading the body.
                upstream.send(piece)

        size = int(self.headers.get("Content-Length", 0))
        proxy._carry(self.rfile.read, send, size // 2 if stage == "upload" else size)
        if stage == "upload":
            return
        reply = upstream.getresponse()
        body = reply.read()
        if stage == "reply":
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if reply.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        size = len(body) // 2 if stage == "download" else len(body)
        proxy._carry(io.BytesIO(body).read, self.wfile.write, size)
