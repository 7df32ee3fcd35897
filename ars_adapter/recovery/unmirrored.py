"""The changes that only this database has, for saving them from a store that is fenced."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ars_adapter.db.account import Account
from ars_adapter.model.tables import MIRRORED, Row
from reservoir import Event

_PAGE_EVENTS = 100


def unmirrored(account: Account) -> Iterator[dict[str, Any]]:
    for event in _outbox(account, after=0, through=account.last_seq()):
        if event.content_type == "application/json":  # The others are pieces of a body.
            change = msgspec.json.decode(event.body)
            if change["op"] == "put":
                _put_bodies_back(account, change["table"], change["row"])
            yield {"seq": event.seq, "at": event.accepted_at, **change}


def _put_bodies_back(account: Account, table: str, row: Row) -> None:
    """A body that is not in the outbox has been uploaded, so its pointer leads to it."""
    for name in MIRRORED[table].bodies:
        if digest := row.get(f"{name}_sha256"):
            with account.reservoir.read() as db:
                sql = "SELECT first_seq, chunks FROM staged_bodies WHERE sha256 = ?"
                staged = db.execute(sql, (digest,)).fetchall()
            for first_seq, count in staged:
                chunks = list(_outbox(account, first_seq - 1, first_seq - 1 + count))
                if len(chunks) == count:
                    row[name] = b"".join(chunk.body for chunk in chunks).decode()


def _outbox(account: Account, after: int, through: int) -> Iterator[Event]:
    while after < through:
        page = account.reservoir.events(after=after, limit=min(_PAGE_EVENTS, through - after))
        yield from (event for event in page if event.seq <= through)
        after = page[-1].seq if page else through
