"""The manual's recipes, with the flags that it prints, against a downstream that verifies."""

import json
import re
import shlex
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from tests.http.client import JSON
from tests.http.test_proxies import RECIPE_HEADER
from tests.http.test_webhooks import GITHUB_SECRET, SECRET, from_github, from_standard
from tests.support.nginx import nginx
from tests.support.server import Server, run, wait_for

ROOT = Path(__file__).parents[2]
FORWARD_SECRET = "whsec_b3V0Ym91bmQtb3V0Ym91bmQ="


@contextmanager
def downstream(judge):
    """Answers each POST with the status `judge(headers, body)`, and yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(judge(self.headers, body))
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook"
        finally:
            server.shutdown()


def test_the_github_recipe_delivers_all_that_a_receiver_checks_at_githubs_largest_size(tmp_path):
    flags = re.search(r"\| GitHub \|.*\| `(.*)` \|", (ROOT / "docs/security.md").read_text())[1]
    bodies = {f"d-{size}": b'"%s"' % (b"x" * (size - 2)) for size in (9, 1_100_000, 25 * 2**20)}
    arrived = {}

    def as_octokit_does(headers, body):
        signed = headers["X-Hub-Signature-256"] == from_github(body)["X-Hub-Signature-256"]
        named = headers["X-GitHub-Event"] == "push" and headers["X-GitHub-Delivery"]
        if not (signed and named and headers["Content-Type"] == "application/json"):
            return 400
        arrived[headers["X-GitHub-Delivery"]] = body
        return 200

    env = {"RESERVOIR_GITHUB_SECRET": GITHUB_SECRET}
    with (
        downstream(as_octokit_does) as url,
        Server(tmp_path / "hooks.db", *shlex.split(flags), "--forward-to", url, env=env) as server,
    ):
        for delivery, body in bodies.items():
            headers = JSON | {"X-GitHub-Event": "push", "X-GitHub-Delivery": delivery}
            assert server.post("/v1/events", body, headers | from_github(body)).status == 202
        wait_for(lambda: arrived == bodies, "every delivery")


def tell_the_story(folder, bodies, quota):
    """Posts `bodies` through nginx during an outage. Gives the statuses that they first got."""
    db, mended, arrived = folder / "hooks.db", threading.Event(), []

    def service(headers, body):
        if not mended.is_set():
            return 503
        Webhook(FORWARD_SECRET).verify(body, dict(headers))
        arrived.append(body)
        return 200

    def post(number):
        body = bodies[number]
        signature = from_standard(body, message_id=f"msg_{number}")
        return proxy.post("/v1/events", body, JSON | signature)

    def postures():
        families = text_string_to_metric_families(server.get("/metrics").body.decode())
        gauges = {family.name: family.samples for family in families}
        limiting = [each.labels["reason"] for each in gauges["reservoir_limiting"] if each.value]
        assert gauges["reservoir_admission_open"][0].value == (not limiting)
        return {
            "readyz": proxy.get("/readyz").json().get("reason"),
            "capacity": server.get("/v1/capacity").json()["limiting"],
            "gauges": next(iter(limiting), None),
            "status": json.loads(run("status", "--json", "--db", db).stdout)["limiting"],
        }

    # No operate token, though the recipe has one: forgetting it must give nothing away.
    env = {"RESERVOIR_WEBHOOK_SECRET": SECRET, "RESERVOIR_FORWARD_SECRET": FORWARD_SECRET}
    flags = ("--key-header", "webhook-id", "--max-pending-bytes", quota)
    flags += ("--forward-max-backoff", "200ms")
    with (
        downstream(service) as url,
        Server(db, *flags, "--forward-to", url, env=env) as server,
        nginx(server.url, folder, RECIPE_HEADER) as proxy,
    ):
        statuses = [post(number).status for number in range(len(bodies))]
        refused = [number for number, status in enumerate(statuses) if status == 503]
        assert set(statuses) == {202, 503}
        server.wait_for_log("refusing new events: pending_bytes")
        for _ in range(2):
            assert post(refused[-1]).json()["reason"] == "pending_bytes"
            said = postures()
            assert said == dict.fromkeys(said, "pending_bytes")
        assert "admitting new events again" not in server.log

        stranger = proxy.get("/v1/events")
        assert (stranger.status, stranger.json()["reason"]) == (403, "forbidden")
        assert server.log.count("refusing new events") == 1
        assert server.log.count("stored events can be read without a token") == 1

        mended.set()
        wait_for(lambda: server.get("/v1/capacity").json()["pending_rows"] == 0, "the drain")
        assert set(postures().values()) == {None}
        server.wait_for_log("admitting new events again")
        for number in refused:
            wait_for(lambda number=number: post(number).status == 202, "room")
        wait_for(lambda: len(arrived) >= len(bodies), "every event")
        assert sorted(arrived) == sorted(bodies)
    return statuses


def test_the_readmes_story_through_nginx_refuses_says_so_everywhere_and_drains(tmp_path):
    random = Random(1)
    texts = (random.randbytes(random.randrange(3_000, 12_000)).hex() for _ in range(40))
    statuses = tell_the_story(tmp_path, [json.dumps({"text": t}).encode() for t in texts], "200KiB")
    assert statuses.count(503) > 20
