"""docs/recipes.md, run as one settings file, with each sender's own code on both sides.

SIMULATION_SCALE=30 stops the receiving Prometheus for a minute.
"""

import asyncio
import gzip
import hmac
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from reservoir import Reservoir
from tests.forward.harness import Downstream, until
from tests.grafana.monitoring import running_prometheus
from tests.http.client import JSON
from tests.support import free_port
from tests.support.makers import MAKERS, TIMED, Sent
from tests.support.nginx import nginx_with
from tests.support.server import Server, environment, wait_for

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
SCALE = int(os.environ.get("SIMULATION_SCALE", "1"))
WEBHOOKS = {maker.name: maker for maker in MAKERS if maker.name != "standard"}
TOKENS = {name: f"the-token-of-{name}" for name in ("other", "otlp", "prometheus", "loki")}
SECRETS = {name: maker.secret for name, maker in WEBHOOKS.items()} | TOKENS
OPERATOR = {"Authorization": "Bearer operate"}

# The server, with a clock that is ten minutes slow until SIGUSR1.
TEN_MINUTES_AGO = """
import signal, time
from reservoir.cli import main
now = time.time
time.time = lambda: now() - 600
signal.signal(signal.SIGUSR1, lambda *_: (setattr(time, "time", now), print("later", flush=True)))
main()
"""
EXPORT = """
from opentelemetry.exporter.otlp.proto.http import log_exporter, metric_exporter, trace_exporter
from opentelemetry.sdk import logs, metrics, trace
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

traces, loggers = trace.TracerProvider(), logs.LoggerProvider()
traces.add_span_processor(SimpleSpanProcessor(trace_exporter.OTLPSpanExporter()))
traces.get_tracer("test").start_span("some traces").end()
loggers.add_log_record_processor(SimpleLogRecordProcessor(log_exporter.OTLPLogExporter()))
loggers.get_logger("test").emit(body="some logs")
reader = PeriodicExportingMetricReader(metric_exporter.OTLPMetricExporter())
meters = metrics.MeterProvider([reader])
meters.get_meter("test").create_counter("count", description="some metrics").add(1)
meters.shutdown()
"""


class Recipes:
    def __init__(self, folder):
        self.folder, self.db, self.port = folder, folder / "hooks.db", free_port()
        for name, secret in SECRETS.items():
            (folder / name).write_text(f"{secret}\n")

    def blocks(self, language, downstream_port=None):
        text = "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))
        ports = {"8470": self.port}
        text = re.sub(r"(?<=127.0.0.1:)\d+", lambda m: str(ports.get(m[0], downstream_port)), text)
        return text.replace("/run/secrets", str(self.folder))

    def serve(self, downstream_port, **options):
        (settings := self.folder / "settings.toml").write_text(self.blocks("toml", downstream_port))
        env = {f"RESERVOIR_STREAMS__{name}__FORWARD_MAX_BACKOFF": "200ms" for name in SECRETS}
        env["RESERVOIR_OPERATE_TOKEN"] = "operate"
        server = Server(self.db, "--config", settings, env=env, **options)
        self.port = server.port
        return server

    def check_no_secret_is_in(self, *texts):
        """Nor in the database. A compressed body could hide one, but no body here has any."""
        everything = b"".join(path.read_bytes() for path in self.folder.glob("hooks.db*"))
        everything += repr(texts).encode()
        assert [name for name, secret in SECRETS.items() if secret.encode() in everything] == []


@pytest.fixture
def recipes(tmp_path):
    return Recipes(tmp_path)


@pytest.fixture
async def downstream():
    downstream = Downstream()
    yield downstream
    await downstream.stop()


def held(server, name):
    return server.get(f"/v1/streams/{name}/capacity", OPERATOR).json()


async def test_six_senders_pass_nginx_and_their_sdks_verify_ten_minutes_later(recipes, downstream):
    def as_each_service_does(request):
        path, _, query = request.path.partition("?")
        return (
            200 if WEBHOOKS[path[1:]].accepts(Sent(request.body, request.headers, query)) else 400
        )

    downstream.answer, sent = as_each_service_does, {}
    with (
        recipes.serve(downstream.port, command=(sys.executable, "-c", TEN_MINUTES_AGO)) as server,
        nginx_with(recipes.blocks("nginx"), recipes.folder) as proxy,
    ):
        for name, maker in WEBHOOKS.items():
            for number in range(4):
                first, retry = (maker.event(number, attempt, 600) for attempt in range(2))
                assert [proxy.post(*each.to(name)).status for each in (first, retry)] == [200, 200]
                assert maker.accepts(first) == (maker not in TIMED)
                sent.setdefault(name, []).append(first.body)
            assert held(server, name)["pending_rows"] == 4
            server.wait_for_log(f"stream {name}: forwarding to")

        server.process.send_signal(signal.SIGUSR1)
        server.wait_for_log("later")
        await downstream.start()
        await until(lambda: len(downstream.seen) == 24)
        for name, bodies in sent.items():
            taken = [each.body for each in downstream.taken if each.path.startswith(f"/{name}")]
            assert sorted(taken) == sorted(bodies)
        assert await asyncio.to_thread(server.stop) == 0
        recipes.check_no_secret_is_in(server.log, downstream.seen)
    with Reservoir.open(recipes.db, read_only=True) as buffer:
        assert (buffer.check(), buffer.snapshot().pending_rows) == ([], 0)


