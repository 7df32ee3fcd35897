"""Who may write an account's objects: the store that claimed the newest epoch, and no other.

Any other store is fenced: it refuses writes. An epoch records the seq at which it took over, so a
restore ignores whatever a stale store uploaded past that seq before it noticed.

Two copies of one database both own the epoch. They are told apart by the next tail object: both
need its name, and the one that finds other changes under that name is fenced.
"""

import logging
from typing import Any, NoReturn

from ars_adapter.alarm.uploads import create_or_match, create_or_replace
from ars_adapter.db.account import Account
from ars_adapter.db.changes import CHUNK_LINE
from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import Fenced, ObjectDamaged, ObjectMissing, ObjectsUnreachable
from ars_adapter.objects import formats
from ars_adapter.objects.formats import epoch_object, read_epoch
from ars_adapter.objects.layout import Layout, Tail
from ars_adapter.objects.tails import Changes, End, read_tail, tail_object
from reservoir import StorageFailed

log = logging.getLogger(__name__)

ALREADY_USED = (
    "this store is new, but its account already has objects; `ars restore` gets them back"
)
SUPERSEDED = "the account has been restored elsewhere, so this store is stale and takes no writes"
DIVERGED = (
    "the objects hold changes that this database never made, so it is an old copy, or the second "
    "of two copies to write, and takes no writes"
)
HANDED_OVER = "the account has been handed over, so this store takes no writes"
COPY = "this store is a read-only copy"


def claim(objects: Layout, epoch: int, store_id: str, base_seq: int) -> bool:
    with alarm_path():
        document = epoch_object(objects, epoch, store_id, base_seq)
        return create_or_match(objects, objects.epoch_key(epoch), document)


def mark_end(objects: Layout, epoch: int, last_seq: int, end: End) -> bool:
    """Make sure that no change follows `last_seq` in the epoch. False if one already does."""
    tail = Tail(epoch, last_seq + 1)
    mark = tail_object(objects, epoch, Changes(tail.first, [], [], end=end))
    with alarm_path():
        is_own = create_or_match(objects, objects.tail_key(tail), mark)
    return is_own or read_tail(objects, tail).end is not None


def require_new(objects: Layout) -> None:
    """Raise unless the objects can be reached, and hold nothing of this account."""
    with alarm_path():
        objects.store.prepare()
    if objects.is_used():
        raise Fenced(ALREADY_USED)


def confirm(account: Account, *, thorough: bool = False, afresh: bool = False) -> None:
    """Raise `Fenced` unless this store owns the objects. `thorough` also lists their history."""
    # Every pass calls this, so in the usual case it reads only two or three objects.
    known = account.meta()
    was_fenced = "fenced" in known and "role" not in known
    if not known["epoch"]:
        _claim_first(account, known["store_id"])
        known = account.meta()
    if epoch := known["epoch"]:
        following = Tail(epoch, known["watermark"] + 1)
        _check_own(account, known, afresh)
        if exists(account.objects, epoch + 1):
            # It may be this store's own, if it crashed between claiming and recording it.
            if _claim_of(account.objects, epoch + 1).get("store_id") != known["store_id"]:
                fence(account, SUPERSEDED)
            _begin_next(account, known, DIVERGED)
            return confirm(account, thorough=True)
        if thorough or was_fenced:
            _check_history(account, following)
        elif account.last_seq() < following.first:  # Otherwise the upload finds what is there.
            _check_tail(account, following)
    if was_fenced:
        # No other owner was found this time, so the store had been pointed at the wrong objects.
        account.note(fenced=None)
        log.warning("account %s: no longer fenced", account.objects.account)
    return None


def prepare_upload(account: Account) -> None:
    """Leave an epoch of an older format. The release that wrote it would overlook what we add.

    This waits for the first upload, so that merely checking a copy of a database fences nobody.
    """
    known = account.meta()
    if known["epoch"] and known.get("objects_version") != formats.VERSION:
        confirm(account, thorough=True)
        if account.meta()["epoch"] == known["epoch"]:
            _begin_next(account, known, SUPERSEDED)


