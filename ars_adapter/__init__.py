"""A store for a service that coordinates agents: a row for each record, mirrored to objects."""

from ars_adapter.alarm import AlarmReport
from ars_adapter.errors import ObjectsFailed
from ars_adapter.nouns.base import Tool
from ars_adapter.restoring import RestoreReport, restore
from ars_adapter.settings import ArsSettings, ResidentWindow
from ars_adapter.status import ArsStatus
from ars_adapter.store import ArsStore
from ars_adapter.tools import TOOLS
from ars_adapter.verifying import VerifyReport

__all__ = [
    "TOOLS",
    "AlarmReport",
    "ArsSettings",
    "ArsStatus",
    "ArsStore",
    "ObjectsFailed",
    "ResidentWindow",
    "RestoreReport",
    "Tool",
    "VerifyReport",
    "restore",
]
