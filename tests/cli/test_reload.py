"""SIGHUP, sent to a real server."""

import asyncio
import itertools
import json
import signal
import ssl
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from reservoir import Reservoir
from tests.forward.harness import Downstream, until
from tests.support import free_port
from tests.support.makers import GitHub, Sent
from tests.support.server import Server, make_certificate, patched
from tests.support.traffic import steadily

SECRET = "hunter2-hunter2"
IN_FORCE = "reservoir_config_last_reload_successful"


@pytest.fixture
def config(tmp_path):
    return tmp_path / "reservoir.toml"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def figures(server, token=SECRET):
    families = text_string_to_metric_families(server.get("/metrics", bearer(token)).body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


def test_a_token_a_secret_and_the_certificate_are_rotated_with_no_request_refused(
    db, config, tmp_path
):
    trusted, versions, mount = ssl.create_default_context(), itertools.count(), tmp_path / "mount"

    def publish(*secrets):
        """As Kubernetes does, by swapping one link. Gives the new certificate."""
        (folder := tmp_path / f"version-{next(versions)}").mkdir()
        (folder / "secrets").write_text("\n".join(secrets))
        cert, _ = make_certificate(folder)
        trusted.load_verify_locations(cert)
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(mount)
        return ssl.PEM_cert_to_DER_cert(cert.read_text())

    def at_door(number, secret):
        return server.post(*GitHub(secret).event(number).to("hooks")).status

    def on_one_connection(number):
        kept.request("POST", "/v1/events", b"%d" % number, bearer(in_use))
        with kept.getresponse() as reply:
            reply.read()
            return reply.status

    old, new = f"old,{SECRET}", f"new,{SECRET}"
    publish(in_use := old)
    config.write_text(f'[streams.hooks]\nsender = "github"\nsecrets_file = "{mount}/secrets"')
    flags = ["--config", config, "--ingest-token-file", mount / "secrets"]
    flags += ["--tls-cert", mount / "cert.pem", "--tls-key", mount / "key.pem"]
    with (
        Server(db, *flags, tls=trusted) as server,
        closing(server.connect()) as kept,
        closing(server.connect()) as upload,
    ):
        assert at_door(0, new) == 401
        upload.request("POST", "/v1/events", b"half", {"Content-Length": "8"} | bearer(old))
        kept.connect()
        socket = kept.sock
        with steadily(on_one_connection, lambda n: at_door(n, in_use)) as (statuses, more):
            more()
            publish(old, new)
            assert server.reload() is None
            more()
            in_use = new
            more()
            newest = publish(new)
            assert server.reload() is None
            more()
        assert [set(each) for each in statuses] == [{202}, {200}] and kept.sock is socket
        upload.send(b"rest")
        assert upload.getresponse().status == 202

        assert (server.post("/v1/events", 1, bearer(old)).status, at_door(0, old)) == (401, 401)
        assert server.get("/v1/doors").json()["doors"]["hooks"]["denied"]["wrong_signature"] == 2
        assert server.get("/v1/capacity").json()["pending_rows"] == sum(map(len, statuses)) + 1
        with closing(server.connect()) as fresh:
            fresh.connect()
            assert fresh.sock.getpeercert(binary_form=True) == newest

        (mount / "key.pem").write_bytes((tmp_path / "version-0" / "key.pem").read_bytes())
        (mount / "secrets").write_text(old)
        assert "cannot use" in server.reload()
        assert at_door(0, new) == 200
        assert SECRET not in server.log


def test_bad_settings_change_nothing_and_say_why(db, config, tmp_path):
    def file(name, content):
        (tmp_path / name).write_text(content)
        return f'"{tmp_path / name}"'

    with Reservoir.open(db) as buffer:
        buffer.stream("audit", copy_of="default")
    changes = f'max_keys = 5\nscrape_token = "other"\ningest_token = "{SECRET}"\n'
    reasons = {
        changes + f"operate_token = {SECRET}": "not valid TOML",
        changes + f"operate_token_file = {file('empty', '')}": "has no secret in it",
        changes + f"operate_token_file = {file('spaced', f'a {SECRET}')}": "visible ASCII",
        changes + f'operate_token_file = "{SECRET}"': "operate_token_file in",
        changes + f"forward_to_file = {file('two', f'{SECRET}{chr(10)}b')}": "only one line",
        changes + f'forward_to = "ftp://me:{SECRET}@127.0.0.1"': "forward_to must begin",
        changes + 'keep_alive = 5\ndurability = "process"': "restart can change durability, keep_a",
        changes + 'tls_cert = "cert.pem"': "restart can change whether there is a tls_cert",
        changes + "allow_unprotected = true": "restart can change allow_unprotected",
        changes + '[streams.a]\n[streams.b]\ncopy_of = "absent"': "no such stream",
        changes + '[streams.a]\n[streams.audit]\nsender = "none"': "can have no door",
        "max_keys = 5": "no token to consume or ingest or operate",
        "\n": "is empty",
    }
    config.write_text(good := f'ingest_token = "a"\noperate_token = "{SECRET}"')
    with Server(db, "--config", config) as server:
        started = figures(server)
        for text, reason in reasons.items():
            config.write_text(text)
            assert reason in server.reload()
            now = server.get("/v1/capacity", bearer(SECRET)).json()
            assert now["retention"]["max_keys"] > 5 and set(now["streams"]) == {"default", "audit"}
            assert server.get("/metrics", bearer("other")).status == 401
            assert server.post("/v1/events", 1, bearer("a")).status == 202
        failed = figures(server)
        config.write_text(f"{good}\nkeep_alive = 75")  # as it already is
        assert server.reload() is None
        mended = figures(server)
        assert SECRET not in server.log and "Traceback" not in server.log
    assert [each[IN_FORCE] for each in (started, failed, mended)] == [1, 0, 1]
    loaded_at = "reservoir_config_last_reload_success_timestamp_seconds"
    assert started[loaded_at] == failed[loaded_at] < mended[loaded_at]


def test_a_reload_takes_no_doors_proof_away(db, config):
    config.write_text(f'[streams.hooks]\nsender = "github"\nsecrets = ["{SECRET}"]')
    with Server(db, "--config", config) as server:
        config.write_text('[streams.hooks]\nsender = "none"')
        why = server.reload()
        assert server.post("/in/hooks", 1).status == 401
        assert "never opens" in why and "hooks" in why


async def test_destinations_and_streams_change_with_no_event_lost_or_repeated(db, config):
    downstream, answer = Downstream(), asyncio.Event()
    keys = ["whsec_b2xkLWtleS1vbGQta2V5", "whsec_bmV3LWtleS1uZXcta2V5"]

    async def slowly(request):
        if request.body == b"3":
            await answer.wait()
        return 200

    def taken(path):
        return [each for each in downstream.taken if each.path == f"/hook/{path}"]

    same = f'[streams.same]\nforward_to = "{downstream.url}/same"\n'
    config.write_text(
        f'forward_to = "{downstream.url}/old"\nforward_ordered = true\nmax_keys = 5\n{same}'
        f'[streams.leaves]\nsender = "none"\nforward_to = "http://127.0.0.1:{free_port()}"\n'
        'forward_backoff = "1ms"'
    )
    downstream.answer = slowly
    await downstream.start()
    try:
        with Server(db, "--config", config) as server:
            server.post("/v1/streams/same/pause", {"flow": "ingress"})
            server.post("/v1/limits", {"retention": {"max_keys": 6}})
            for number in range(8):
                server.post("/v1/events", number)
                server.post("/in/leaves", number)
            await until(lambda: len(downstream.seen) == 4)
            await until(lambda: figures(server)["reservoir_stream_forward_backing_off leaves"])
            before = figures(server)

            config.write_text(
                f'forward_to = "{downstream.url}/new"\nforward_ordered = true\nmax_keys = 5\n'
                f"forward_secret = {json.dumps(keys)}\n{same}"
                f'[streams.comes]\nsender = "github"\nsecrets = ["first", "second"]\n'
                f'forward_to = "{downstream.url}/comes"'
            )
            assert server.reload() is None
            assert server.post("/in/leaves", 1).status == 404
            assert server.post("/v1/streams/comes/events", 1).status == 403
            assert server.post(*GitHub("second").event(1).to("comes")).status == 200
            await until(lambda: taken("comes"))
            assert not taken("new")  # it waits for the send under way
            answer.set()
            await until(lambda: figures(server)["reservoir_forward_delivered_total"] == 9)
            after, now = figures(server), server.get("/v1/capacity").json()
            assert await asyncio.to_thread(server.stop) == 0
            assert server.log.count("stream same: forwarding to") == 1
            assert "the stream leaves has 8 undelivered events" in server.log
    finally:
        await downstream.stop()

    got = [[int(each.body) for each in taken(path)] for path in ("old", "new")]
    assert got == [[0, 1, 2, 3], [4, 5, 6, 7]]
    signed = taken("new")[0]
    assert [Webhook(key).verify(signed.body, dict(signed.headers)) for key in keys] == [4, 4]
    assert GitHub("first").accepts(Sent(*taken("comes")[0][:2]))
    counters = [name for name in before if name.split()[0].endswith(("_total", "_count"))]
    assert [name for name in counters if after[name] < before[name]] == []
    assert after["reservoir_forward_backing_off"] == 0
    assert now["retention"]["max_keys"] == 5 and now["streams"]["same"]["ingress_paused_at"]
    assert now["streams"]["leaves"]["delivery"] is None


def test_sighup_never_kills_a_server_and_one_during_the_start_is_not_lost(db):
    command = patched(
        "import atexit, os, signal\n"
        "hang_up = lambda: os.kill(os.getpid(), signal.SIGHUP)\n"
        "run = server_process.run\n"
        "server_process.run = lambda settings: (hang_up(), run(settings), hang_up())[1]\n"
        "atexit.register(hang_up)"
    )
    with Server(db, command=command) as server:
        server.wait_for_log("reloaded the settings")
        with steadily(lambda _: server.process.send_signal(signal.SIGHUP)) as (_, more):
            for number in range(10):
                assert server.post("/v1/events", number).status == 202
                more()
            assert server.stop() == 0
        assert server.log.endswith("stopped\n") and "ERROR" not in server.log


def test_with_json_every_line_of_the_log_is_an_object(db):
    command = patched(
        "import asyncio, threading, warnings, reservoir.forward\n"
        "async def run(self):\n"
        "    asyncio.get_running_loop().call_soon(lambda: 1 / 0)\n"
        "    (thread := threading.Thread(target=lambda: [][0])).start(), thread.join()\n"
        "    warnings.warn('two\\nlines')\n"
        "    raise RuntimeError('broken\\x1b[2J')\n"
        "reservoir.forward.Forwarder.run = run"
    )
    flags = ("--forward-to", f"http://127.0.0.1:{free_port()}", "--ingest-token", "t")
    with Server(db, "--log-format", "json", *flags, command=command) as server:
        assert server.process.wait(30) == 1
        entries = [json.loads(line) for line in server.log.splitlines()]
        assert "\x1b" not in server.log
    assert all(entry.keys() >= {"time", "level", "logger", "message"} for entry in entries)
    by_logger = {entry["logger"]: entry for entry in entries}
    assert "ZeroDivisionError" in by_logger["asyncio"]["traceback"]
    assert "IndexError" in by_logger["python"]["traceback"]
    assert "two\nlines" in by_logger["py.warnings"]["message"]
    assert sum("set operate_token" in entry["message"] for entry in entries) == 1
    assert entries[-1]["level"] == "CRITICAL" and "broken\x1b[2J" in entries[-1]["message"]


@pytest.mark.parametrize(
    ("flags", "variable", "text", "cause"),
    [
        (["--prot", 1, "--log-format=json"], "text", "", "--prot"),
        ([], "json", "not toml", "not valid TOML"),
        ([], None, 'log_format = "json"\nforward_rate = 1', "needs forward_to"),
    ],
)
def test_a_start_that_fails_says_so_in_json(
    cli, db, config, monkeypatch, flags, variable, text, cause
):
    config.write_text(text)
    if variable:
        monkeypatch.setenv("RESERVOIR_LOG_FORMAT", variable)
    outcome = cli("serve", "--db", db, "--config", config, *flags)
    assert outcome.status == 2 and cause in json.loads(outcome.err)["message"]