def require_own(account: Account, found: Changes) -> None:
    """Fence the store unless these changes, which lie past its watermark, are from its outbox."""
    if found.end:
        if found.end.by == "restore":
            # Unless the restore has claimed the next epoch, it failed, and this store goes on.
            _begin_next(account, account.meta(), SUPERSEDED)
            detail = (
                "a restore elsewhere was left unfinished; the next alarm goes on in a new epoch"
            )
            raise StorageFailed("storage_io", detail)
        if "role" not in account.meta() or account.last_seq() != found.last:
            fence(account, HANDED_OVER)
    if found.last > account.last_seq():
        fence(account, DIVERGED)
    for at in range(0, len(found.lines), 100):
        events = account.reservoir.events(after=found.first + at - 1, limit=100)
        pairs = zip(found.lines[at : at + 100], events, strict=False)
        if any(line not in (CHUNK_LINE, event.body) for line, event in pairs):
            fence(account, DIVERGED)


def fence(account: Account, why: str) -> NoReturn:
    known = account.meta()
    if known.get("fenced") != why or "role" in known:
        account.note(fenced=why, role=None)  # A hand-over that was under way cannot finish now.
        log.error("account %s: %s", account.objects.account, why)
    raise Fenced(why)


def _claim_first(account: Account, store_id: str) -> None:
    objects = account.objects
    objects.store.prepare()
    # Epoch 1 may be this store's own, if it crashed between claiming and recording it.
    is_used = objects.is_used()
    if is_used and (own := _claim_of(objects, 1)).get("store_id") != store_id:
        fence(account, ALREADY_USED)
    account.may_be_lost = False
    if is_used:
        account.note(epoch=1, objects_version=own["version"])
    elif account.last_seq():
        if not claim(objects, 1, store_id, 0):
            fence(account, ALREADY_USED)
        account.note(epoch=1, objects_version=formats.VERSION)


def _check_own(account: Account, known: dict[str, Any], afresh: bool) -> None:
    objects, epoch = account.objects, known["epoch"]
    if found := _claim_of(objects, epoch):
        if found["store_id"] == known["store_id"]:
            return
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


def _begin_next(account: Account, known: dict[str, Any], why_not: str) -> None:
    """Go on from the watermark in the next epoch, unless another store has claimed that."""
    epoch, base_seq = known["epoch"] + 1, known["watermark"]
    if not claim(account.objects, epoch, known["store_id"], base_seq):
        fence(account, why_not)
    account.note(epoch=epoch, base_seq=base_seq, link=None, objects_version=formats.VERSION)


def _check_history(account: Account, following: Tail) -> None:
    """Fence a database that is an old copy: it owns the epoch, but lacks its latest changes."""
    snapshots, later = account.objects.snapshots(), account.objects.tails(following)
    if any(epoch > following.epoch for epoch, _, _ in (*snapshots, *later)):
        fence(account, SUPERSEDED)
    if any(one.epoch == following.epoch and one.seq_high >= following.first for one in snapshots):
        fence(account, DIVERGED)
    for tail in later:
        if max(tail.first - 1, tail.last) > account.last_seq():
            fence(account, DIVERGED)
        _check_tail(account, tail)


def _check_tail(account: Account, tail: Tail) -> None:
    try:
        found = read_tail(account.objects, tail)
    except ObjectDamaged:
        return  # A missing or damaged object proves nothing, and the mirror will write it again.
    require_own(account, found)


def _epochs_in_use(objects: Layout) -> set[int]:
    return {*objects.epochs(), *(epoch for epoch, _, _ in (*objects.snapshots(), *objects.tails()))}


def _claim_of(objects: Layout, epoch: int) -> dict[str, Any]:
    try:
        return read_epoch(objects, epoch)
    except ObjectDamaged:
        return {}


def exists(objects: Layout, epoch: int) -> bool:
    try:
        objects.get(objects.epoch_key(epoch))
    except ObjectMissing:
        return False
    return True
