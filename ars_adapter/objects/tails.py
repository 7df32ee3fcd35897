"""What is inside a tail object: a sealed header, and then a line for each change.

A tail object without changes is an end mark. It takes the name that the epoch's next changes
would need, so that none can follow.
"""

import re
from typing import Literal, NamedTuple

from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.migrations import schema_version
from ars_adapter.objects.formats import seal, sha256, unseal
from ars_adapter.objects.layout import Layout, Tail

# Inside a user's text the quote would be escaped, so this finds only columns.
_TIME_COLUMN = re.compile(rb'at_ms":(\d+)')


class Commit(NamedTuple):
    last: int  # the seq of its last change
    at_ms: int


class End(NamedTuple):
    """Who ended an epoch: its owner, with everything mirrored, or a restore."""

    by: Literal["owner", "restore"]
    at_ms: int  # when the owner stopped taking writes; 0 for a restore


class Changes(NamedTuple):
    first: int
    lines: list[bytes]  # one for each seq
    commits: list[Commit]
    follows: str | None = None  # the `link` of the tail object before it, if that is known
    end: End | None = None

    @property
    def last(self) -> int:
        return self.first + len(self.lines) - 1

    @property
    def text(self) -> bytes:
        return b"\n".join([*self.lines, b""])

    @property
    def link(self) -> str:
        return sha256(self.text)


def tail_object(objects: Layout, epoch: int, changes: Changes) -> bytes:
    text = changes.text
    header = seal(
        objects,
        kind="changes",
        schema_version=schema_version(),
        lines_sha256=sha256(text),
        epoch=epoch,
        first=changes.first,
        last=changes.last,
        commits=changes.commits,
        follows=changes.follows,
        end=changes.end,
    )
    return header + text


def read_tail(objects: Layout, tail: Tail) -> Changes:
    key = objects.tail_key(tail)
    header, newline, text = objects.get(key).partition(b"\n")
    named = {name: number for name, number in tail._asdict().items() if number}
    document = unseal(objects, key, header + newline, kind="changes", **named)
    if sha256(text) != document["lines_sha256"]:
        raise ObjectDamaged(key)
    lines = text.split(b"\n")[:-1]
    if "commits" not in document:
        # Version 1 tells only that a commit ends where the object does. Its rows give the time.
        at_ms = max(map(int, _TIME_COLUMN.findall(text)), default=0)
        return Changes(tail.first, lines, [Commit(document["last"], at_ms)])
    commits = [Commit(*commit) for commit in document["commits"]]
    end = document["end"] and End(*document["end"])
    return Changes(tail.first, lines, commits, document["follows"], end)
