"""Storage for a service that coordinates agents: a SQLite file, mirrored to an object store."""

from ars_adapter.alarm.passes import AlarmReport
from ars_adapter.db.status import ArsStatus
from ars_adapter.model.errors import ObjectsFailed
from ars_adapter.model.settings import ArsSettings, ResidentWindow
from ars_adapter.nouns.noun import Tool
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.recovery.restoring import RestoreReport, restore
from ars_adapter.recovery.verifying import VerifyReport
from ars_adapter.store import ArsStore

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
