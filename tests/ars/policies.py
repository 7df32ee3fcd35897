"""The names that the storage policies give their gates, and how a gate fails."""

from typing import NamedTuple

POLICY = "klappy://canon/constraints/ars-bounded-storage"


class Gate(NamedTuple):
    name: str
    anchor: str


MONOLITH = Gate("ci/no-monolith-store", "P1")
CONFORMANCE = Gate("noun-conformance", "P1")
POINTERS = Gate("ci/always-r2-fields", "P2")
DROP = Gate("ci/no-silent-drop", "P3")
OFF_PATH = Gate("ci/mirror-alarm-only", "P4")
RESTORE = Gate("ci/restore-from-r2", "P5")
BOARD = Gate("ci/no-board-md-authority", "P6")


class GateFailed(AssertionError):
    pass


def require(condition, gate, problem):
    if not condition:
        raise GateFailed(f"{gate.name}: {problem} ({POLICY}#{gate.anchor})")
