"""What a release has stored, every later one reads. What a later one stored is refused."""

import json
from pathlib import Path

import apsw
import pytest

from ars_adapter import restore
from ars_adapter.model import migrations
from ars_adapter.model.tables import MIRRORED
from ars_adapter.objects import formats
from ars_adapter.objects.tails import read_tail
from tests.ars.gates import LOCAL, tables_of
from tests.ars.harness import contents, everything, fill_log, populate, query, refused

# The objects of a small account as version 1 wrote them, and what the tools showed of it.
# It stands for users' buckets, so it is never made again: a new version gets a file of its own.
VERSION_1 = Path(__file__).with_name("objects_v1.json")


def test_objects_of_version_1_restore(location, restored):
    saved = json.loads(VERSION_1.read_text(encoding="utf-8"))
    for key, text in saved["objects"].items():
        (location / key).parent.mkdir(parents=True, exist_ok=True)
        (location / key).write_bytes(text.encode())
    ars = restored()
    assert json.loads(json.dumps(everything(ars))) == saved["shown"]
    assert ars.verify().problems == []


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
