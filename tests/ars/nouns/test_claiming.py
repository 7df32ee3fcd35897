"""Taking the next item of the board, and writing under its lease."""

import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ars_adapter import ArsStore
from ars_adapter.alarm.expiry import next_due_seconds
from ars_adapter.model.tables import BOARD_ITEMS
from reservoir import Limits
from tests.ars.gates import counting_steps
from tests.ars.harness import BY, DAY, check_in, contents, every, query, refused, whole_log
from tests.compat import RELEASES


def add(ars, id, **fields):
    return ars.board.upsert(id=id, title=id, provenance=BY, **fields)


def claim_next(ars, session=None, **more):
    session_id = (session or check_in(ars))["session_id"]
    return ars.board.claim_next(session_id=session_id, provenance=BY, **more)


def handed_out(ars, **filters):
    session, ids = check_in(ars), []
    while item := claim_next(ars, session, **filters)["item"]:
        ids.append(item["id"])
    return ids


def test_the_most_urgent_item_goes_first_and_then_the_oldest(ars, clock):
    priorities = [None, "someday", 10, "9", "low", "P2", "Medium", 1, "high", "urgent", -1]
    for n, priority in enumerate(priorities):
        add(ars, f"{99 - n}:{priority}", priority=priority, status=["todo", None, "open"][n % 3])
        clock.advance(1)
    order = [id.partition(":")[2] for id in handed_out(ars)]
    assert " ".join(order) == "-1 urgent 1 high P2 Medium low 9 10 None someday"


def test_only_items_that_are_still_to_do_are_handed_out(ars):
    for status in ("done", "Done", "shipped", "blocked", "review", "In Progress", "to-do"):
        add(ars, status, status=status)
    assert handed_out(ars) == ["In Progress", "to-do"]
    assert handed_out(ars, status="Review") == ["review"]
    with refused("invalid_request", "status: 'DONE' items are finished"):
        claim_next(ars, status="DONE")


def test_a_workstream_narrows_the_choice(ars):
    add(ars, "a", priority=0)
    add(ars, "b", workstream="auth")
    assert handed_out(ars, workstream="auth") == ["b"]


def test_finding_nothing_free_is_a_reply_and_changes_nothing(ars):
    add(ars, "a")
    session = check_in(ars, "a")
    before = contents(ars)
    assert claim_next(ars, session) == {"item": None, "lease": None}
    assert contents(ars) == before


def test_agents_that_race_each_get_an_item_of_their_own(ars):
    for n in range(12):
        add(ars, str(n))
    with ThreadPoolExecutor(6) as pool:
        taken = [id for ids in pool.map(handed_out, [ars] * 6) for id in ids]
    assert sorted(taken, key=int) == [str(n) for n in range(12)]


@pytest.mark.parametrize("by_the_holder", [False, True])
def test_an_item_whose_lease_ran_out_goes_out_again_under_a_new_one(ars, clock, by_the_holder):
    add(ars, "a")
    session = check_in(ars)
    first = claim_next(ars, session, ttl_seconds=10)["lease"]
    clock.advance(10)
    second = claim_next(ars, session if by_the_holder else None)["lease"]
    assert (second["item_id"], second["status"]) == ("a", "active")
    with refused("conflict", "already expired"):
        add(ars, "a", status="done", lease_id=first["lease_id"])
    assert add(ars, "a", status="done", lease_id=second["lease_id"])["status"] == "done"


def test_a_claim_asks_nothing_of_the_bucket(ars, bucket):
    add(ars, "a", notes="n" * 100_000)
    ars.alarm()
    bucket.calls.clear()
    assert (list(claim_next(ars)["item"]["omitted"]), bucket.calls) == (["notes"], [])


def test_a_claim_costs_no_more_on_a_large_board(open_store):
    def cost(**filters):
        start = steps[0]
        assert claim_next(ars, session, **filters)["item"]
        return steps[0] - start

    def fill(numbers):
        with ars._account.write(BY) as write:
            for n in numbers:
                kind = {"status": ["done", "todo", "review"][n % 3], "workstream": str(n % 2)}
                times = {"created_at_ms": n, "updated_at_ms": n}
                write.put(BOARD_ITEMS, {"id": str(n), "priority": n % 5, **kind, **times})

    filters = [{}, {"workstream": "1"}, {"status": "review"}, {"status": "todo", "workstream": "0"}]
    with counting_steps() as steps:
        ars = open_store()
        session = check_in(ars)
        fill(range(30))
        small = [cost(**each) for each in filters]
        fill(range(30, 1500))
        large = [cost(**each) for each in filters]
    assert all(after < 1.5 * before for before, after in zip(small, large, strict=True))


