"""Reads a file of JSON records as it arrives, and says how to mend one that is not UTF-8 text."""

from collections.abc import Iterable, Iterator

from reservoir.model import json_records
from reservoir.model.json_records import Format, Malformed, Record

CHUNK_BYTES = 1024 * 1024
# The most that SQLite stores in one value. It applies even when every size limit is off.
MAX_RECORD_BYTES = 1_000_000_000


def read_records(chunks: Iterable[bytes], format: Format, max_bytes: int) -> Iterator[list[Record]]:
    chunks = iter(chunks)
    head = json_records.read_head(chunks, format)
    encoding = json_records.foreign_encoding(head)
    if encoding == "gzip":
        raise Malformed("the input is gzip; pipe it through zcat, and name the file as -")
    if encoding or b"\0" in head[:4]:
        raise Malformed("the input is UTF-16 or binary; save it as UTF-8")
    return json_records.split_stream(head, chunks, format, max_bytes)
