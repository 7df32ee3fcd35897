"""Runs and their seeds."""

import pytest

from ars_adapter import ArsSettings
from tests.ars.harness import BY, check_in, every, finished_run, refused, whole_log


def test_a_run_goes_from_running_to_its_result(ars):
    session_id = check_in(ars)["session_id"]
    arguments = {"prompt": "Fix it", "session_id": session_id, "item_id": "a", "provenance": BY}
    run_id = ars.call("ars_task_run", arguments)["run_id"]
    running = ars.call("ars_task_result", {"run_id": run_id})
    assert (running["status"], running["result"], running["item_id"]) == ("running", None, "a")
    result = {"summary": "No luck", "exit": 1}
    ars.runs.complete(run_id=run_id, status="failed", result=result, provenance=BY)
    done = ars.runs.result(run_id=run_id)
    assert (done["status"], done["result"], done["result_summary"]) == ("failed", result, "No luck")
    seed = ars.call("ars_seed_get", {"run_id": run_id})
    assert (seed["prompt"], seed["status"]) == ("Fix it", "failed")


@pytest.mark.parametrize("result", [None, "", 0, [], "text"])
def test_a_result_may_be_any_json_value(ars, result):
    assert repr(ars.runs.result(run_id=finished_run(ars, result=result))["result"]) == repr(result)


def test_a_result_is_never_overwritten(ars):
    run_id = finished_run(ars, result="first")
    with refused("conflict", "already succeeded"):
        ars.runs.complete(run_id=run_id, status="failed", result="second", provenance=BY)
    assert ars.runs.result(run_id=run_id)["result"] == "first"


def test_unknown_runs_and_sessions_are_not_found(ars):
    for tool in (ars.runs.result, ars.runs.seed):
        with refused("not_found", "nothing"):
            tool(run_id="nothing")
    with refused("not_found", "nothing"):
        ars.runs.complete(run_id="nothing", status="failed", result=1, provenance=BY)
    with refused("not_found", "nobody"):
        ars.runs.run(prompt="p", session_id="nobody", provenance=BY)


def test_the_list_of_runs_needs_no_object(ars, bucket):
    done = [finished_run(ars) for _ in range(3)]
    running = ars.runs.run(prompt="p", provenance=BY)["run_id"]
    ars.alarm()
    bucket.down = True
    assert [run["run_id"] for run in every(ars.runs.list, limit=3)] == [*done, running]
    assert [run["run_id"] for run in every(ars.runs.list, status="running")] == [running]


def test_an_abandoned_run_is_lost_but_may_still_finish(ars, clock):
    run_id = ars.runs.run(prompt="p", provenance=BY)["run_id"]
    clock.advance(ArsSettings().run_timeout_seconds)
    ars.alarm()
    assert ars.runs.result(run_id=run_id)["status"] == "lost"
    assert whole_log(ars)[-1]["type"] == "run-lost"
    ars.runs.complete(run_id=run_id, status="succeeded", result="late", provenance=BY)
    assert ars.runs.result(run_id=run_id)["result"] == "late"


def test_a_run_lasts_as_long_as_its_session_does(open_store, clock):
    ars = open_store(settings=ArsSettings(run_timeout_seconds=1, session_timeout_seconds=100))
    run = ars.runs.run(prompt="p", session_id=check_in(ars)["session_id"], provenance=BY)
    for seconds, status in ((99, "running"), (1, "lost")):
        clock.advance(seconds)
        ars.alarm()
        assert ars.runs.result(run_id=run["run_id"])["status"] == status


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("down", "storage_io"), ("lose", "storage_corrupt"), ("damage", "storage_corrupt")],
)
@pytest.mark.parametrize(
    ("tool", "field"), [("ars_task_result", "result"), ("ars_seed_get", "prompt")]
)
def test_a_body_that_cannot_be_read_does_not_change_the_status(
    ars, bucket, fault, reason, tool, field
):
    run_id = finished_run(ars)
    ars.alarm()
    bucket.down = fault == "down"
    for key in [] if bucket.down else bucket.listed("blobs/acme/"):
        getattr(bucket, fault)(key)
    with refused(reason, f"has status succeeded, but its {field} cannot be read") as caught:
        ars.call(tool, {"run_id": run_id})
    assert caught.value.context == {"run_id": run_id, "run_status": "succeeded"}
    assert [run["status"] for run in every(ars.runs.list)] == ["succeeded"]


@pytest.mark.parametrize(
    ("result", "summary"),
    [
        (
            {"summary": "Fixed", "exitCode": 0, "usage": {"in": 5}},
            'Fixed (exit code 0, usage {"in":5})',
        ),
        ({"draft": {"summary": "Fixed"}, "report": {"exit_code": 2}}, "Fixed (exit code 2)"),
        ({"summary": "s" * 999, "exitCode": 1}, "s" * 200 + " (exit code 1)"),
        ({"summary": "s", "usage": "u" * 99_999}, 's (usage "' + "u" * 399 + ")"),
        ({"report": "text", "usage": None}, '{"report":"text","usage":null}'),
    ],
    ids=["flat", "nested", "long summary", "long usage", "neither"],
)
def test_a_summary_has_the_exit_code_and_the_usage(ars, result, summary):
    finished_run(ars, result=result)
    assert [run["result_summary"] for run in every(ars.runs.list)] == [summary]
