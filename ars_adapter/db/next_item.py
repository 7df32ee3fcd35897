"""Which item of the board is worked on next."""

from ars_adapter.db.queries import Queryable, find
from ars_adapter.model.json_values import quoted
from ars_adapter.model.migrations import ITEM_RANK, ITEM_STATUS, folded
from ars_adapter.model.tables import BOARD_ITEMS, Row
from reservoir import InvalidRequest

# A status is any text, so only known ones count as work: no word for "done" can then be missed.
# Those that mean "begun" are here because an item whose worker has died must be handed out again.
_TO_DO = (
    *("", "open", "new", "todo", "to_do", "ready", "pending", "queued", "backlog"),
    *("claimed", "active", "doing", "in_progress"),
)
_FINISHED = ("done", "closed", "complete", "completed", "finished", "cancelled", "canceled")

_NOT_HELD = """NOT EXISTS (SELECT 1 FROM leases
    WHERE item_id = board_items.id AND leases.status = 'active' AND deadline_ms > :now_ms)"""


def best_free_item(
    db: Queryable, now_ms: int, status: str | None, workstream: str | None
) -> Row | None:
    """`now_ms` is the lease clock's time. The cost grows with the held items, not the board."""
    within = "" if workstream is None else "AND workstream = :workstream"
    # One seek for each status. With `IN`, SQLite would sort every item that matches.
    best = f"""SELECT {ITEM_RANK}, created_at_ms, id FROM board_items
        WHERE {ITEM_STATUS} = :status {within} AND {_NOT_HELD} ORDER BY 1, 2, 3 LIMIT 1"""
    given = {"now_ms": now_ms, "workstream": workstream}
    statuses = _TO_DO if status is None else [_unfinished(db, status)]
    found = [row for each in statuses for row in db.execute(best, {**given, "status": each})]
    return find(db, BOARD_ITEMS, min(found)[2]) if found else None


def _unfinished(db: Queryable, status: str) -> str:
    [(word,)] = db.execute(f"SELECT {folded('?')}", (status,)).fetchall()
    if word in _FINISHED:
        raise InvalidRequest(f"status: {quoted(status)} items are finished, and never handed out")
    return str(word)