async def test_nginx_passes_githubs_largest_and_nothing_but_doors(recipes, downstream):
    body = b'"%s"' % (b"x" * 25_000_000)
    with (
        recipes.serve(downstream.port) as server,
        nginx_with(recipes.blocks("nginx"), recipes.folder) as proxy,
    ):
        headers = JSON | WEBHOOKS["github"].sign(body, "large", 0)
        assert proxy.post("/in/github", body, headers).status == 200
        assert held(server, "github")["pending_bytes"] > len(body)
        assert proxy.post(f"/in/prometheus?token={TOKENS['prometheus']}", b"x").status == 200
        recipes.check_no_secret_is_in(server.log, (recipes.folder / "access.log").read_text())
        for path in ("/v1/events", "/in/../v1/events", "/in/%2e%2e/metrics", "/metrics/../in/x/y"):
            assert proxy.get(path, OPERATOR).status in (404, 405)


async def test_otlp_loki_and_another_webhook_arrive_as_they_were_sent(recipes, downstream):
    from logging_loki.emitter import LokiEmitterV1

    await downstream.start()
    # The exporters post through this, so that their own bytes can be compared.
    tap = Downstream()
    await tap.start()

    async def pass_on(request):
        reply = server.post(request.path, request.body, dict(request.headers))
        assert (reply.body, reply.headers["Content-Type"]) == (b"", "application/x-protobuf")
        return reply.status

    tap.answer, recipes.port = pass_on, tap.port
    exports = recipes.blocks("sh").replace("%20TOKEN", f"%20{TOKENS['otlp']}")
    env = environment(dict(re.findall(r"export (OTEL_\w+)=(.*)", exports)) | {"no_proxy": "*"})
    with recipes.serve(downstream.port) as server:
        command = [sys.executable, "-c", EXPORT]
        done = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True)
        await tap.stop()
        assert (done.returncode, done.stderr) == (0, b"")

        url = re.search(r"Push to `http://127.0.0.1:8470(\S+)`", PAGE)[1]
        loki = LokiEmitterV1(server.url + url, auth=("anyone", TOKENS["loki"]))
        loki.session.trust_env = False
        loki(logging.makeLogRecord({"name": "test", "levelname": "INFO"}), "a line")  # or it raises
        loki.close()

        for body in (b'{"event": {"id": 1}}', b'{"event": {"id": 1}, "retry": true}'):
            mac = hmac.digest(TOKENS["other"].encode(), body, "sha256").hex()
            assert server.post("/in/other", body, {"X-Signature": f"sha256={mac}"}).status == 200
        await until(lambda: len(downstream.taken) == 5)
        assert held(server, "other")["total_accepted"] == 1
        recipes.check_no_secret_is_in(server.log, downstream.seen)

    arrived = {request.path: request for request in downstream.taken}
    assert len(tap.taken) == 3
    for sent in tap.taken:
        got = arrived[sent.path.removeprefix("/in/otlp")]
        assert (got.body, got.headers["Content-Encoding"]) == (sent.body, "gzip")
        assert f"some {got.path.removeprefix('/v1/')}".encode() in gzip.decompress(got.body)
        assert "Authorization" not in got.headers
    assert json.loads(arrived["/loki/api/v1/push"].body)["streams"][0]["values"][0][1] == "a line"
    assert arrived["/other"].body == b'{"event": {"id": 1}}'


@pytest.mark.timeout(120 + 4 * SCALE)
def test_a_prometheus_that_was_stopped_gets_every_sample_of_another(recipes, tmp_path):
    sender_port, port = free_port(), free_port()

    def receiver():
        flag = "--web.enable-remote-write-receiver"
        return running_prometheus("", tmp_path / "receiver", port, flag)

    def has_samples_after(prometheus, moment):
        with suppress(ConnectionError, json.JSONDecodeError):
            return prometheus.values(f"timestamp(up) > {moment}")

    def samples(prometheus, moment):
        found = prometheus.api("query", query='{job="self"}[1h]', time=moment)["result"]
        return {json.dumps(each["metric"], sort_keys=True): each["values"] for each in found}

    scrape = {"job_name": "self", "static_configs": [{"targets": [f"127.0.0.1:{sender_port}"]}]}
    config = f"global: {{scrape_interval: 200ms}}\nscrape_configs: [{json.dumps(scrape)}]\n"
    with (
        recipes.serve(port) as server,
        running_prometheus(config + recipes.blocks("yaml"), tmp_path, sender_port) as sender,
    ):
        with receiver() as second:
            wait_for(lambda: has_samples_after(second, 0), "the first samples")
        back_at = time.time() + 2 * SCALE
        wait_for(lambda: has_samples_after(sender, back_at), "the outage to pass", 30 + 2 * SCALE)
        assert held(server, "prometheus")["pending_rows"] > 1
        with receiver() as second:
            wait_for(lambda: has_samples_after(second, back_at + 1), "the backlog")
            wanted = samples(sender, back_at)
            assert sum(map(len, wanted.values())) > 1000 * SCALE
            assert samples(second, back_at) == wanted
        assert held(server, "prometheus")["dead_letter_rows"] == 0
