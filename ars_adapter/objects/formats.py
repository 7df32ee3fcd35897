"""What is inside the objects. Every reader here checks what it reads, and names what fails.

Epochs, manifests and the first line of a tail are sealed: they carry their own hash. Everything
else is checked against a hash in one of those, or in a row.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from ars_adapter.model.enforcers import Digest
from ars_adapter.model.errors import FormatTooNew, ObjectDamaged
from ars_adapter.model.migrations import schema_version
from ars_adapter.model.tables import Row
from ars_adapter.objects.layout import MANIFEST, Layout, SnapshotId

VERSION = 2

Document = dict[str, Any]

_JSON = msgspec.json.Decoder(Document)
decode_rows = _JSON.decode_lines


class Manifest(NamedTuple):
    snapshot: SnapshotId
    tables: dict[str, Digest]
    sha256: str


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(pieces: Iterable[bytes]) -> Digest:
    lines, hashed = 0, hashlib.sha256()
    for piece in pieces:
        lines += piece.count(b"\n")
        hashed.update(piece)
    return Digest(lines, hashed.hexdigest())


def stream_verified(objects: Layout, key: str, expected_sha256: str) -> Iterator[bytes]:
    """An object in pieces. Its hash is checked at the end, so trust no piece before then."""
    hashed = hashlib.sha256()
    for piece in objects.store.read(key):
        hashed.update(piece)
        yield piece
    if hashed.hexdigest() != expected_sha256:
        raise ObjectDamaged(key)


def check_object(objects: Layout, key: str, expected_sha256: str) -> None:
    for _ in stream_verified(objects, key, expected_sha256):
        pass


def epoch_object(objects: Layout, epoch: int, store_id: str, base_seq: int) -> bytes:
    return seal(objects, kind="epoch", epoch=epoch, store_id=store_id, base_seq=base_seq)


def read_epoch(objects: Layout, epoch: int) -> Document:
    key = objects.epoch_key(epoch)
    return unseal(objects, key, objects.get(key), kind="epoch", epoch=epoch)


def manifest_object(objects: Layout, snapshot: SnapshotId, tables: dict[str, Digest]) -> bytes:
    return seal(
        objects,
        kind="full",
        schema_version=schema_version(),
        counts={name: table.rows for name, table in tables.items()},
        hashes={name: table.sha256 for name, table in tables.items()},
        **snapshot._asdict(),
    )


def read_manifest(objects: Layout, snapshot: SnapshotId) -> Manifest:
    key = objects.snapshot_key(snapshot, MANIFEST)
    data = objects.get(key)
    document = unseal(objects, key, data, kind="full", **snapshot._asdict())
    counts, hashes = document["counts"], document["hashes"]
    tables = {name: Digest(count, hashes[name]) for name, count in counts.items()}
    return Manifest(snapshot, tables, sha256(data))


def read_segment(objects: Layout, key: str, expected_sha256: str, version: int) -> list[Row]:
    """The rows of a segment, in the order of their keys."""
    if version > VERSION:
        raise FormatTooNew(f"object {key}", version, VERSION)
    return decode_rows(b"".join(stream_verified(objects, key, expected_sha256)))


def seal(objects: Layout, **fields: Any) -> bytes:
    return _sealed({"version": VERSION, "account": objects.account, **fields})


def _sealed(document: Document) -> bytes:
    def canonical(value: Document) -> bytes:
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    return canonical({**document, "sha256": sha256(canonical(document))}) + b"\n"


def unseal(objects: Layout, key: str, data: bytes, **expected: Any) -> Document:
    try:
        document = _JSON.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        raise ObjectDamaged(key, "is damaged: it is not JSON") from None
    document.pop("sha256", None)
    # Every version will be sealed in this way, so that damage is never taken for a newer format.
    if _sealed(document) != data:
        raise ObjectDamaged(key)
    for name, known in (("version", VERSION), ("schema_version", schema_version())):
        if document.get(name, 0) > known:
            raise FormatTooNew(f"object {key}", document[name], known)
    expected["account"] = objects.account
    if any(document.get(name) != value for name, value in expected.items()):
        raise ObjectDamaged(key, "is damaged: it holds what belongs under another key")
    return document
