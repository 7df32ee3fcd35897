"""Leases: one session at a time holds an item."""

from typing import Literal, Unpack

from ars_adapter.db.account import Account
from ars_adapter.db.queries import find, scalar, select
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Cursor, Label, PageSize, TtlSeconds, WriteOptions
from ars_adapter.model.json_values import quoted
from ars_adapter.model.replies import Reply
from ars_adapter.model.tables import LEASES, SESSIONS, Row
from ars_adapter.nouns.noun import Noun, ended, milliseconds, read_tool, resident, write_tool
from reservoir import ReservoirError

# A checkout releases them all in one commit, and a full outbox takes only small commits.
MAX_LEASES_PER_SESSION = 256

_HELD = "WHERE session_id = ? AND status = 'active'"


class Leases(Noun):
    @write_tool("ars_lease_claim", LEASES, "claim")
    def claim(
        self,
        write: RowWrite,
        *,
        session_id: Label,
        item_id: Label,
        ttl_seconds: TtlSeconds | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Lease one named item, so that no other session works on it. Returns the lease.

        If another session holds it, the call is refused with `conflict`. If you hold it, your lease
        is renewed. To take whatever is best, use board_claim_next.

        Args:
            item_id: The `id` of a board item, or any other name that sessions take turns on.
        """
        resident(write, SESSIONS, session_id, "open")
        lease = take(self._account, write, session_id, item_id, ttl_seconds)
        write.log("lease-claimed", named(lease))
        return self._written(write, LEASES, lease)

    @write_tool("ars_lease_renew", LEASES, "renew")
    def renew(
        self,
        write: RowWrite,
        *,
        lease_id: Label,
        ttl_seconds: TtlSeconds | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Start one active lease's time afresh. Returns the lease with its new `expires_at`.

        `conflict` means that it has ended. It does not keep the session alive;
        ars_session_heartbeat does both.

        Args:
            lease_id: The lease to renew.
            ttl_seconds: Its new length. If left out, it keeps the length that it has.
        """
        lease = resident(write, LEASES, lease_id, "active")
        lease = renew(write, lease, self._deadline_ms(write, 0), ttl_seconds)
        write.log("lease-renewed", named(lease))
        return self._written(write, LEASES, lease)

    @write_tool("ars_lease_release", LEASES, "release", draining=True)
    def release(self, write: RowWrite, *, lease_id: Label, **_: Unpack[WriteOptions]) -> Reply:
        """Give an item up. Releasing it again changes nothing.

        If the work is finished, first set the item's status to `done` with board_upsert, or it will
        be handed out again.

        Args:
            lease_id: The lease to end.
        """
        lease = resident(write, LEASES, lease_id, "active", "released")
        if lease["status"] == "active":
            lease = release(write, lease)
        return self._written(write, LEASES, lease)

    @read_tool("ars_lease_list", LEASES, "list")
    def list(
        self,
        *,
        status: Literal["active", "released", "expired"] | None = None,
        item_id: Label | None = None,
        session_id: Label | None = None,
        cursor: Cursor | None = None,
        limit: PageSize = 100,
    ) -> Reply:
        """List leases, oldest first. Status `active` shows who holds what.

        Returns `items` and `next_cursor`.

        Args:
            status: Only leases with this status.
            item_id: Only leases on this item.
            session_id: Only this session's leases.
        """
        filters = {"status": status, "item_id": item_id, "session_id": session_id}
        return self._list(LEASES, cursor, limit, **filters)


def take(
    account: Account, write: RowWrite, session_id: str, item_id: str, ttl_seconds: float | None
) -> Row:
    now_ms = account.lease_clock.now_ms(write)
    for held in on_item(write, item_id):
        if held.get("session_id") == session_id:
            return renew(write, held, now_ms, ttl_seconds)
        if held["deadline_ms"] > now_ms:
            holder = f"session {quoted(held.get('session_id'))} (lease {quoted(held['id'])})"
            raise ReservoirError("conflict", f"item {quoted(item_id)} is held by {holder}")
        expire(write, held)
    count = scalar(write.tx, f"SELECT count(*) FROM leases {_HELD}", session_id)
    if count >= MAX_LEASES_PER_SESSION:
        detail = f"session {quoted(session_id)} holds as many leases as one may; release some"
        raise ReservoirError("conflict", detail, limit=MAX_LEASES_PER_SESSION, used=count)
    ttl_ms = milliseconds(ttl_seconds or account.settings.lease_ttl_seconds)
    lease = {"id": write.new_id("lease"), "item_id": item_id, "session_id": session_id}
    times = {"ttl_ms": ttl_ms, "claimed_at_ms": write.now_ms, "deadline_ms": now_ms + ttl_ms}
    return write.put(LEASES, {**lease, "status": "active", **times})


def require(account: Account, write: RowWrite, lease_id: str, item_id: str | None) -> Row:
    """The lease under which a write is made. It must be active, and for any item given."""
    subject = f"lease {quoted(lease_id)}"
    if (lease := find(write.tx, LEASES, lease_id)) is None:
        raise ReservoirError("conflict", f"{subject} has ended, or never was")
    if item_id not in (None, lease["item_id"]):
        detail = f"{subject} is for item {quoted(lease['item_id'])}, not {quoted(item_id)}"
        raise ReservoirError("conflict", detail)
    if lease["status"] != "active":
        raise ended(LEASES, lease_id, lease["status"])
    if lease["deadline_ms"] <= account.lease_clock.now_ms(write):
        raise ReservoirError("conflict", f"{subject} has run out")
    return lease


def on_item(write: RowWrite, item_id: str) -> list[Row]:
    """The item's active lease, if it has one. It may have run out."""
    return select(write.tx, LEASES, "WHERE item_id = ? AND status = 'active'", item_id)


def held_by(write: RowWrite, session_id: str) -> list[Row]:
    return select(write.tx, LEASES, _HELD, session_id)


def renew(write: RowWrite, lease: Row, now_ms: int, ttl_seconds: float | None = None) -> Row:
    ttl_ms = milliseconds(ttl_seconds) if ttl_seconds else lease["ttl_ms"]
    return write.put(LEASES, {"ttl_ms": ttl_ms, "deadline_ms": now_ms + ttl_ms}, over=lease)


def end(write: RowWrite, lease: Row, status: str) -> Row:
    return write.put(LEASES, {"status": status, "ended_at_ms": write.now_ms}, over=lease)


def release(write: RowWrite, lease: Row) -> Row:
    lease = end(write, lease, "released")
    write.log("lease-released", named(lease))
    return lease


def expire(write: RowWrite, lease: Row) -> None:
    write.log("lease-expired", named(end(write, lease, "expired")))


def named(lease: Row) -> Reply:
    holder = lease.get("session_id")
    return {"lease_id": lease["id"], "item_id": lease["item_id"], "session_id": holder}
