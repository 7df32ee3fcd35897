"""Idempotency keys: a repeated write gets its first reply, and changes nothing."""

import json
from collections.abc import Callable
from typing import Any

from ars_adapter.db.queries import scalar, select
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.replies import Reply, field_value
from ars_adapter.model.tables import IDEMPOTENCY_KEYS, Row
from ars_adapter.objects.formats import sha256
from reservoir import InvalidEvent


class IdempotentCall:
    def __init__(self, key: str, tool: str, actor: str, arguments: dict[str, Any]) -> None:
        self._key = key
        self._arguments = arguments
        # Of the provenance only the actor counts: a retry may well carry a new time or trace.
        identity = json.dumps([tool, actor, arguments], sort_keys=True)
        self._sha256 = sha256(identity.encode())

    def earlier(self, write: RowWrite) -> Row | None:
        for row in select(write.tx, IDEMPOTENCY_KEYS, "WHERE key = ?", self._key):
            if row["request_sha256"] != self._sha256:
                raise InvalidEvent(
                    "idempotency_conflict",
                    "idempotency_key: was first used with another tool, actor or arguments",
                )
            return row
        return None

    def remember(self, write: RowWrite, reply: Reply) -> None:
        # A repeat brings the same arguments, so fields that only echo them need not be stored.
        echoed = [name for name, value in self._arguments.items() if reply.get(name, self) == value]
        fields = {name: None if name in echoed else value for name, value in reply.items()}
        last_id = scalar(write.tx, "SELECT max(id) FROM idempotency_keys") or 0
        row = {"id": last_id + 1, "key": self._key, "request_sha256": self._sha256}
        stored = {"fields": fields, "echoed": echoed}
        write.put(IDEMPOTENCY_KEYS, {**row, "at_ms": write.now_ms, "reply": stored})

    def first_reply(self, row: Row, load: Callable[[Row, str], bytes]) -> Reply:
        stored = field_value(IDEMPOTENCY_KEYS, row, "reply", load)
        return {**stored["fields"], **{name: self._arguments[name] for name in stored["echoed"]}}
