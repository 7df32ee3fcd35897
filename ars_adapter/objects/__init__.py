"""The object store, a directory or a bucket: how to reach it, and its keys and formats."""

from ars_adapter.objects.interface import Location, ObjectStore, open_objects

__all__ = ["Location", "ObjectStore", "open_objects"]
