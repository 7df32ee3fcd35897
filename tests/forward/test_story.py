"""`reservoir serve` in front of a service that dies, each in a process of its own."""

import json
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime

from standardwebhooks import Webhook

from tests.forward.harness import SECRET
from tests.support import free_port
from tests.support.server import Server, wait_for

SENDERS_SECRET = "whsec_dGhlLXNlbmRlcnMtb3duLWtleQ=="

# Writes down each body whose signature verifies, and only then answers.
SERVICE = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from standardwebhooks import Webhook

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        Webhook(sys.argv[3]).verify(body, dict(self.headers))
        with open(sys.argv[2], "a") as received:
            print(body.hex(), file=received)
        self.send_response(204)
        self.end_headers()

HTTPServer.request_queue_size = 64
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@contextmanager
def service(port, received):
    process = subprocess.Popen([sys.executable, "-c", SERVICE, str(port), received, SECRET])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def test_every_accepted_webhook_arrives_signed_though_the_service_died(tmp_path):
    port, received, accepted = free_port(), tmp_path / "received", set()
    flags = ["--forward-to", f"http://127.0.0.1:{port}/hook", "--forward-max-backoff", "0.2s"]
    flags += ["--max-pending-rows", 20, "--key-header", "webhook-id"]
    secrets = {"RESERVOIR_WEBHOOK_SECRET": SENDERS_SECRET, "RESERVOIR_FORWARD_SECRET": SECRET}

    def post(number):
        body, now = b'{ "n": %d,\n "price": 1.10 }' % number, datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": f"msg_{number}",
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(SENDERS_SECRET).sign(f"msg_{number}", now, body.decode()),
        }
        reply = server.post("/v1/events", body, headers)
        if reply.status == 202:
            accepted.add(body)
        return reply

    def drained():
        return server.get("/v1/capacity").json()["pending_rows"] == 0

    with Server(tmp_path / "events.db", *flags, env=secrets) as server:
        with service(port, received):
            assert [post(number).status for number in range(10)] == [202] * 10
            wait_for(drained, "the first events to arrive")

        assert [post(number).status for number in range(10, 30)] == [202] * 20
        refusal = post(30)
        assert (refusal.status, json.loads(refusal.body)["reason"]) == (503, "pending_rows")
        wait_for(lambda: b"forward_backing_off 1" in server.get("/metrics").body, "the backoff")

        with service(port, received):
            wait_for(drained, "the backlog to arrive")
            assert post(30).status == 202
            wait_for(drained, "the refused event to arrive")

        assert server.get("/v1/capacity").json()["dead_letter_rows"] == 0
        assert server.stop() == 0
        assert "Connection refused" in server.log
        assert SECRET[6:] not in server.log

    assert len(accepted) == 31
    assert sorted(map(bytes.fromhex, received.read_text().split())) == sorted(accepted)
