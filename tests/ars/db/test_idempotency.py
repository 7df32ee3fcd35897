"""A repeated write gets its first reply."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ArsSettings
from reservoir import Limits
from tests.ars.harness import BY, check_in, contents, count, refused


def test_the_same_checkin_twice_makes_one_session_and_one_lease(ars, clock):
    first = check_in(ars, "login", idempotency_key="k")
    before = contents(ars)
    clock.advance(0.3)
    assert check_in(ars, "login", idempotency_key="k") == first
    assert contents(ars) == before
    assert (count(ars, "sessions"), count(ars, "leases")) == (1, 1)


def test_repeats_that_race_all_get_the_one_reply(ars):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: check_in(ars, "login", idempotency_key="k"), range(8)))
    assert replies == [replies[0]] * 8
    assert count(ars, "sessions") == 1


def test_a_repeat_gets_the_first_reply_even_after_the_record_has_changed(ars, bucket):
    arguments = {"id": "a", "title": "A", "notes": "n" * 100_000, "provenance": BY}
    first = ars.board.upsert(**arguments, idempotency_key="k")
    ars.board.upsert(id="a", title="B", notes=None, provenance=BY)
    ars.alarm()
    bucket.down = True
    assert ars.board.upsert(**arguments, idempotency_key="k") == first
    assert ars.board.get(id="a")["title"] == "B"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("member_upsert", {"id": "b"}),
        ("member_upsert", {"id": "a", "name": None}),
        ("member_upsert", {"id": "a", "provenance": {"actor": "someone else"}}),
        ("member_remove", {"id": "a"}),
    ],
)
def test_a_key_cannot_be_used_for_another_request(ars, tool, arguments):
    ars.members.upsert(id="a", provenance=BY, idempotency_key="k")
    with refused("idempotency_conflict", "idempotency_key"):
        ars.call(tool, {"provenance": BY, "idempotency_key": "k", **arguments})


def test_a_retry_may_carry_other_details_in_its_provenance(ars):
    for attempt in (1, 2):
        provenance = {**BY, "attempt": attempt}
        assert ars.log.append(type="t", data=1, provenance=provenance, idempotency_key="k") == {
            "seq": 1
        }


def test_a_failed_write_does_not_use_up_its_key(ars):
    holder = check_in(ars, "login")
    with refused("conflict"):
        check_in(ars, "login", idempotency_key="k")
    ars.leases.release(lease_id=holder["lease_id"], provenance=BY)
    assert check_in(ars, "login", idempotency_key="k")["lease_id"]


def test_a_repeat_is_answered_while_new_writes_are_refused(ars, open_store):
    first = check_in(ars, idempotency_key="k")
    paused = open_store(limits=Limits(max_pending_rows=0))
    assert check_in(paused, idempotency_key="k") == first


def test_a_key_survives_the_loss_of_the_database(ars, restored):
    first = check_in(ars, "login", idempotency_key="k")
    ars.alarm()
    assert check_in(restored(), "login", idempotency_key="k") == first


def test_the_oldest_keys_go_when_there_are_too_many(open_store):
    ars = open_store(settings=ArsSettings(max_idempotency_keys=10))

    def append(n):
        return ars.log.append(type="t", data=n, provenance=BY, idempotency_key=str(n))["seq"]

    for n in range(1, 13):
        append(n)
    ars.alarm()
    assert count(ars, "idempotency_keys") == 8
    assert (append(5), append(4)) == (5, 13)
    assert ars.verify().ok