def test_a_released_database_gains_the_indexes_of_a_new_one(ars, tmp_path):
    with tarfile.open(RELEASES / "0.1.0" / "stored.tar.xz") as tar:
        tar.extractall(tmp_path, [each for each in tar if "/ars" in each.name], filter="data")
    folder = tmp_path / "ars"
    schema = "SELECT sql FROM sqlite_schema WHERE tbl_name = 'board_items' ORDER BY name"
    assert query(folder / "acme.db", schema) != query(ars, schema)
    with ArsStore.open(folder / "acme.db", account="acme", objects=folder / "bucket") as old:
        assert query(old, schema) == query(ars, schema)
        add(old, "new", priority=-1)
        assert claim_next(old)["item"]["id"] == "new"


@pytest.fixture(params=["board_upsert", "board_remove", "ars_task_run", "ars_task_complete"])
def write_to_a(request, ars):
    """Each write that takes a `lease_id`, aimed at item a."""
    add(ars, "a")
    run_id = ars.runs.run(prompt="p", item_id="a", provenance=BY)["run_id"]
    arguments = {
        "board_upsert": {"id": "a", "title": "A"},
        "board_remove": {"id": "a"},
        "ars_task_run": {"prompt": "p", "item_id": "a"},
        "ars_task_complete": {"run_id": run_id, "status": "succeeded", "result": 1},
    }[request.param]
    return lambda **more: ars.call(request.param, {**arguments, "provenance": BY, **more})


def test_a_write_is_refused_unless_its_lease_is_active_and_for_its_item(ars, clock, write_to_a):
    released = check_in(ars, "a")["lease_id"]
    ars.leases.release(lease_id=released, provenance=BY)
    lapsed = claim_next(ars, ttl_seconds=10)["lease"]["lease_id"]
    other = check_in(ars, "b")["lease_id"]
    clock.advance(10)
    before = contents(ars)
    whys = {released: "released", lapsed: "run out", other: "for item 'b'", "x": "never was"}
    for lease_id, why in whys.items():
        with refused("conflict", why):
            write_to_a(lease_id=lease_id)
    assert contents(ars) == before


def test_a_repeat_gets_its_first_reply_after_its_lease_has_ended(ars, write_to_a):
    lease_id = check_in(ars, "a")["lease_id"]
    first = write_to_a(lease_id=lease_id, idempotency_key="k")
    ars.leases.release(lease_id=lease_id, provenance=BY)
    assert write_to_a(lease_id=lease_id, idempotency_key="k") == first
    with refused("idempotency_conflict"):
        write_to_a(idempotency_key="k")


def test_a_run_takes_its_item_from_its_lease(ars):
    lease_id = check_in(ars, "a")["lease_id"]
    assert ars.runs.run(prompt="p", lease_id=lease_id, provenance=BY)["item_id"] == "a"
    run_id = ars.runs.run(prompt="p", provenance=BY)["run_id"]
    with refused("conflict", "has no item"):
        ars.runs.complete(
            run_id=run_id, status="failed", result=1, lease_id=lease_id, provenance=BY
        )


def test_the_holder_of_a_removed_item_cannot_put_it_back(ars, restored):
    add(ars, "a", notes="n" * 100_000)
    lease_id = check_in(ars, "a")["lease_id"]
    assert ars.board.remove(id="a", provenance=BY) == {"id": "a", "removed": True}
    assert whole_log(ars)[-1]["type"] == "board-item-removed"
    with refused("conflict", "already released"):
        add(ars, "a", lease_id=lease_id)
    with refused("not_found"):
        ars.board.remove(id="a", provenance=BY)
    ars.alarm()
    assert every(restored().board.list) == []


def test_the_next_expiry_is_known_ahead(ars, clock):
    assert next_due_seconds(ars._account) is None
    ars.runs.run(prompt="p", provenance=BY)
    add(ars, "a")
    claim_next(ars, ttl_seconds=10)
    for seconds in (10, 890, 7 * DAY - 900):
        assert next_due_seconds(ars._account) == seconds
        clock.advance(seconds)
        assert (next_due_seconds(ars._account), ars.alarm().expired_records) == (0, 1)
    assert next_due_seconds(ars._account) is None


def test_a_store_that_can_expire_nothing_does_not_ask_to_be_polled(open_store):
    ars = open_store(limits=Limits(max_pending_rows=6))
    add(ars, "a")
    claim_next(ars, ttl_seconds=0.001)
    with refused("pending_rows"):
        add(ars, "b")
    assert next_due_seconds(ars._account) == 1
    ars._account.note(fenced="another store owns it")
    assert next_due_seconds(ars._account) is None
