"""Sessions: who is working now, and who was."""

from typing import Any, Literal, Unpack

from msgspec import UNSET, UnsetType

from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Cursor, Label, PageSize, WriteOptions
from ars_adapter.model.replies import Reply
from ars_adapter.model.tables import SESSIONS, Row
from ars_adapter.nouns import leases
from ars_adapter.nouns.noun import Noun, milliseconds, read_tool, resident, write_tool


class Sessions(Noun):
    @write_tool("ars_session_checkin", SESSIONS, "checkin")
    def checkin(
        self,
        write: RowWrite,
        *,
        role: Label,
        class_: Literal["flight", "seat"],
        item_id: Label | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Open a session. Do this first: you need its `session_id` to claim work.

        Keep it alive with ars_session_heartbeat before its `expires_at` (Unix seconds), and end it
        with ars_session_checkout.

        Args:
            role: What you do, in your own words, such as builder or reviewer.
            class: `flight` for one piece of work, or `seat` for a standing role. It is only a
                label.
            item_id: Also lease this item, and return the `lease_id`. If another session holds it,
                the call is refused with `conflict` and no session is opened.
        """
        session_id = write.new_id("session")
        values = {"id": session_id, "role": role, "class": class_, "status": "open"}
        session = write.put(
            SESSIONS, {**values, "started_at_ms": write.now_ms, **self._alive(write)}
        )
        lease_id = None
        if item_id is not None:
            lease_id = leases.take(self._account, write, session_id, item_id, None)["id"]
        held = {"item_id": item_id, "lease_id": lease_id}
        write.log("session-checked-in", {"session_id": session_id, "role": role, **held})
        return {**self._written(write, SESSIONS, session), "lease_id": lease_id}

    @write_tool("ars_session_heartbeat", SESSIONS, "heartbeat")
    def heartbeat(
        self,
        write: RowWrite,
        *,
        session_id: Label,
        note: str | UnsetType | None = UNSET,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Say that your session is alive, and renew all of its leases.

        Returns the session with its new `expires_at`, and the `lease_ids` that it still holds.
        `conflict` means that the session has ended and its items are no longer yours: check in
        again.

        Args:
            note: What you are doing now. It replaces the last note.
        """
        session = resident(write, SESSIONS, session_id, "open")
        noted = {} if note is UNSET else {"note": note}
        session = write.put(SESSIONS, {**self._alive(write), **noted}, over=session)
        now_ms = self._deadline_ms(write, 0)
        held = [leases.renew(write, lease, now_ms) for lease in leases.held_by(write, session_id)]
        write.log("session-heartbeat", {"session_id": session_id})
        return {**self._written(write, SESSIONS, session), "lease_ids": _ids(held)}

    @write_tool("ars_session_checkout", SESSIONS, "checkout", draining=True)
    def checkout(
        self, write: RowWrite, *, session_id: Label, debrief: Any = None, **_: Unpack[WriteOptions]
    ) -> Reply:
        """Close your session and release its leases, when you stop working.

        It changes no item's status. A session that was lost may still hand in its debrief.

        Args:
            debrief: Any JSON value, for whoever comes next: what was done and what is left.
        """
        session = resident(write, SESSIONS, session_id, "open", "lost")
        closing = {"status": "closed", "ended_at_ms": write.now_ms, "debrief": debrief}
        session = write.put(SESSIONS, closing, over=session)
        released = _end_leases(write, session_id, "released")
        write.log("session-checked-out", {"session_id": session_id, "lease_ids": released})
        return {**self._written(write, SESSIONS, session), "lease_ids": released}

    @read_tool("ars_session_list", SESSIONS, "list")
    def list(
        self,
        *,
        status: Literal["open", "closed", "lost"] | None = None,
        cursor: Cursor | None = None,
        limit: PageSize = 100,
    ) -> Reply:
        """List sessions, oldest first, to see who is working and who was.

        Returns `items` and `next_cursor`.

        Args:
            status: Only sessions with this status. A `lost` one stopped sending heartbeats.
        """
        return self._list(SESSIONS, cursor, limit, status=status)

    def _alive(self, write: RowWrite) -> Row:
        timeout_ms = milliseconds(self._account.settings.session_timeout_seconds)
        return {
            "heartbeat_at_ms": write.now_ms,
            "deadline_ms": self._deadline_ms(write, timeout_ms),
        }


def lose(write: RowWrite, session: Row) -> None:
    write.put(SESSIONS, {"status": "lost", "ended_at_ms": write.now_ms}, over=session)
    expired = _end_leases(write, session["id"], "expired")
    write.log("session-lost", {"session_id": session["id"], "lease_ids": expired})


def _end_leases(write: RowWrite, session_id: str, status: str) -> list[str]:
    return _ids([leases.end(write, lease, status) for lease in leases.held_by(write, session_id)])


def _ids(rows: list[Row]) -> list[str]:
    return sorted(row["id"] for row in rows)
