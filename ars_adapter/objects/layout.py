"""The names of an account's objects. Numbers are padded, so that names sort as numbers do."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ars_adapter.model.settings import ACCOUNT_NAME
from ars_adapter.model.tables import LOG_ENTRIES, Table
from ars_adapter.objects.interface import ObjectStore

MANIFEST = "manifest.json"

_EPOCH = re.compile(r"/(\d{10})")
_TAIL = re.compile(r"/(\d{10})/(\d{20})(?:-(\d{20}))?\.jsonl")
_SNAPSHOT = re.compile(r"/(\d{10})-(\d{20})-(\d{15})/([\w.]+)")


class Tail(NamedTuple):
    """Names a tail object by the seq of its first change.

    Two stores that carry on from the same change thus want the same name, and only one gets it.
    """

    epoch: int
    first: int
    last: int = 0  # Only version 1 put this in the name.

    @property
    def reaches(self) -> int:
        """How far the object goes at least, to judge by its name."""
        return self.last or self.first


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
        last = f"-{tail.last:020d}" if tail.last else ""
        return f"changes/{self.account}/{tail.epoch:010d}/{tail.first:020d}{last}.jsonl"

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

    def tails(self, start: Tail | None = None) -> list[Tail]:
        """All the tail objects, or those that begin where `start` does or later."""
        after = self.tail_key(start).removesuffix(".jsonl") if start else ""
        found = self._matches("changes", _TAIL, after)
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
        return [match.groups("0") for key in keys if (match := name.fullmatch(key, len(prefix)))]


def accounts_in(store: ObjectStore) -> list[str]:
    """The accounts that have objects. Snapshots count too, in case an epoch's object is lost."""
    names = {key.split("/")[1] for kind in ("epochs/", "snapshots/") for key in store.keys(kind)}
    return sorted(filter(ACCOUNT_NAME.fullmatch, names))
