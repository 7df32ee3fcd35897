"""Runs and their seeds (prompts). A prompt or a result is always an object, never in its row.

klappy://canon/constraints/ars-bounded-storage#P2
"""

from typing import Any, Literal, Unpack

from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Cursor, Label, PageSize, Text, WriteOptions
from ars_adapter.model.errors import ObjectsFailed
from ars_adapter.model.json_values import quoted, to_json
from ars_adapter.model.replies import PREVIEW_CHARACTERS, Reply, field_value, present
from ars_adapter.model.tables import RUNS, SEEDS, SESSIONS, Row, Table
from ars_adapter.nouns import leases
from ars_adapter.nouns.noun import Noun, milliseconds, read_tool, resident, write_tool
from reservoir import ReservoirError

_FACT_CHARACTERS = 400


class Runs(Noun):
    @write_tool("ars_task_run", RUNS, "run")
    def run(
        self,
        write: RowWrite,
        *,
        prompt: Text,
        session_id: Label | None = None,
        item_id: Label | None = None,
        lease_id: Label | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Record that a run of a task has begun, with its prompt. Returns it with its `run_id`.

        Nothing is executed: do the work yourself, and then call ars_task_complete.

        Args:
            prompt: The instructions that the run starts from. ars_seed_get gives them back.
            session_id: Your session. If that is lost, the run is marked lost too.
            item_id: The item that the run works on. If left out, it is the item of `lease_id`.
        """
        if session_id is not None:
            resident(write, SESSIONS, session_id, "open")
        if lease_id is not None:
            item_id = leases.require(self._account, write, lease_id, item_id)["item_id"]
        run_id = write.new_id("run")
        about = {"session_id": session_id, "item_id": item_id}
        timeout_ms = milliseconds(self._account.settings.run_timeout_seconds)
        times = {"started_at_ms": write.now_ms, "deadline_ms": self._deadline_ms(write, timeout_ms)}
        run = write.put(RUNS, {"id": run_id, **about, "status": "running", **times})
        seed = {"prompt": prompt, "prompt_preview": prompt[:PREVIEW_CHARACTERS]}
        write.put(SEEDS, {"run_id": run_id, "created_at_ms": write.now_ms, **seed})
        write.log("flight-seeded", {"run_id": run_id, **about, "prompt": prompt})
        return self._written(write, RUNS, run)

    @write_tool("ars_task_complete", RUNS, "complete")
    def complete(
        self,
        write: RowWrite,
        *,
        run_id: Label,
        status: Literal["succeeded", "failed"],
        result: Any,
        lease_id: Label | None = None,
        **_: Unpack[WriteOptions],
    ) -> Reply:
        """Record how a run ended, once. A late result for a lost run is still taken.

        It neither changes the item's status nor releases its lease.

        Args:
            status: How the run ended.
            result: Any JSON value. An object's `summary`, `exitCode` and `usage` are shown in
                lists.
        """
        run = resident(write, RUNS, run_id, "running", "lost")
        if lease_id is not None:
            if "item_id" not in run:
                raise ReservoirError("conflict", f"run {quoted(run_id)} has no item to be leased")
            leases.require(self._account, write, lease_id, run["item_id"])
        outcome = {"result": result, "result_summary": summarize(result)}
        run = write.put(RUNS, {"status": status, "ended_at_ms": write.now_ms, **outcome}, over=run)
        write.log("run-completed", {"run_id": run_id, "status": status})
        return self._written(write, RUNS, run)

    @read_tool("ars_task_result", RUNS, "get")
    def result(self, *, run_id: Label) -> Reply:
        """Get a run with its `status` and its whole `result`, which is null until it has one."""
        run = self._find(RUNS, run_id)
        return self._with_body(RUNS, run, "result", run_id, run["status"])

    @read_tool("ars_seed_get", SEEDS, "get")
    def seed(self, *, run_id: Label) -> Reply:
        """Get the whole `prompt` that a run started from, and the run's `status`."""
        seed = self._find(SEEDS, run_id)
        status = (self._account.records.find(RUNS, run_id) or {}).get("status")
        return {**self._with_body(SEEDS, seed, "prompt", run_id, status), "status": status}

    @read_tool("ars_task_list", RUNS, "list")
    def list(
        self,
        *,
        status: Literal["running", "succeeded", "failed", "lost"] | None = None,
        session_id: Label | None = None,
        item_id: Label | None = None,
        cursor: Cursor | None = None,
        limit: PageSize = 100,
    ) -> Reply:
        """List runs, oldest first, each with a `result_summary` in place of its result.

        Returns `items` and `next_cursor`.

        Args:
            status: Only runs with this status. A `lost` one timed out, or lost its session.
            session_id: Only this session's runs.
            item_id: Only runs on this item.
        """
        filters = {"status": status, "session_id": session_id, "item_id": item_id}
        return self._list(RUNS, cursor, limit, **filters)

    def _with_body(
        self, table: Table, row: Row, name: str, run_id: str, status: str | None
    ) -> Reply:
        load = self._account.records.body
        try:
            record = present(table, row, load, self._paused_ms())
            return {**record, name: field_value(table, row, name, load)}
        except ObjectsFailed as error:
            subject = f"run {quoted(run_id)} has status {status}, but its {name} cannot be read now"
            error.concerning(subject, run_id=run_id, run_status=status)
            raise


def summarize(result: Any) -> str:
    """What stays in the row: the result's `summary` or how it begins, its exit code and usage."""
    summary = _reported(result, "summary")
    text = summary if isinstance(summary, str) else result
    text = (text if isinstance(text, str) else to_json(text))[:PREVIEW_CHARACTERS]
    facts = {
        "exit code": _reported(result, "exitCode", "exit_code"),
        "usage": _reported(result, "usage"),
    }
    said = [
        f"{name} {to_json(value)[:_FACT_CHARACTERS]}"
        for name, value in facts.items()
        if value is not None
    ]
    return f"{text} ({', '.join(said)})" if said else text


def _reported(result: Any, *names: str) -> Any:
    """A field of the result itself, or of its `draft` or `report`."""
    if not isinstance(result, dict):
        return None
    parts = (
        part for part in (result, *map(result.get, ("draft", "report"))) if isinstance(part, dict)
    )
    return next(
        (part[name] for part in parts for name in names if part.get(name) is not None), None
    )


def lose(write: RowWrite, run: Row) -> None:
    write.put(RUNS, {"status": "lost", "ended_at_ms": write.now_ms}, over=run)
    write.log("run-lost", {"run_id": run["id"]})
