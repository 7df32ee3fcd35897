"""An operator's day, with real processes, by the steps in the runbook."""

import asyncio
import json
from collections import Counter

from tests.forward.harness import Downstream
from tests.support.makers import GitHub, Sent
from tests.support.server import Server, run, wait_for
from tests.support.traffic import steadily

OLD, NEW = GitHub("the old secret"), GitHub("the new secret")


async def test_rotate_pause_replay_and_move_with_nothing_refused_or_lost(tmp_path):
    await (service := Downstream()).start()
    try:
        await asyncio.to_thread(operate, tmp_path, service)
    finally:
        await service.stop()


def operate(folder, service):
    db, config, secrets = folder / "old.db", folder / "reservoir.toml", folder / "secrets"
    config.write_text(
        f'[streams.hooks]\nsender = "github"\nsecrets_file = "{secrets}"\n'
        f'forward_to = "{service.url}"'
    )
    secrets.write_text(OLD.secret)
    sender = verifier = OLD
    service.answer = lambda r: 200 if verifier.accepts(Sent(r.body, r.headers)) else 401

    def command(line, *more, db=db):
        done = run(*line.split(), *more, "--db", db)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def reload_with(*makers):
        secrets.write_text("\n".join(maker.secret for maker in makers))
        assert server.reload() is None
        more()

    def figures():
        return server.get("/v1/capacity").json()["streams"]["hooks"]

    def send(number):
        return server.post(*sender.event(number).to("hooks")).status

    def delivered(count):
        """The next requests that the service takes."""
        wait_for(lambda: len(service.taken) >= count, "the deliveries")
        wait_for(lambda: not figures()["pending_rows"], "their acknowledgements")
        taken, service.taken = service.taken, []
        return {request.headers["Idempotency-Key"]: request.body for request in taken}, len(taken)

    with Server(db, "--config", config) as server:
        with steadily(send) as ([statuses], more):
            reload_with(OLD, NEW)
            sender = NEW
            command("pause delivery --stream hooks")
            wait_for(lambda: not figures()["replaying_rows"], "the last sends")
            verifier, seen = NEW, len(service.seen)
            reload_with(NEW, OLD)
            assert len(service.seen) == seen > 0 and figures()["pending_rows"] > 0
            command("resume delivery --stream hooks")
            reload_with(NEW)
        sent = Counter(OLD.event(number).body for number in range(len(statuses)))
        first, count = delivered(len(sent))
        assert set(statuses) == {200} and count == len(service.seen)
        assert Counter(first.values()) == sent and count == len(sent)

        found = json.loads(command("events list --key key-3 --json"))
        assert first[found["id"]] == found["body"].encode() == OLD.event(3).body

        assert command("events replay --since 1h") == f"Replayed {len(sent):,} events.\n"
        again, _ = delivered(len(sent))
        assert Counter(again.values()) == sent and not again.keys() & first.keys()

        command("pause delivery")
        assert {send(len(sent) + number) for number in range(20)} == {200}
        backlog = folder / "backlog.jsonl"
        backlog.write_text(command("events export --state pending,replaying"))

    command("events import --trust", backlog, "--config", config, db=folder / "new.db")
    with Server(folder / "new.db", "--config", config) as server:
        exported = map(json.loads, backlog.read_text().splitlines())
        assert delivered(20) == ({event["id"]: event["body"].encode() for event in exported}, 20)
        assert send(len(sent)) == 200 and figures()["events_duplicate"] == 1
