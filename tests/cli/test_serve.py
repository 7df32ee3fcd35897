import base64
import json
import signal
import socket
import ssl
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue

import psutil
import pytest
from standardwebhooks import Webhook

from reservoir import Reservoir
from reservoir.cli import server_process
from tests.support import free_port
from tests.support.server import Server, make_certificate, patched

SECRET = "hunter2-hunter2"
SIGNING_SECRET = "whsec_c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"


@contextmanager
def downstream(answer):
    """Gives its URL and a queue of (headers, body). Each reply waits for `answer` to be set."""
    requests = Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.put((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            answer.wait(30)
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            answer.set()
            server.shutdown()


def test_it_serves_on_loopback_and_logs_changes_of_posture_but_no_requests(cli, db):
    with Server(db, "--max-pending-rows", 20) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        assert [each.laddr for each in sockets] == [("127.0.0.1", server.port)]
        assert [server.post("/v1/events", n).status for n in range(40)] == [202] * 20 + [503] * 20
        assert json.loads(cli("status", "--json", "--db", db).out)["pending_rows"] == 20
        server.wait_for_log("pending_rows")
        assert server.stop(signal.SIGINT) == 0
        assert len(server.log.splitlines()) <= 6, server.log
        assert server.log.endswith("stopped\n")


def test_sigterm_answers_an_upload_under_way_and_a_waiting_claim(db, stored):
    with (
        Server(db) as server,
        closing(server.connect()) as claim,
        closing(server.connect()) as upload,
    ):
        claim.request("POST", "/v1/claims", b'{"wait_seconds": 20}')
        upload.request("POST", "/v1/events", b"half", {"Content-Length": "8"})
        assert server.get("/healthz").status == 200
        server.process.terminate()
        server.wait_for_log("stopping: SIGTERM")
        server.process.terminate()
        upload.send(b"rest")
        assert upload.getresponse().status == 202
        assert claim.getresponse().status == 200
        assert server.process.wait(30) == 0
    assert stored() == [b"halfrest"]


def test_what_was_accepted_and_the_limits_survive_sigkill(db):
    with Server(db, "--max-pending-rows", 2) as server:
        assert [server.post("/v1/events", n).status for n in (1, 2)] == [202, 202]
    with Server(db) as server:
        assert server.post("/v1/events", 3).json()["reason"] == "pending_rows"
        events = server.post("/v1/claims", {"limit": 5}).json()["events"]
        assert [event["body"] for event in events] == ["1", "2"]


def test_tls_tokens_and_forwarding_come_from_all_three_sources(db, tmp_path):
    (cert, key), config = make_certificate(tmp_path), tmp_path / "reservoir.toml"
    config.write_text(
        f'keep_headers = ["X-Kind"]\nforward_secret = "{SIGNING_SECRET}"\n'
        f'[forward_headers]\nX-Api-Key = "{SECRET}"'
    )
    answer = threading.Event()
    answer.set()
    with (
        downstream(answer) as (url, requests),
        Server(
            db,
            *("--config", config, "--tls-cert", cert, "--tls-key", key),
            *("--forward-to", f"{url}/hook?key={SECRET}"),
            env={"RESERVOIR_INGEST_TOKEN": SECRET},
            tls=ssl.create_default_context(cafile=cert),
        ) as server,
    ):
        assert server.url.startswith("https://")
        assert server.post("/v1/events", {"a": 1}).status == 401
        sent = {"Authorization": f"Bearer {SECRET}", "X-Kind": "push"}
        assert server.post("/v1/events", {"a": 1}, sent).status == 202
        headers, body = requests.get(timeout=30)
        assert Webhook(SIGNING_SECRET).verify(body, dict(headers)) == {"a": 1}
        assert (headers["X-Kind"], headers["X-Api-Key"]) == ("push", SECRET)
        assert server.stop() == 0
        assert SECRET not in server.log and SIGNING_SECRET not in server.log


def test_sigterm_lets_a_send_under_way_be_recorded(db):
    answer = threading.Event()
    with downstream(answer) as (url, requests), Server(db, "--forward-to", url) as server:
        server.post("/v1/events", 1)
        requests.get(timeout=30)
        server.process.terminate()
        server.wait_for_log("stopping")
        answer.set()
        assert server.process.wait(30) == 0
    with Reservoir.open(db, read_only=True) as buffer:
        assert (buffer.snapshot().pending_rows, buffer.snapshot().delivered_rows) == (0, 1)


def test_events_go_through_the_proxy_whose_password_is_never_logged(db):
    basic = base64.b64encode(f"me:{SECRET}".encode()).decode()
    answer = threading.Event()
    answer.set()
    with downstream(answer) as (url, requests):
        env = {"RESERVOIR_FORWARD_PROXY": url.replace("//", f"//me:{SECRET}@"), "no_proxy": "*"}
        target = f"127.0.0.1:{free_port()}"
        with Server(db, "--forward-to", f"http://{target}/hook", env=env) as server:
            assert server.post("/v1/events", 1).status == 202
            headers, body = requests.get(timeout=30)
            assert server.stop() == 0
            assert SECRET not in server.log and basic not in server.log
    assert (body, headers["Host"]) == (b"1", target)
    assert headers["Proxy-Authorization"] == f"Basic {basic}"


def test_a_forwarder_that_dies_takes_the_server_down_loudly(db):
    command = patched(
        "async def run(self): raise RuntimeError('broken\\x1b[2J')\n"
        "import reservoir.forward; reservoir.forward.Forwarder.run = run"
    )
    with (
        downstream(threading.Event()) as (url, _),
        Server(db, "--forward-to", url, command=command) as server,
    ):
        assert server.process.wait(30) == 1
        assert server.log.endswith("Error: the forwarder failed: RuntimeError: broken\\x1b[2J\n")


def test_a_close_that_hangs_does_not_keep_the_process_alive(db):
    command = patched(
        "import time\nserver_process.STOP_SECONDS = 0.2\n"
        "server_process.AsyncReservoir.close = "
        "lambda _: (server_process.log.info('a\\nb'), time.sleep(100))"
    )
    with Server(db, command=command) as server:
        assert server.stop() == 1
        assert "could not stop within" in server.log
        assert "INFO a\\nb\n" in server.log


@pytest.fixture
def refusal(cli, db, monkeypatch):
    """The error of a `serve` that has to stop before it opens the file."""
    monkeypatch.setattr(server_process, "log_to_stderr", lambda *_: pytest.fail("it went on"))

    def serve(*flags):
        port = [] if "--port" in flags else ["--port", 0]
        outcome = cli("serve", "--db", db, *port, *flags)
        assert (outcome.status, db.exists()) == (2, False)
        return outcome.error

    return serve


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--forward-concurrency 4", "forward_concurrency needs forward_to"),
        ("--forward-to 127.0.0.1:1", "forward_to must begin with http://"),
        ("--forward-to nats://127.0.0.1:1/s --forward-batch-events 5", "is for HTTP"),
        ("--forward-to nats://127.0.0.1:1/s --forward-proxy http://127.0.0.1:2", "is for HTTP"),
        ("--forward-to http://127.0.0.1:1 --forward-proxy 127.0.0.1:2", "forward_proxy must look"),
        ("--forward-to nats://127.0.0.1:1", "nats://host:port/subject"),
        ("--forward-to http://127.0.0.1:1 --forward-timeout 0s", "forward_timeout must be above"),
        ("--host 0.0.0.0 --ingest-token t", "set operate_token"),
        ("--tls-cert absent.pem", "absent.pem"),
        ("--resume-ratio 1.5", "resume_ratio must be"),
        ("--max-pending-row 5", "--max-pending-rows"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_file_is_made(refusal, flags, cause):
    assert cause in refusal(*flags.split())


def test_a_port_in_use_is_found_before_the_file_is_touched(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    "flags",
    [
        ("--ingest-token", f"{SECRET} é"),
        ("--webhook-secret", f"{SECRET}!"),
        ("--port", SECRET),
        ("--ingest-token-file", SECRET),
        (f"--ingest-tokn={SECRET}",),
        ("--forward-to", f"ftp://user:{SECRET}@127.0.0.1"),
        ("--forward-to", f"http://user:{SECRET}@127.0.0.1:port"),
        ("--forward-to", f"nats://user:{SECRET}@127.0.0.1:1"),
        ("--forward-to", "http://127.0.0.1:1", "--forward-proxy", f"socks5://u:{SECRET}@127.0.0.1"),
        ("--forward-headers", "Authorization:", "Bearer", SECRET),
        ("--forward-headers", f"Authorization Bearer {SECRET}"),
        ("--forward-to", "http://127.0.0.1:1", "--forward-headers", f"X-Key: {SECRET}\x01"),
        ("--forward-to", "http://127.0.0.1:1", "--forward-headers", f"X-Key={SECRET}:x"),
    ],
    ids=str,
)
def test_a_mistake_in_a_flag_never_echoes_a_secret(refusal, flags):
    assert SECRET not in refusal(*flags)


@pytest.mark.parametrize(
    "line", ["ingest_token = %s", 'ingest_token = [["%s"]]', 'ingest_tokn = "%s"', 'x = "%s']
)
def test_a_mistake_in_the_file_never_echoes_a_secret(refusal, line):
    Path("reservoir.toml").write_text(line % SECRET)
    assert SECRET not in refusal("--config", "reservoir.toml")
