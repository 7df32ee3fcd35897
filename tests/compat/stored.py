"""Writes what a user would have stored, and reads it back, through the public API alone.

A release's archive has a folder for each sample. Its `read.json` is what that release read there.
The checks take all that they expect from that file, so a later release may write more.
"""

import asyncio
import gzip
import hmac
import io
import json
import multiprocessing
import os
import shutil
import signal
import tarfile
from pathlib import Path
from urllib.parse import urlsplit

import reservoir.http
from ars_adapter import TOOLS, ArsStore, ResidentWindow, restore
from reservoir import AsyncReservoir, Limits, NewEvent, Reservoir, Retention
from tests.compat.surface.facts import HAS_STREAMS
from tests.support.server import Endpoint

DAY_SECONDS = 86_400
ACCOUNT = "acme"
ME = {"actor": "ci", "why": "naïve ☃"}
EVENT_FIELDS = (
    *("seq", "id", "content_type", "key", "headers", "size"),
    *("accepted_at", "state", "attempts", "lapses", "error"),
)
# The figures of a snapshot that the file decides, and not the machine or the process.
FIGURES = (
    *("admitting", "limits", "retention", "owner", "key_rows", "ledger_repairs"),
    *("pending_rows", "replaying_rows", "delivered_rows", "dead_letter_rows"),
    *("pending_bytes", "replaying_bytes", "delivered_bytes", "dead_letter_bytes"),
    *("oldest_pending_at", "oldest_pending_seconds"),
)
STREAM_FIGURES = (
    *("copy_of", "compression", "limits", "retention", "floor_rows", "floor_bytes", "key_rows"),
    *("pending_rows", "replaying_rows", "delivered_rows", "dead_letter_rows", "pending_bytes"),
    *("total_accepted", "total_acknowledged", "ingress_paused_at", "delivery_paused_at"),
)
ORIGIN_FIELDS = ("method", "path", "query", "encoding", "has_content_type", "proof")
STATUS = ("account", "epoch", "fenced", "watermark", "mirror_lag_events", "last_full_snapshot_at")
# Each tool that gets one record, with the list that names them all and the argument that it takes.
GETS = {
    "ars_task_result": ("ars_task_list", "run_id"),
    "ars_seed_get": ("ars_task_list", "run_id"),
    "board_get": ("board_list", "id"),
    "member_get": ("member_list", "id"),
    "driver_flight_get": ("driver_flight_list", "id"),
    "driver_kv_get": ("driver_kv_list", "key"),
}


class Clock:
    """Samples are written in its first minute, and read in its second, whatever the real date."""

    def __init__(self, seconds=60):
        self.seconds = seconds

    def time(self):
        return 1_700_000_000.0 + self.seconds

    def monotonic(self):
        return 1_000.0 + self.seconds


def open_buffer(folder, clock=None, **options):
    return Reservoir.open(
        folder / "events.db", clock=clock or Clock(), auto_maintain=False, **options
    )


def open_store(path, objects, clock=None, **options):
    return ArsStore.open(path, account=ACCOUNT, objects=objects, clock=clock or Clock(), **options)


def read_buffer(buffer):
    snapshot = buffer.snapshot().as_dict()
    with buffer.read() as view:
        orders = view.execute("SELECT id, note, hex(scan) FROM orders ORDER BY id").fetchall()
        last_seq = view.last_seq
    return {
        "events": _read_events(buffer),
        "snapshot": {name: snapshot[name] for name in FIGURES},
        "orders": [list(row) for row in orders],
        "last_seq": last_seq,
    }


def read_streams(buffer):
    return {
        name: {
            "events": _read_events(buffer.stream(name, create=False)),
            "snapshot": {figure: snapshot[figure] for figure in STREAM_FIGURES},
        }
        for name, snapshot in buffer.snapshot().as_dict()["streams"].items()
    }


def _read_events(queue):
    return [_read_event(event) for event in queue.events(limit=1000)]


def _read_event(event):
    read = {"body": event.body.hex(), **{name: getattr(event, name) for name in EVENT_FIELDS}}
    if HAS_STREAMS:
        origin = event.origin and {name: getattr(event.origin, name) for name in ORIGIN_FIELDS}
        read |= {"stream": event.stream, "origin": origin}
    return read


def read_store(store):
    read = {"board_export": store.call("board_export", {}), "log": []}
    for name in (name for name in TOOLS if name.endswith("_list")):
        page = store.call(name, {"limit": 3})
        read[name] = page["items"]
        while page["next_cursor"]:
            page = store.call(name, {"limit": 3, "cursor": page["next_cursor"]})
            read[name] += page["items"]
    after_seq = 0
    while (page := store.log.read(after_seq=after_seq, limit=7))["entries"]:
        read["log"] += page["entries"]
        after_seq = page["next_after_seq"]
    for name, (listing, key) in GETS.items():
        read[name] = [store.call(name, {key: item[key]}) for item in read[listing]]
    return read


