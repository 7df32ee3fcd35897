"""An operator's two remedies: send dead letters again, or delete them."""

from collections.abc import Sequence

from reservoir.model import admission
from reservoir.storage.context import Write
from reservoir.storage.queue import transitions
from reservoir.storage.queue.ledger import DEAD_LETTER
from reservoir.storage.queue.retention import STEP_BYTES
from reservoir.storage.space import last_pages
from reservoir.storage.sqlite.database import as_json


def redrive(write: Write, seqs: Sequence[int]) -> int:
    """All of them, or none if they would pass a pending quota or take a full disk's last pages."""
    rows, size = write.db.row(
        f"""SELECT count(*), total(size) FROM reservoir_states NOT INDEXED
        WHERE seq IN (SELECT value FROM json_each(?)) AND state = {DEAD_LETTER}""",
        (as_json(seqs),),
    )
    limits = write.settings.limits
    if rows and (refusal := admission.over_quota(limits, write.ledger, rows, int(size))):
        raise refusal
    last_pages.check_redrive(write, rows)
    write.relatch()  # before usage rises, while it may be low enough to clear a latch
    return transitions.apply(write, transitions.REDRIVE, seqs)


def purge(write: Write, seqs: Sequence[int]) -> int:
    return transitions.apply(write, transitions.PURGE, seqs)


def redrive_next(write: Write, after: int) -> list[int]:
    """One step of redriving all: as many as fit. It is a refusal if not even the first does."""
    seqs = _next(write, after, within_quota=True)
    redrive(write, seqs)
    return seqs


def purge_next(write: Write, after: int) -> list[int]:
    seqs = _next(write, after, within_quota=False)
    purge(write, seqs)
    return seqs


def _next(write: Write, after: int, *, within_quota: bool) -> list[int]:
    page = write.db.table(
        "seq, size",
        f"""SELECT seq, size FROM reservoir_states INDEXED BY reservoir_by_state
        WHERE state = {DEAD_LETTER} AND seq > ? ORDER BY seq LIMIT {write.step_rows}""",
        (after,),
    )
    seqs: list[int] = []
    total = 0
    for seq, size in page:
        total += size
        over = admission.over_quota(write.settings.limits, write.ledger, len(seqs) + 1, total)
        if seqs and (total > STEP_BYTES or (within_quota and over)):
            break
        seqs.append(seq)
    return seqs
