"""Creating an object in a way that is safe to repeat after any failure."""

from ars_adapter.model.errors import ObjectMissing, ObjectsUnreachable
from ars_adapter.objects.layout import Layout


def create_or_match(objects: Layout, key: str, data: bytes) -> bool:
    """Create the object if it is absent. False means that the key holds something else."""
    if objects.store.create(key, data):
        return True
    # A retry can collide with its own first attempt, even one that stored nothing.
    try:
        return objects.get(key) == data
    except ObjectMissing:
        raise ObjectsUnreachable(key, "the store neither took the object nor has it") from None


def create_or_replace(objects: Layout, key: str, data: bytes) -> None:
    """Use this where the key may hold only these bytes, so that anything else there is damage."""
    if not create_or_match(objects, key, data):
        objects.store.delete(key)
        if not create_or_match(objects, key, data):
            raise ObjectsUnreachable(key, "the store keeps a damaged copy")
