"""An interrupt while events are being read leaves no cursor open, even if its traceback is kept."""

from contextlib import closing

import apsw
import pytest

from reservoir import Reservoir
from tests.faults.test_interrupts import at_every_line


@pytest.mark.parametrize("call", ["claim", "events"])
def test_an_interrupted_scan_keeps_no_old_view(path, clock, call):
    options = {"clock": clock, "auto_maintain": False, "durability": "process"}
    with (
        Reservoir.open(path, **options) as buffer,
        Reservoir.open(path, **options) as other,
        closing(apsw.Connection(str(path))) as checkpointer,
    ):
        for interrupt in at_every_line(KeyboardInterrupt):
            # More than are asked for, both fresh and retried, so that each cursor is left midway.
            other.append_many([b"a"] * 6)
            other.retry(other.claim(3), delay_seconds=0)
            raised = interrupt.strike(lambda: getattr(buffer, call)(limit=1))
            assert raised is (interrupt.error if interrupt.where else None), interrupt.where
            seq = other.append(b"b").seq
            assert buffer.append(b"c").seq == seq + 1, interrupt.where
            assert len(buffer.events(after=seq - 1)) == 2, interrupt.where
            checkpointer.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_RESTART)
            clock.advance(31)
            other.ack(other.claim(100))
