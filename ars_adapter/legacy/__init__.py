"""Importing the old `ars_state_v1` value, in which the whole state was one JSON document.

`parse` checks a file and touches no store. `load` then writes it, in one commit.
"""

from ars_adapter.legacy.loading import ImportReport, load
from ars_adapter.legacy.parsing import LegacyState, parse

__all__ = ["ImportReport", "LegacyState", "load", "parse"]
