"""A store that can be crashed at any step, beside a record of every state that it committed."""

import shutil
from contextlib import closing, contextmanager
from itertools import count

import apsw

from ars_adapter import ArsSettings, ArsStore, ResidentWindow, restore
from reservoir import Limits, ReservoirError
from tests.ars.harness import DAY, Bucket, contents, path_of
from tests.support import FakeClock

# Small enough for a few steps to reach every bound.
OPTIONS = {
    "retention": ResidentWindow(max_rows=3),
    "limits": Limits(max_pending_rows=40),
    "settings": ArsSettings(max_idempotency_keys=2, run_timeout_seconds=DAY),
}


class Crash(BaseException):
    """The process is dead: no handler may catch this and carry on."""


class Rig:
    """A step is anything that outlasts the process: a commit, or an object made or removed."""

    _last_trial = None, None  # The objects that were last restored from, and what that gave.

    def __init__(self, folder, clock=None):
        self.folder = folder
        self.clock = clock or FakeClock()
        self.bucket = Bucket(folder / "objects")
        self.bucket.before = lambda operation, key: self._require_alive()
        self.bucket.after = self._after_call
        self.on_step = lambda: None
        self.dead = False
        self.commits = []  # The contents after each commit, oldest first.
        self.safe = 0  # A restore may give no commit older than this one.
        self._names = count()

    def new_path(self):
        return self.folder / f"{next(self._names)}.db"

    def open(self, path):
        self.dead = False
        self.ars = ArsStore.open(
            path, account="acme", objects=self.bucket, clock=self.clock, **OPTIONS
        )
        reservoir = self.ars._account.reservoir
        transaction = reservoir.transaction

        @contextmanager
        def watched(**options):
            self._require_alive()
            with transaction(**options) as tx:
                yield tx
            self.commits.append(contents(path))
            self.on_step()

        reservoir.transaction = watched
        self.commits.append(contents(path))

    def image(self, target):
        """The database as a killed process would leave it: its commits, and nothing else."""
        with (
            closing(apsw.Connection(str(path_of(self.ars)))) as source,
            closing(apsw.Connection(str(target))) as copy,
            copy.backup("main", source, "main") as backup,
        ):
            backup.step()
        return target

    def twin(self):
        """A second store, on a copy of the disk."""
        path = self.image(self.new_path())
        return ArsStore.open(path, account="acme", objects=self.bucket, clock=self.clock, **OPTIONS)

    def abandon(self):
        self.dead = True
        self.ars._account.reservoir.close()
        for path in self.folder.glob(f"{path_of(self.ars).name}*"):
            path.unlink()

    def crash_alarm(self, at_step):
        """Die just after that many steps, and start again. False if the pass had fewer."""
        steps = count(1)

        def die():
            if next(steps) == at_step:
                self.dead = True
                raise Crash

        self.on_step = die
        try:
            self.ars.alarm()
            return False
        except Crash:
            survivor = self.image(self.new_path())
            self.abandon()
            self.open(survivor)
            return True
        finally:
            self.on_step = lambda: None

    def restorable(self):
        """What a restore would give now, or None if the account has no objects yet."""
        objects = self.folder / "objects"
        if not objects.exists():
            return None
        # A restore reads nothing else, and many steps leave the objects as they were.
        case = {p.relative_to(objects): p.read_bytes() for p in objects.rglob("*") if p.is_file()}
        if case != Rig._last_trial[0]:
            Rig._last_trial = case, self._restored()
        return Rig._last_trial[1]

    def _restored(self):
        target = self.folder / "trial" / "acme.db"
        try:
            report = restore(target, account="acme", objects=self.folder / "objects", copy=True)
        except ReservoirError as error:
            if error.reason == "not_found":
                return None
            raise
        assert report.missing_objects == []
        found = contents(target)
        shutil.rmtree(target.parent)
        return found

    def assert_restores_to_some_commit(self):
        found = self.restorable()
        assert found in self.commits[self.safe :] or (found is None and self.safe == 0)

    def assert_clean_alarm_saves_everything(self):
        self.ars.alarm()
        live = contents(self.ars)
        if live != self.commits[0]:
            assert self.restorable() == live
            self.safe = len(self.commits) - 1
        status = self.ars.status()
        assert status.mirror_lag_events == 0
        assert max(status.resident_rows.values()) <= OPTIONS["retention"].max_rows

    def _require_alive(self):
        if self.dead:
            raise Crash

    def _after_call(self, operation, key):
        if operation in ("create", "delete"):
            self.on_step()