def read_status(store):
    return {name: getattr(store.status(), name) for name in STATUS}


def restored(folder):
    """The store that the sample's bucket gives, without its database."""
    path = folder / "restored.db"
    limits = Limits(reserve_bytes=None)
    report = restore(path, account=ACCOUNT, objects=folder / "bucket", limits=limits)
    assert (report.missing_objects, report.warnings) == ([], [])
    return open_store(path, folder / "bucket")


def archive():
    """Writes the samples in the working directory, and returns them as a .tar.xz."""
    root = Path("samples").absolute()
    writers = {"killed": _killed, "closed": _closed, "ars": _ars}
    if HAS_STREAMS:
        writers["streams"] = _streams
    for name, write in writers.items():
        (folder := root / name).mkdir(parents=True)
        keyed = write(folder)
        # From a copy, since opening changes a file and a restore changes a bucket.
        copy = shutil.copytree(folder, root.with_name(name))
        if name == "ars":
            with open_store(copy / "acme.db", copy / "bucket") as store:
                read = {"database": read_store(store), "status": read_status(store)}
            with restored(copy) as store:
                read["bucket"] = read_store(store)
        else:
            with open_buffer(copy) as buffer:
                read = {"database": (read_streams if name == "streams" else read_buffer)(buffer)}
        (folder / "read.json").write_text(json.dumps(read | {"keyed": keyed}, indent=1))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as tar:
        tar.add(root, ".", filter=anonymous)
    return packed.getvalue()


def _fill(buffer, clock):
    """Returns each call that had a key, with its receipts."""
    keyed = []

    def with_key(bodies, key, **fields):
        if len(bodies) == 1:
            receipts = [buffer.append(bodies[0], key=key, **fields)]
        else:
            receipts = buffer.append_many(bodies, key=key, **fields)
        call = {"bodies": [body.hex() for body in bodies], "key": key, "fields": fields}
        keyed.append(call | {"receipts": [[each.seq, each.size] for each in receipts]})

    with_key([b"only its key is left"], "pruned")
    buffer.ack(buffer.claim())
    clock.seconds += 1
    with_key([b"delivered"], "clé-1", content_type="text/plain; charset=utf-8")
    buffer.ack(buffer.claim())
    buffer.maintain()  # two delivered events are more than max_delivered_bytes

    buffer.append({"rejected": True}, headers={"X-Source": "edge-1"})
    buffer.dead_letter(buffer.claim(), error="422: naïve ☃\nsecond line")
    buffer.append({"redriven": True})
    buffer.dead_letter(events := buffer.claim(), error="the first time")
    buffer.append({"lapsed": True})
    buffer.claim(lease_seconds=1)
    clock.seconds += 2
    buffer.claim(lease_seconds=600)
    buffer.append({"delayed": True})
    buffer.retry(buffer.claim(), delay_seconds=900, error="503")
    buffer.redrive([events[0].seq])

    clock.seconds += 1
    buffer.append(b"")
    buffer.append(bytes(range(256)), content_type="image/png", headers={"A": "1", "B": ""})
    buffer.append({"big": 2**80, "text": "naïve ☃", "long": "several pages " * 2000})
    with_key([b'{"price": 1.10}'], "order-1", content_type="application/json")
    with_key([b"one", b"two", b"three"], "batch-1")
    buffer.append_many([NewEvent([1], key="own", headers={"C": "3"}), None])
    with buffer.transaction() as tx:
        tx.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, note TEXT, scan BLOB)")
        tx.execute("INSERT INTO orders VALUES (1, 'paid', x'00ff'), (2, NULL, NULL)")
        tx.append({"paid": 1})
    return keyed


def _new_buffer(folder, clock):
    limits = Limits(max_pending_rows=500, max_pending_bytes=None, reserve_bytes=2**20)
    retention = Retention(pending=30 * DAY_SECONDS, keys=7 * DAY_SECONDS, max_delivered_bytes=50)
    return open_buffer(folder, clock, limits=limits, retention=retention, first_seq=1000)


def _closed(folder):
    with _new_buffer(folder, clock := Clock(0)) as buffer:
        return _fill(buffer, clock)


def _killed(folder):
    keyed = _closed(folder)

    def write_and_die():
        buffer = open_buffer(folder, Clock(30))
        buffer.ack(buffer.claim())
        with buffer.transaction() as tx:
            tx.execute("INSERT INTO orders VALUES (3, 'only in the WAL', NULL)")
            tx.append(b"only in the WAL", key="late")
        os.kill(os.getpid(), signal.SIGKILL)

    # A fork runs the very code that is being recorded.
    process = multiprocessing.get_context("fork").Process(target=write_and_die)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    return keyed


