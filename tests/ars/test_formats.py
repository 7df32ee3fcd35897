"""What a release has stored, every later one reads. What a later one stored is refused."""

import json
from contextlib import suppress
from pathlib import Path

import apsw
import pytest

from ars_adapter import restore
from ars_adapter.model import migrations
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.model.tables import MIRRORED
from ars_adapter.objects import formats
from ars_adapter.objects.layout import Tail
from ars_adapter.objects.tails import read_tail
from ars_adapter.recovery.verifying import verify
from tests.ars.gates import LOCAL, tables_of
from tests.ars.harness import contents, everything, fill_log, populate, query, refused

# objects_vN.json has the objects of a small account as version N wrote them, and what the tools
# showed of it. It stands for users' buckets, so it is never made again.


@pytest.mark.parametrize("version", range(1, formats.VERSION + 1))
def test_objects_of_every_version_restore(location, restored, version):
    path = Path(__file__).with_name(f"objects_v{version}.json")
    saved = json.loads(path.read_text(encoding="utf-8"))
    for key, text in saved["objects"].items():
        (location / key).parent.mkdir(parents=True, exist_ok=True)
        (location / key).write_bytes(text.encode())
    assert verify(account="acme", objects=location).problems == []
    ars = restored()
    assert json.loads(json.dumps(everything(ars))) == saved["shown"]
    assert ars.verify().problems == []


def plant_version_1(ars, bucket, first, titles):
    """A tail object as version 1 wrote it, with a change to one item for each title."""
    rows = [
        {"id": "item", "title": title, "created_at_ms": 1, "updated_at_ms": 1, "provenance": "{}"}
        for title in titles
    ]
    changes = [{"op": "put", "table": "board_items", "row": row} for row in rows]
    text = "".join(f"{json.dumps(change)}\n" for change in changes).encode()
    objects, tail = ars._account.objects, Tail(1, first, first + len(rows) - 1)
    fields = {"version": 1, "lines_sha256": formats.sha256(text), **tail._asdict()}
    bucket.plant(objects.tail_key(tail), formats.seal(objects, kind="changes", **fields) + text)
    return objects.tail_key(tail)


def test_overlapping_tail_objects_of_version_1_stand_in_for_each_other(ars, bucket, restored):
    shorter = plant_version_1(ars, bucket, 1, "ab")
    plant_version_1(ars, bucket, 1, "abcd")
    assert restored(3, copy=True).board.get(id="item")["title"] == "b"
    bucket.damage(shorter)
    assert restored(copy=True).board.get(id="item")["title"] == "d"


def test_two_histories_that_version_1_let_in_are_not_spliced(ars, bucket, restored):
    plant_version_1(ars, bucket, 1, "abc")
    plant_version_1(ars, bucket, 1, "uvwxyz")
    with refused("storage_corrupt", "two copies") as caught:
        restored()
    assert "--until 3`" in caught.value.action


def test_a_fork_of_version_1_is_seen_across_a_snapshot(ars, bucket, restored):
    fill_log(ars, 3)
    ars.alarm()
    plant_version_1(ars, bucket, 1, "uvwxyz")
    with refused("storage_corrupt", "two copies"):
        restored()


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_claim_whose_answer_was_lost_around_an_upgrade_is_still_its_own(
    ars, bucket, restored, monkeypatch, epoch
):
    def lose_the_answer(operation, key):
        if operation == "create" and key == ars._account.objects.epoch_key(epoch):
            raise ObjectsUnreachable(key, "timed out")

    bucket.after = lose_the_answer
    for version in (1, 2)[:epoch]:
        fill_log(ars, 1)
        with monkeypatch.context() as patch, suppress(ObjectsUnreachable):
            patch.setattr(formats, "VERSION", version)
            ars.alarm()
    assert ars.status().epoch == epoch - 1
    bucket.after = lambda *_: None
    ars.alarm()
    assert contents(restored()) == contents(ars)


def test_a_store_leaves_an_epoch_of_version_1_so_that_no_older_release_restores_it_short(
    ars, bucket, restored, monkeypatch
):
    fill_log(ars, 1)
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", 1)
        ars.alarm()
    bucket.calls.clear()
    assert (ars.verify().ok, bucket.written()) == (True, [])  # It may be only a copy of the file.
    fill_log(ars, 1)
    assert ars.alarm().took_snapshot
    assert (ars.status().epoch, contents(restored(copy=True))) == (2, contents(ars))
    monkeypatch.setattr(formats, "VERSION", 1)
    with refused("conflict", "has version 2"):
        restored()


def test_the_tables_are_as_the_code_describes_them(ars):
    assert sorted(tables_of(ars)) == sorted([*MIRRORED, *LOCAL])
    for table in MIRRORED.values():
        columns = dict(query(ars, "SELECT name, pk FROM pragma_table_info(?)", table.name))
        assert columns == {name: name == table.key for name in table.columns}


def test_the_database_itself_allows_one_active_lease_for_an_item(ars):
    populate(ars)
    with pytest.raises(apsw.ConstraintError, match=r"leases\.item_id"):
        query(ars, "UPDATE leases SET status = 'active', ended_at_ms = NULL, item_id = 'same'")


def test_a_migrated_database_equals_a_fresh_one_and_older_objects_still_load(
    ars, open_store, restored, monkeypatch
):
    populate(ars)
    ars.alarm()
    ars.close()
    step = ("ALTER TABLE members ADD COLUMN team TEXT",)
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, step])
    migrated, fresh = open_store(), restored()
    schema = "SELECT sql FROM sqlite_schema ORDER BY name"
    assert query(migrated, schema) == query(fresh, schema)
    assert query(migrated, "SELECT name, team FROM members") == [("Zoë", None)]
    assert contents(migrated) == contents(fresh)


def test_a_newer_database_is_refused_untouched(ars, open_store):
    ars.close()
    query(ars, "UPDATE schema_meta SET value = 99 WHERE name = 'schema_version'")
    with refused("conflict", "has version 99") as caught:
        open_store()
    assert "Upgrade" in caught.value.action
    assert query(ars, "SELECT value FROM schema_meta WHERE name = 'schema_version'") == [(99,)]


def test_newer_objects_are_refused_and_not_taken_for_damage(ars, bucket, tmp_path, monkeypatch):
    fill_log(ars, 1)
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", 99)
        ars.alarm()
    with refused("conflict", "has version 99"):
        restore(tmp_path / "new.db", account="acme", objects=bucket)


def test_no_single_changed_bit_of_a_tail_object_goes_unnoticed(ars, bucket, location):
    fill_log(ars, 1)
    ars.alarm()
    objects = ars._account.objects
    [tail] = objects.tails()
    path = location / objects.tail_key(tail)
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for data in flipped + [sound[:at] for at in range(len(sound))]:
        path.write_bytes(data)
        with refused("storage_corrupt", path.name):
            read_tail(objects, tail)


def test_an_object_under_the_wrong_key_is_damage(ars, bucket, restored):
    for _ in range(3):
        fill_log(ars, 1)
        ars.alarm()
    _, second, third = bucket.listed("changes/acme/")
    bucket.plant(third, bucket.get(second))
    with refused("storage_corrupt", "belongs under another key"):
        restored()


def test_stray_files_among_the_objects_are_passed_over(ars, bucket, restored):
    populate(ars)
    ars.alarm()
    for key in ("changes/acme/.DS_Store", "epochs/acme/notes.txt", "snapshots/acme/x/y.jsonl"):
        bucket.plant(key, b"stray")
    assert ars.verify().ok
    assert contents(restored()) == contents(ars)
