"""Sessions and their leases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ArsSettings
from ars_adapter.nouns.leases import MAX_LEASES_PER_SESSION, take
from reservoir import Limits, ReservoirError
from tests.ars.harness import BY, DAY, check_in, contents, every, refused, whole_log

TIMEOUT = ArsSettings().session_timeout_seconds


def statuses(list_tool):
    return [item["status"] for item in every(list_tool)]


def claim(ars, session, item_id, **more):
    return ars.leases.claim(
        session_id=session["session_id"], item_id=item_id, provenance=BY, **more
    )


def heartbeat(ars, session, **more):
    return ars.sessions.heartbeat(session_id=session["session_id"], provenance=BY, **more)


def test_a_checkin_opens_a_session_and_takes_its_lease(ars, clock):
    arguments = {"role": "builder", "class": "seat", "item_id": "login", "provenance": BY}
    reply = ars.call("ars_session_checkin", arguments)
    [session], [lease] = every(ars.sessions.list), every(ars.leases.list)
    assert session == {
        "session_id": reply["session_id"],
        "role": "builder",
        "class": "seat",
        "status": "open",
        "started_at": clock.time(),
        "heartbeat_at": clock.time(),
        "expires_at": clock.time() + TIMEOUT,
        "ended_at": None,
        "note": None,
        "debrief": None,
        "provenance": BY,
    }
    assert lease["lease_id"] == reply["lease_id"]
    assert (lease["item_id"], lease["session_id"]) == ("login", reply["session_id"])


def test_a_checkin_without_an_item_has_no_lease(ars):
    assert check_in(ars)["lease_id"] is None
    assert every(ars.leases.list) == []


def test_a_checkin_for_a_held_item_names_the_holder_and_leaves_no_session(ars):
    holder = check_in(ars, "login")
    before = contents(ars), ars.status().mirror_lag_events
    with refused("conflict", holder["session_id"]) as caught:
        check_in(ars, "login")
    assert caught.value.status == 409
    assert (contents(ars), ars.status().mirror_lag_events) == before


def test_of_many_threads_one_gets_the_item(ars):
    def attempt(_):
        try:
            return check_in(ars, "login")["lease_id"]
        except ReservoirError as error:
            return error.reason

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(attempt, range(16)))
    assert outcomes.count("conflict") == 15
    assert statuses(ars.sessions.list) == ["open"]


def test_a_heartbeat_renews_the_session_and_its_leases(ars, clock):
    session = check_in(ars, "login")
    second = claim(ars, session, "logout")
    for _ in range(3):
        clock.advance(TIMEOUT - 1)
        ars.alarm()
        reply = heartbeat(ars, session)
    assert reply["lease_ids"] == [session["lease_id"], second["lease_id"]]
    assert statuses(ars.leases.list) == ["active", "active"]


def test_a_heartbeat_keeps_its_note_until_it_brings_another(ars):
    session = check_in(ars)
    heartbeat(ars, session, note="half way")
    assert heartbeat(ars, session)["note"] == "half way"
    assert heartbeat(ars, session, note=None)["note"] is None


def test_a_checkout_releases_every_lease_and_keeps_the_debrief(ars):
    session = check_in(ars, "login")
    claim(ars, session, "logout")
    ars.sessions.checkout(session_id=session["session_id"], debrief={"ok": True}, provenance=BY)
    [closed] = every(ars.sessions.list)
    assert (closed["status"], closed["debrief"]) == ("closed", {"ok": True})
    assert statuses(ars.leases.list) == ["released", "released"]
    assert check_in(ars, "login")["lease_id"]
    with refused("conflict", "already closed"):
        heartbeat(ars, session)
    with refused("conflict", "already closed"):
        claim(ars, session, "other")


def test_a_silent_session_is_lost_with_its_leases(ars, clock):
    session = check_in(ars)
    claim(ars, session, "login", ttl_seconds=DAY)
    clock.advance(TIMEOUT)
    assert ars.alarm().expired_records == 1
    assert (statuses(ars.sessions.list), statuses(ars.leases.list)) == (["lost"], ["expired"])
    assert whole_log(ars)[-1]["type"] == "session-lost"
    with refused("conflict", "already lost"):
        heartbeat(ars, session)


def test_a_lost_session_may_still_hand_in_its_debrief(ars, clock):
    session = check_in(ars)
    clock.advance(TIMEOUT)
    ars.alarm()
    reply = ars.sessions.checkout(session_id=session["session_id"], debrief="late", provenance=BY)
    assert (reply["status"], reply["debrief"]) == ("closed", "late")


def test_a_lapsed_lease_can_be_taken_without_waiting_for_an_alarm(ars, clock):
    first, second = check_in(ars), check_in(ars)
    lapsed = claim(ars, first, "login", ttl_seconds=10)
    clock.advance(9.999)
    with refused("conflict", first["session_id"]):
        claim(ars, second, "login")
    clock.advance(0.001)
    claim(ars, second, "login")
    assert statuses(ars.leases.list) == ["expired", "active"]
    for tool in (ars.leases.renew, ars.leases.release):
        with refused("conflict", "already expired"):
            tool(lease_id=lapsed["lease_id"], provenance=BY)


def test_renewing_starts_a_lease_afresh(ars, clock):
    lease = claim(ars, check_in(ars), "login", ttl_seconds=10)
    clock.advance(8)
    renewed = ars.leases.renew(lease_id=lease["lease_id"], ttl_seconds=60, provenance=BY)
    assert renewed["expires_at"] == clock.time() + 60
    clock.advance(59)
    assert ars.alarm().expired_records == 0
    clock.advance(1)
    assert ars.alarm().expired_records == 1


def test_claiming_what_one_holds_gives_the_same_lease(ars):
    session = check_in(ars, "login")
    assert claim(ars, session, "login")["lease_id"] == session["lease_id"]


def test_releasing_twice_does_not_touch_the_next_holder(ars):
    first = check_in(ars, "login")
    ars.leases.release(lease_id=first["lease_id"], provenance=BY)
    check_in(ars, "login")
    assert ars.leases.release(lease_id=first["lease_id"], provenance=BY)["status"] == "released"
    assert statuses(ars.leases.list) == ["released", "active"]


def test_lists_hide_nothing_unless_asked_to(ars):
    sessions = [check_in(ars, f"item-{n}") for n in range(5)]
    ars.sessions.checkout(session_id=sessions[1]["session_id"], provenance=BY)
    listed = every(ars.sessions.list, limit=2)
    assert [one["session_id"] for one in listed] == [one["session_id"] for one in sessions]
    assert len(every(ars.sessions.list, status="open", limit=2)) == 4
    assert [one["item_id"] for one in every(ars.leases.list, status="released")] == ["item-1"]
    assert len(every(ars.leases.list, session_id=sessions[3]["session_id"])) == 1


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("ars_session_heartbeat", {"session_id": "nobody"}),
        ("ars_session_checkout", {"session_id": "nobody"}),
        ("ars_lease_claim", {"session_id": "nobody", "item_id": "login"}),
        ("ars_lease_renew", {"lease_id": "nobody"}),
        ("ars_lease_release", {"lease_id": "nobody"}),
    ],
)
def test_an_unknown_id_is_not_found(ars, tool, arguments):
    with refused("not_found", "nobody"):
        ars.call(tool, {**arguments, "provenance": BY})


def test_the_most_leases_that_a_session_may_hold_can_be_given_up_in_a_full_store(open_store):
    ars = open_store()
    session = check_in(ars)
    with ars._account.write(BY) as write:
        for n in range(MAX_LEASES_PER_SESSION):
            take(ars._account, write, session["session_id"], f"item-{n}", None)
    with refused("conflict", "release some"):
        claim(ars, session, "one more")
    paused = open_store(limits=Limits(max_pending_rows=0))
    reply = paused.sessions.checkout(session_id=session["session_id"], provenance=BY)
    assert len(reply["lease_ids"]) == MAX_LEASES_PER_SESSION


def test_a_clock_that_is_set_back_does_not_keep_a_dead_holder_alive(ars, clock):
    check_in(ars, "login")
    alive = check_in(ars)
    claim(ars, alive, "logout", ttl_seconds=10)
    clock.jump_wall(-DAY)
    assert ars.alarm().expired_records == 0
    clock.advance(10)
    ars.alarm()
    assert statuses(ars.leases.list) == ["active", "expired"]
    heartbeat(ars, alive)
    clock.advance(TIMEOUT - 10)
    ars.alarm()
    assert statuses(ars.sessions.list) == ["lost", "open"]