def _streams(folder):
    """Returns the one append that had a key, with its seq."""
    repetitive = b"this compresses well " * 2000
    _new_buffer(folder, Clock(0)).close()
    asyncio.run(_through_doors(folder, repetitive))
    with open_buffer(folder, Clock(0)) as buffer:
        buffer.append(b"in default")
        orders = buffer.stream(
            "orders",
            limits=Limits(max_pending_rows=100, min_share=0.1),
            retention=Retention(keys=DAY_SECONDS, max_delivered_bytes=20),
        )
        audit = buffer.stream("audit", copy_of="orders")
        orders.append_many([b"ok", b"rejected", b"leased", b"delayed", repetitive])
        seq = orders.append(repetitive, key="clé", headers={"X-Source": "edge-1"}).seq
        orders.ack(orders.claim())
        orders.dead_letter(orders.claim(), error="422")
        orders.claim(lease_seconds=600)
        orders.retry(orders.claim(), delay_seconds=900, error="503")
        audit.dead_letter(audit.claim(), error="only in the copy")
        buffer.stream("plain", compression="off").append(repetitive)
        buffer.stream("empty")
        buffer.stream("paused").append(b"held back")
        for flow in ("ingress", "delivery"):
            buffer.pause(flow, stream="paused")
        # With more keys than one step deletes, so that maintenance has yet to finish with it.
        dropped = buffer.stream("dropped", retention=Retention(keys=DAY_SECONDS))
        for turn in range(30):
            dropped.append_many(NewEvent(b"", key=f"{turn}-{n}") for n in range(50))
            dropped.ack(dropped.claim(50))
        buffer.drop_stream("dropped")
    return [{"stream": "orders", "body": repetitive.hex(), "key": "clé", "seq": seq}]


async def _through_doors(folder, body):
    """A signed request with a key, and an unproved one with every other part of an origin."""
    http, secret = reservoir.http, "a-dummy-secret"
    doors = {
        "github": http.Door(sender="github", secrets=[secret]),
        "open": http.Door(sender="none", paths=["/below"]),
    }
    signed = {
        "Content-Type": "text/plain",
        "X-GitHub-Event": "push",
        "X-GitHub-Delivery": "delivery-1",
        "X-Hub-Signature-256": f"sha256={hmac.digest(secret.encode(), body, 'sha256').hex()}",
    }
    requests = [
        ("POST", "/in/github", body, signed),
        ("PUT", "/in/open/below?a=1", gzip.compress(body, mtime=0), {"Content-Encoding": "gzip"}),
    ]
    opening = AsyncReservoir.open(folder / "events.db", clock=Clock(0), auto_maintain=False)
    async with await opening as buffer:
        app = http.create_app(buffer, http.HttpSettings(doors=doors))
        async with http.listen(app, port=0) as url:
            for request in requests:
                reply = await asyncio.to_thread(Endpoint(urlsplit(url).port).request, *request)
                assert reply.status < 300, reply.body


def _ars(folder):
    """Returns each call that had a key, with its reply, and whether the bucket has it."""
    clock, keyed = Clock(0), []
    options = {"retention": ResidentWindow(max_rows=5), "limits": Limits(reserve_bytes=2**20)}
    with open_store(folder / "acme.db", folder / "bucket", clock, **options) as store:

        def call(tool, **arguments):
            clock.seconds += 0.25
            reply = store.call(tool, arguments := arguments | {"provenance": ME})
            if "idempotency_key" in arguments:
                keyed.append({"tool": tool, "arguments": arguments, "reply": reply})
            return reply

        def large(title):
            return f"{title} is too large for a row. " * 3000

        def work(number):
            session = call("ars_session_checkin", role="builder", **{"class": "flight"})
            held = {"session_id": session["session_id"], "item_id": f"item-{number}"}
            call("ars_lease_claim", **held, ttl_seconds=3600)
            return held, call("ars_task_run", prompt=f"Do № {number}", **held)["run_id"]

        call("workstream_upsert", id="web", title="Web", priority="high")
        call("board_upsert", id="item-0", title="Log | in", workstream="web", notes=large("A note"))
        call("member_upsert", id="ada", name="Ada", data={"big": 2**80}, idempotency_key="first")
        call("member_upsert", id="gone", role="guest")
        call("driver_flight_upsert", id="f-1", status="up", data=[1.5, None])
        call("driver_kv_upsert", key="large", value={"text": large("A value")})
        call("ars_log_append", type="custom", data=large("An entry"))
        for number in range(7):
            held, run_id = work(number)
            status = "failed" if number % 3 else "succeeded"
            result = {"summary": "done", "output": large("A result") if number == 0 else number}
            call("ars_task_complete", run_id=run_id, status=status, result=result)
            call("ars_session_checkout", session_id=held["session_id"], debrief={"n": number})
        store.alarm(full=True)

        held, _ = work(7)
        call("ars_session_heartbeat", session_id=held["session_id"], note="still here")
        call("member_remove", id="gone")
        call("board_upsert", id="item-7", title="In the tail", priority=2, idempotency_key="tail")
        store.alarm()
        keyed[:] = [each | {"mirrored": True} for each in keyed]

        call("ars_task_run", prompt=large("A prompt that is not mirrored"), idempotency_key="late")
        call("driver_kv_upsert", key="late", value=None)
    return keyed
