"""A handle's connections and transactions. A write loads the ledger, and saves it as it commits."""

import logging
from collections.abc import Callable, Generator
from pathlib import Path
from random import Random
from typing import TypeVar, TypeVarTuple

import apsw
from msgspec.structs import replace

from reservoir.interrupts import interrupt_safe
from reservoir.model import admission
from reservoir.model.errors import InvalidRequest, ReservoirClosed, ReservoirError, StorageFailed
from reservoir.storage import opening
from reservoir.storage.clock import ReservoirTime
from reservoir.storage.context import View, Write
from reservoir.storage.ledger import recount, streams
from reservoir.storage.ledger.books import Books
from reservoir.storage.opening import Options
from reservoir.storage.queue import keys
from reservoir.storage.queue.bookmarks import Bookmarks, Shelf
from reservoir.storage.space import reclaiming
from reservoir.storage.space.headroom import Headroom
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import Database
from reservoir.storage.sqlite.faults import as_storage_failures
from reservoir.storage.sqlite.readers import Readers

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Store:
    """Any thread may `read` and `check_*`. The rest is for the one whose turn it is to write."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self.headroom = Headroom(path)
        self.readers = Readers(path)
        self.db = opening.connect(path, self.headroom, options)
        self.peers = self.db.peers
        self.read_only = options.read_only
        self.closed = False
        self.forked = False  # True in a child process that inherited this from its parent
        self.commit_has_begun = False  # if so, the latest transaction may be on disk
        self._options = options
        self._random = Random()
        self._bookmarks: dict[int, Bookmarks] = {}
        try:
            with as_storage_failures():
                self.peers.attach(writable=not self.read_only)
                self._format = schema.version(self.db)  # no migration runs while this is open
                books = Books(self.db, self._format)
                self._time = ReservoirTime(options.clock, books.ledger)
                # These two are as they were last read. Another process can change them.
                self.settings, self.terms = books.settings, books.terms
                self._apply_options()
                if not options.read_only:
                    self._inodes = self._find_inodes()
                    self._validate_ledger()
                    self.peers.note_damage(False)  # it may have been restored in place
        except BaseException as error:
            if isinstance(error, StorageFailed) and error.reason == "storage_corrupt":
                self.peers.note_damage(True)
            self.readers.close()
            self.db.leave_files_on_close()  # a checkpoint could make a damaged file worse
            self.db.close()
            raise

    def now(self) -> float:
        return self._time.estimate()

    def check_not_forked(self) -> None:
        if self.forked:
            raise InvalidRequest("this was begun before fork(), and only the parent may finish it")

    def check_open(self) -> None:
        self.check_not_forked()
        if self.closed:
            raise ReservoirClosed

    def check_writable(self, *, as_owner: bool = True) -> None:
        """Only an outbox's owner may change its events, but any handle may maintain the file."""
        self.check_open()
        if self.read_only:
            raise ReservoirError("forbidden", "this reservoir was opened with read_only=True")
        if as_owner and (owner := self.settings.owner) != self._options.owner:
            detail = f"this is the outbox of {owner!r}; others may only look"
            raise ReservoirError("forbidden", detail)

    @interrupt_safe
    def read(self) -> Generator[View, None, None]:
        self.check_open()
        if self.read_only:
            self.peers.attach(writable=False)  # a writer may have made the peers' file by now
        bookmarks = Shelf(self._bookmarks, {})
        with self.readers.lend() as db:
            with as_storage_failures():
                books = self._take_books(db)
            now, wall_time = self._time.now(books.ledger), self._options.clock.time()
            yield View(db, books, books.ledger, now, wall_time, bookmarks)
            db.books = books, None
        self._bookmarks = bookmarks.after_read(self._bookmarks)

    def write(self, work: Callable[[Write, *Ts], T], *args: *Ts, draining: bool) -> tuple[T, Write]:
        """Run `work` and commit it. Only SQLite's errors become `StorageFailed` here.

        An OSError can only come from a signal handler, perhaps just after the commit. As a
        `StorageFailed`, it would wrongly tell the caller that nothing was stored.
        `draining` marks work, such as an ack, that may use the headroom of a full disk.
        """
        try:
            write = self.begin(draining=draining)
            result = work(write, *args)
            self.commit(write)
        except apsw.Error as error:
            raise self.db.failure(error) from error
        finally:
            if self.db.in_transaction:
                self.rollback()
        return result, write

    def drain(self, work: Callable[[Write, *Ts], T], *args: *Ts) -> tuple[T, Write]:
        """Like `write`, but on a full disk, give up headroom and try again until none is left."""
        while True:
            try:
                return self.write(work, *args, draining=True)
            except StorageFailed as error:
                if error.reason != "storage_full" or not self.give_way():
                    raise

    def begin(self, *, draining: bool) -> Write:
        self.commit_has_begun = False
        if self.db.in_transaction:  # an interrupt cut the last rollback short
            self.rollback()
        available = self.headroom.disk().available
        if self.db.shortage or (draining and admission.disk_is_full(available)):
            with as_storage_failures():
                reclaiming.make_room(self.db, self.headroom)
        self.db.begin()
        books = self._take_books(self.db)
        ledger = books.ledger
        if draining:
            largest = reclaiming.largest_database(self.path, available, ledger.headroom_spent)
            self.db.limit_growth(largest)
        return Write(
            self.db,
            books,
            ledger,
            self._time.now(ledger),
            self._options.clock.time(),
            Shelf(self._bookmarks, {}),
            available,
            replace(ledger),
            self.db.total_changes(),
            self._random.getrandbits(63),
            [],
            [],
        )

    def commit(self, write: Write) -> None:
        """If nothing has changed, as after most refusals, nothing is written or synced."""
        books = write.books
        if self.has_changes(write):
            write.changed = True
            self._time.stamp(write.ledger)
            write.changed_streams = books.save(self.db)
        self.commit_has_begun = True
        self.db.books = books, self.db.commit()
        self.settings, self.terms = books.settings, books.terms
        self._bookmarks = write.bookmarks.after_write(self._bookmarks)

    def has_changes(self, write: Write) -> bool:
        return bool(
            write.changed
            or write.books.pool.changed
            or write.ledger != write.stored_ledger
            or self.db.total_changes() != write.changes_before
        )

    def rollback(self) -> None:
        try:
            self.db.rollback()
        except apsw.Error as error:
            raise self.db.failure(error) from error

    def give_way(self) -> bool:
        """Give up some headroom after `storage_full`. Returns False if none is left."""
        with as_storage_failures():
            return reclaiming.give_way(self.db, self.headroom)

    def check_files(self) -> None:
        """Raise if the file was deleted or replaced. SQLite would go on committing to it."""
        with as_storage_failures():
            if self._find_inodes() != self._inodes and not self.closed:
                detail = f"{self.path} or its -wal file was deleted or replaced while in use"
                raise StorageFailed("storage_corrupt", detail)

    def tend_files(self) -> None:
        """Checkpoint, trim the WAL, and restore the headroom if there is room for it."""
        self.check_files()
        self.peers.attach(writable=True)
        with as_storage_failures():
            reclaiming.checkpoint(self.db, self.headroom)
            reclaiming.trim_wal(self.db, self.headroom)
            reclaiming.restore_headroom(self.db, self.headroom)

    def secure_recovered(self) -> None:
        """Sync what a killed process left in the WAL, before a duplicate's receipt relies on it.

        If that process's sync failed, its last commit can be read from the page cache but will
        never reach the disk. A checkpoint copies it into the database. The WAL must then start
        over, or after a power cut its older commits would be replayed on top.
        """
        with as_storage_failures():
            if reclaiming.is_checkpointed(self.db):
                self.db.commit_nothing()

    def close(self) -> None:
        """Can be repeated, to finish a close that was interrupted."""
        self.closed = True
        self.peers.detach()
        with as_storage_failures():
            self.readers.close()
            try:
                if self.db and self.headroom.lacks_standbys():
                    self.db.leave_files_on_close()  # the next start may have no room for a new WAL
            finally:
                self.db.close()

    def _apply_options(self) -> None:
        options, owner = self._options, self.settings.owner
        if options.owner is not None and options.owner != owner:
            kind = "not an outbox" if owner is None else f"the outbox of {owner!r}"
            raise ReservoirError("conflict", f"{self.path} is {kind}")
        if options.over(self.settings) == self.settings:
            return
        if options.read_only or options.owner != owner:
            raise ReservoirError("forbidden", "this handle may not change the file's settings")
        self.drain(lambda write: streams.change_file(write, options.over(write.settings)))

    def _validate_ledger(self) -> None:
        # Recount without the write lock first: it is slow, and other processes may be appending.
        with self.read() as view:
            for stream in view.books.streams.values():
                keys.find_front(view, stream)
            self._bookmarks = view.bookmarks.after_write(self._bookmarks)
            if not recount.mismatch(view):
                return
        if wrong := self.drain(recount.mend)[0]:
            log.warning("mended the ledger, which disagreed with a recount: %s", wrong)

    def _take_books(self, db: Database) -> Books:
        """A transaction takes them from its connection, and puts them back only if it ends well."""
        books: Books | None
        (books, version), db.books = db.books, (None, None)
        if books is None:
            books = Books(db, self._format)
        elif version is None or version != db.data_version():  # somebody may have committed since
            books.catch_up(db)
        self.settings, self.terms = books.settings, books.terms
        return books

    def _find_inodes(self) -> list[int | None]:
        files = (self.path, self.headroom.wal)
        return [path.stat().st_ino if path.exists() else None for path in files]
