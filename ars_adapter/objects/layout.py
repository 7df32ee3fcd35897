"""The names of an account's objects. Numbers are padded, so that names sort as numbers do."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ars_adapter.model.tables import LOG_ENTRIES, Table
from ars_adapter.objects.interface import ObjectStore

MANIFEST = "manifest.json"

_EPOCH = re.compile(r"/(\d{10})")
_TAIL = re.compile(r"/(\d{10})/(\d{20})-(\d{20})\.jsonl")
_SNAPSHOT = re.compile(r"/(\d{10})-(\d{20})-(\d{15})/([\w.]+)")


class Tail(NamedTuple):
    """Names a tail object, which holds the changes from seq `first` to `last`, both included."""

    epoch: int
    first: int
    last: int


class SnapshotId(NamedTuple):
    epoch: int
    seq_high: int
    taken_at_ms: int

    def __str__(self) -> str:
        return f"{self.epoch:010d}-{self.seq_high:020d}-{self.taken_at_ms:015d}"


@dataclass(frozen=True)
class Layout:
    """One account's part of an object store. Listings ignore keys of an unknown shape."""

    store: ObjectStore
    account: str

    def blob_key(self, sha256: str) -> str:
        return f"blobs/{self.account}/{sha256}"

    def epoch_key(self, epoch: int) -> str:
        return f"epochs/{self.account}/{epoch:010d}"

    def tail_key(self, tail: Tail) -> str:
        return f"changes/{self.account}/{tail.epoch:010d}/{tail.first:020d}-{tail.last:020d}.jsonl"

    def segment_prefix(self, table: Table) -> str:
        return f"{'log' if table is LOG_ENTRIES else table.name}/{self.account}/segments/"

    def segment_key(self, table: Table, first: int, last: int, variant: str = "") -> str:
        return f"{self.segment_prefix(table)}{first:020d}-{last:020d}{variant}.jsonl"

    def snapshot_key(self, snapshot: SnapshotId, file: str) -> str:
        return f"snapshots/{self.account}/{snapshot}/{file}"

    def table_key(self, snapshot: SnapshotId, table_name: str) -> str:
        return self.snapshot_key(snapshot, f"{table_name}.jsonl")

    def epochs(self) -> list[int]:
        return sorted(int(epoch) for (epoch,) in self._matches("epochs", _EPOCH))

    def tails(self, after: Tail | None = None) -> list[Tail]:
        found = self._matches("changes", _TAIL, self.tail_key(after) if after else "")
        return sorted(Tail(*map(int, numbers)) for numbers in found)

    def snapshots(self) -> dict[SnapshotId, set[str]]:
        """The files of each snapshot, finished or not, oldest first."""
        files: dict[SnapshotId, set[str]] = {}
        for *numbers, file in sorted(self._matches("snapshots", _SNAPSHOT)):
            files.setdefault(SnapshotId(*map(int, numbers)), set()).add(file)
        return files

    def is_used(self) -> bool:
        return any(
            any(self.store.keys(f"{kind}/{self.account}/"))
            for kind in ("epochs", "snapshots", "changes")
        )

    def get(self, key: str) -> bytes:
        return b"".join(self.store.read(key))

    def _matches(self, kind: str, name: re.Pattern[str], after: str = "") -> list[tuple[str, ...]]:
        prefix = f"{kind}/{self.account}"
        keys = self.store.keys(f"{prefix}/", after)
        return [match.groups() for key in keys if (match := name.fullmatch(key, len(prefix)))]
