"""The log: one sequence of entries, however many have moved to the object store.

klappy://canon/constraints/ars-bounded-storage#P3
"""

import time
from typing import Any, Unpack

from ars_adapter.db.reading import Listing
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.arguments import Label, PageSize, Seq, WaitSeconds, WriteOptions
from ars_adapter.model.replies import Reply, present
from ars_adapter.model.tables import LOG_ENTRIES
from ars_adapter.nouns.noun import Noun, read_tool, write_tool

# A write by another process, or the closing of the store, wakes no reader.
_LOOK_AGAIN_SECONDS = 0.25


class Log(Noun):
    @write_tool("ars_log_append", LOG_ENTRIES, "append")
    def append(
        self, write: RowWrite, *, type: Label, data: Any, **_: Unpack[WriteOptions]
    ) -> Reply:
        """Add an entry to the account's shared log, for others to read. Returns its `seq`.

        Args:
            type: A short name for the kind of entry, such as note or decision.
            data: Any JSON value.
        """
        return {"seq": write.log(type, data)}

    @read_tool("ars_log_read", LOG_ENTRIES, "read")
    def read(
        self, *, after_seq: Seq = 0, limit: PageSize = 100, wait_seconds: WaitSeconds = 0
    ) -> Reply:
        """Read the account's log in order. It has an entry for every change, by anyone.

        Returns `entries` and `next_after_seq`. No entries means that you have caught up.

        Args:
            after_seq: 0 for the start of the log, or the `next_after_seq` of your last read.
            wait_seconds: If there is no entry yet, wait up to this long for one. Use it in place of
                polling.
        """
        deadline = time.monotonic() + wait_seconds
        while True:
            written = self._account.next_write  # taken first, so that no write slips between
            page = self._page(after_seq, limit)
            if page["entries"] or (left_seconds := deadline - time.monotonic()) <= 0:
                return page
            written.wait(min(left_seconds, _LOOK_AGAIN_SECONDS))

    def _page(self, after_seq: int, limit: int) -> Reply:
        records = self._account.records
        # A reader that skipped a rotated segment would move past its entries for good.
        rows = records.page(LOG_ENTRIES, after_seq, limit, {}, listing=None).rows
        load = Listing(records).body
        entries = [present(LOG_ENTRIES, row, load, 0) for row in rows]
        return {"entries": entries, "next_after_seq": rows[-1]["seq"] if rows else after_seq}
