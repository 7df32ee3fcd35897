"""Who may write an account's objects: the store that claimed the newest epoch, and no other.

Any other store is fenced: it refuses writes. An epoch records the seq at which it took over, so a
restore ignores whatever a stale store uploaded past that seq before it noticed.
"""

import logging
from typing import Any, NoReturn

from ars_adapter.alarm.uploads import create_or_match, create_or_replace
from ars_adapter.db.account import Account
from ars_adapter.db.changes import CHUNK_LINE
from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import Fenced, ObjectDamaged, ObjectMissing, ObjectsUnreachable
from ars_adapter.objects.formats import epoch_object, read_epoch, read_tail
from ars_adapter.objects.layout import Layout, Tail

log = logging.getLogger(__name__)

ALREADY_USED = (
    "this store is new, but its account already has objects; `ars restore` gets them back"
)
SUPERSEDED = "the account has been restored elsewhere, so this store is stale and takes no writes"
DIVERGED = (
    "the objects hold changes that this database never made, so it is an old copy "
    "and takes no writes"
)


def claim(objects: Layout, epoch: int, store_id: str, base_seq: int) -> bool:
    with alarm_path():
        document = epoch_object(objects, epoch, store_id, base_seq)
        return create_or_match(objects, objects.epoch_key(epoch), document)


def require_new(objects: Layout) -> None:
    """Raise unless the objects can be reached, and hold nothing of this account."""
    with alarm_path():
        objects.store.prepare()
    if objects.is_used():
        raise Fenced(ALREADY_USED)


def confirm(account: Account, *, thorough: bool = False, afresh: bool = False) -> None:
    """Raise `Fenced` unless this store owns the objects. `thorough` also checks their history."""
    # Every pass calls this, so in the usual case it reads only two objects.
    known = account.meta()
    was_fenced = "fenced" in known
    if not known["epoch"]:
        _claim_first(account, known["store_id"])
        known = account.meta()
    if known["epoch"]:
        _check_own(account, known, afresh)
        if _exists(account.objects, known["epoch"] + 1):
            fence(account, SUPERSEDED)
        if thorough or was_fenced:
            _check_history(account, known["epoch"], known["watermark"])
    if was_fenced:
        # No other owner was found this time, so the store had been pointed at the wrong objects.
        account.note(fenced=None)
        log.warning("account %s: no longer fenced", account.objects.account)


def fence(account: Account, why: str) -> NoReturn:
    if account.meta().get("fenced") != why:
        account.note(fenced=why)
        log.error("account %s: %s", account.objects.account, why)
    raise Fenced(why)


def _claim_first(account: Account, store_id: str) -> None:
    objects = account.objects
    objects.store.prepare()
    # Epoch 1 may be this store's own, if it crashed between claiming and recording it.
    if objects.is_used() and _owner(objects, 1) != store_id:
        fence(account, ALREADY_USED)
    account.may_be_lost = False
    if account.last_seq():
        if not claim(objects, 1, store_id, 0):
            fence(account, ALREADY_USED)
        account.note(epoch=1)


def _check_own(account: Account, known: dict[str, Any], afresh: bool) -> None:
    objects, epoch = account.objects, known["epoch"]
    owner = _owner(objects, epoch)
    if owner == known["store_id"]:
        return
    if owner is not None:
        fence(account, "these objects belong to another store of the same account")
    key = objects.epoch_key(epoch)
    # Carrying on in the wrong bucket would split the history between two.
    if not afresh and epoch not in _epochs_in_use(objects):
        raise ObjectsUnreachable(
            key,
            "this store's objects are not here; check the location, or if they are lost for good, "
            "start them afresh with `ars snapshot --afresh` or alarm(afresh=True)",
        )
    create_or_replace(
        objects, key, epoch_object(objects, epoch, known["store_id"], known["base_seq"])
    )
    log.warning("account %s: wrote %s again, as it was missing or damaged", objects.account, key)


def _check_history(account: Account, epoch: int, watermark: int) -> None:
    """Fence a database that is an old copy: it owns the epoch, but lacks its latest changes."""
    objects = account.objects
    snapshots = objects.snapshots()
    later = objects.tails(after=Tail(epoch, watermark + 1, 0))
    if any(its_epoch > epoch for its_epoch, _, _ in (*snapshots, *later)):
        fence(account, SUPERSEDED)
    if any(found.epoch == epoch and found.seq_high > watermark for found in snapshots):
        fence(account, DIVERGED)
    if not all(_is_unacknowledged_upload(account, tail) for tail in later):
        fence(account, DIVERGED)


def _is_unacknowledged_upload(account: Account, tail: Tail) -> bool:
    if tail.last > account.last_seq():
        return False
    try:
        lines = read_tail(account.objects, tail)
    except ObjectDamaged:
        return True  # A damaged object proves nothing, and the mirror will upload its range again.
    for at in range(0, len(lines), 100):
        events = account.reservoir.events(after=tail.first + at - 1, limit=100)
        pairs = zip(lines[at : at + 100], events, strict=False)
        if any(line not in (CHUNK_LINE, event.body) for line, event in pairs):
            return False
    return True


def _epochs_in_use(objects: Layout) -> set[int]:
    return {*objects.epochs(), *(epoch for epoch, _, _ in (*objects.snapshots(), *objects.tails()))}


def _owner(objects: Layout, epoch: int) -> str | None:
    try:
        return str(read_epoch(objects, epoch)["store_id"])
    except ObjectDamaged:
        return None


def _exists(objects: Layout, epoch: int) -> bool:
    try:
        objects.get(objects.epoch_key(epoch))
    except ObjectMissing:
        return False
    return True
