"""What the adapter's tests share, apart from fixtures."""

import hashlib
from contextlib import closing, contextmanager

import apsw
import pytest

from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.model.tables import MIRRORED
from ars_adapter.objects import open_objects
from reservoir import ReservoirError

BY = {"actor": "test"}
DAY = 86_400
KIB = 1024

on_both_backends = pytest.mark.parametrize("bucket", ["directory", "s3"], indirect=True)


class Bucket:
    """A real object store behind a switch, with a record of its calls.

    `before` and `after` are called with the operation and the key, and may raise.
    """

    def __init__(self, location):
        self.real = open_objects(location)
        self.calls = []
        self.down = False
        self.before = self.after = lambda operation, key: None

    def read(self, key):
        with self._call("read", key):
            yield from self.real.read(key)

    def keys(self, prefix, after=""):
        with self._call("keys", prefix):
            yield from self.real.keys(prefix, after)

    def create(self, key, data):
        with self._call("create", key):
            return self.real.create(key, data)

    def delete(self, key):
        with self._call("delete", key):
            self.real.delete(key)

    def prepare(self):
        with self._call("prepare", ""):
            self.real.prepare()

    def written(self):
        return [key for operation, key in self.calls if operation in ("create", "delete")]

    def listed(self, prefix):
        return sorted(self.real.keys(prefix))

    def get(self, key):
        return b"".join(self.real.read(key))

    def lose(self, key):
        """Remove an object behind the store's back."""
        with alarm_path():
            self.real.delete(key)

    def plant(self, key, data):
        self.lose(key)
        with alarm_path():
            assert self.real.create(key, data)

    def damage(self, key):
        """Flip one bit in the middle of an object."""
        data = bytearray(self.get(key))
        data[len(data) // 2] ^= 1
        self.plant(key, bytes(data))

    @contextmanager
    def _call(self, operation, key):
        self.calls.append((operation, key))
        if self.down:
            raise ObjectsUnreachable(key, "the bucket is down")
        self.before(operation, key)
        yield
        self.after(operation, key)


def path_of(database):
    """The file of an open store, or the path itself."""
    return database._account.path if hasattr(database, "_account") else database


@contextmanager
def connected(database):
    """The file itself, over a connection that shares no code with the adapter."""
    with closing(apsw.Connection(str(path_of(database)), flags=apsw.SQLITE_OPEN_READWRITE)) as db:
        db.set_busy_timeout(5000)
        yield db


def query(database, sql, *params):
    with connected(database) as db:
        return db.execute(sql, params).fetchall()


def count(database, table):
    return query(database, f"SELECT count(*) FROM {table}")[0][0]


def contents(database):
    """The count and hash of each table that a restore has to bring back."""
    found = {}
    with connected(database) as db, db:
        for table in MIRRORED:
            rows = db.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()
            found[table] = len(rows), hashlib.sha256(repr(rows).encode()).hexdigest()
    return found


def whole_log(ars, after_seq=0, limit=1000):
    entries = []
    while (page := ars.log.read(after_seq=after_seq, limit=limit))["entries"]:
        entries += page["entries"]
        after_seq = page["next_after_seq"]
    return entries


def every(list_tool, **arguments):
    """All the items of a list, by following its cursor."""
    page = list_tool(**arguments)
    items = page["items"]
    while page["next_cursor"] is not None:
        page = list_tool(**arguments, cursor=page["next_cursor"])
        items += page["items"]
    return items


def everything(ars):
    """The account as the tools show it."""
    nouns = (ars.sessions, ars.leases, ars.board, ars.workstreams, ars.runs, ars.members)
    lists = [every(noun.list) for noun in (*nouns, ars.driver_flights, ars.driver_kv)]
    run_ids = [run["run_id"] for run in every(ars.runs.list)]
    bodies = [(ars.runs.result(run_id=id), ars.runs.seed(run_id=id)) for id in run_ids]
    return lists, bodies, whole_log(ars), ars.board.export()


def fill_log(ars, entries, data=None):
    """Many entries in one commit, since a sync for each would take too long."""
    with ars._account.write(BY) as write:
        for _ in range(entries):
            write.log("filler", data)


def multiply(ars, table, copies):
    """Add copies of the table's first row."""
    key, *rest = (name for (name,) in query(ars, "SELECT name FROM pragma_table_info(?)", table))
    new_key = f"(SELECT max(seq) FROM {table}) + n" if table == "log_entries" else f"{key} || n"
    query(
        ars,
        f"""WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT {copies})
        INSERT INTO {table} ({key}, {", ".join(rest)})
        SELECT {new_key}, {", ".join(rest)} FROM (SELECT * FROM {table} LIMIT 1), copies""",
    )


def check_in(ars, item_id=None, **more):
    return ars.sessions.checkin(
        role="builder", class_="flight", item_id=item_id, provenance=BY, **more
    )


def finished_run(ars, prompt="Fix the login", result="done"):
    run_id = ars.runs.run(prompt=prompt, provenance=BY)["run_id"]
    ars.runs.complete(run_id=run_id, status="succeeded", result=result, provenance=BY)
    return run_id


def populate(ars, tag="a"):
    """Put something into every noun's table, with a large value and a removal among it."""
    ars.workstreams.upsert(id=f"stream-{tag}", title="Sign-in", provenance=BY)
    ars.board.upsert(id=f"item-{tag}", title="Fix", notes=tag * 70_000, priority=1, provenance=BY)
    ars.sessions.checkout(session_id=check_in(ars, f"old-{tag}")["session_id"], provenance=BY)
    check_in(ars, f"item-{tag}", idempotency_key=f"key-{tag}")
    ars.members.upsert(id=f"member-{tag}", name="Zoë", data={"n": 2**70}, provenance=BY)
    ars.driver_flights.upsert(id=f"flight-{tag}", status="up", provenance=BY)
    ars.driver_kv.upsert(key=f"kept-{tag}", value=[1.5, None, "\0\u2028"], provenance=BY)
    ars.driver_kv.upsert(key="gone", value=1, provenance=BY)
    ars.driver_kv.remove(key="gone", provenance=BY)
    return finished_run(ars, f"prompt {tag}", {"summary": f"result {tag}"})


@contextmanager
def refused(reason, naming=""):
    """Expect an error with this reason, whose detail has this text in it."""
    with pytest.raises(ReservoirError) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value
    assert naming in caught.value.detail


def largest_row_bytes(database):
    rows = [row for table in MIRRORED for row in query(database, f"SELECT * FROM {table}")]
    return max(sum(len(str(value).encode()) for value in row if value is not None) for row in rows)
