"""The library: exported names, their members and their signatures."""

import inspect
from importlib import import_module
from types import SimpleNamespace

import reservoir
from ars_adapter import ArsStore, ObjectsFailed
from reservoir import LeaseLost, ReservoirError
from reservoir.forward import Outage
from reservoir.http import Gate
from tests.compat.surface.facts import HAS_STREAMS, REQUIRED, default, facts

MODULES = (
    "reservoir",
    "reservoir.forward",
    "reservoir.http",
    "reservoir.metrics",
    "ars_adapter",
    "ars_adapter.metrics",
)
# Users are handed these and never make one, so their constructors are free to change.
HANDED_OUT = {
    *("Reservoir", "Reader", "Transaction", "Rows", "Snapshot"),
    *("AsyncReservoir", "AsyncReader", "AsyncTransaction"),
    *("Stream", "AsyncStream", "StreamSnapshot", "Delivery", "Origin"),
    *("Imported", "Replayed", "Unfinished", "BodyMismatch", "ErrorResponse"),
    *("ArsStore", "ArsStatus", "Tool"),
    *("AlarmReport", "RestoreReport", "VerifyReport"),
}
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__next__", "__hash__")
OURS = ("reservoir", "ars_adapter", "tests")


def describe():
    with ArsStore.open("sample.db", account="sample", objects="sample") as store:
        # Only an instance shows the attributes that `__init__` sets.
        samples = [
            store,
            Gate(),
            Outage(),
            LeaseLost([1]),
            ReservoirError("conflict", "a sample"),
            ObjectsFailed("storage_io", "a sample", "an action", "a key"),
        ]
        if HAS_STREAMS:
            done = SimpleNamespace(count=1)
            samples.append(reservoir.Unfinished(ReservoirError("conflict", "a sample"), done))
        return list(of_modules([import_module(name) for name in MODULES], samples))


def of_modules(modules, samples):
    exported = {
        (module.__name__, name): getattr(module, name)
        for module in modules
        for name in module.__all__
        if hasattr(module, name)
    }
    classes = {value: name for (_, name), value in exported.items() if inspect.isclass(value)}
    instances = {type(sample): sample for sample in samples}
    for (module, name), value in exported.items():
        subject = f"{module} > {name}"
        yield from (module, subject)
        if inspect.isclass(value):
            for base in value.__mro__[1:-1]:
                if base in classes or base.__module__ == "builtins":
                    yield f"{subject}: extends {classes.get(base, base.__name__)}"
            if name not in HANDED_OUT:
                yield from _constructor(f"{subject} > ()", value)
            yield from _members(subject, value, instances.get(value), classes)
        elif callable(value):
            yield from _function(subject, value)


def _constructor(subject, cls):
    yield subject
    if inspect.isfunction(cls.__init__) and _is_ours(cls.__init__):
        yield from _function(subject, cls.__init__, skip=1)
    elif hasattr(cls, "__signature__"):  # a msgspec Struct
        yield from _function(subject, cls)


def _members(subject, cls, instance, classes):
    yield from facts(subject, *(f"has {name}" for name in PROTOCOLS if getattr(cls, name, None)))
    names = set(getattr(instance, "__dict__", ()))
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
    for name in (name for name in names if not name.startswith("_")):
        member, found = f"{subject} > {name}", inspect.getattr_static(cls, name, None)
        if isinstance(found, classmethod | staticmethod):
            yield f"{member}: is called on the class"
            yield from _function(member, getattr(cls, name))
        elif inspect.isfunction(found):
            yield from _function(member, found, skip=1)
        else:
            yield from facts(member, "is a value")
        value = getattr(instance, name, None)
        # Such as `store.board`, whose class has no public name of its own.
        if _is_ours(type(value)) and type(value) not in classes:
            yield from _members(member, type(value), value, classes)


def _function(subject, function, skip=0):
    signature = inspect.signature(function)
    if inspect.iscoroutinefunction(function):
        manner = "is async"
    elif inspect.isasyncgenfunction(inspect.unwrap(function)) or "AsyncContextManager" in str(
        signature.return_annotation
    ):
        manner = "is for async with"
    else:
        manner = "is sync"
    yield from facts(subject, manner)
    for place, each in enumerate(list(signature.parameters.values())[skip:], 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{subject}: takes more {each.kind.description} arguments"
            continue
        yield from facts(
            f"{subject} > {each.name}",
            each.kind is not each.KEYWORD_ONLY and f"is argument {place}",
            each.kind is not each.POSITIONAL_ONLY and "is a keyword",
            REQUIRED if each.default is each.empty else default(each.default),
        )


def _is_ours(definition):
    return definition.__module__.partition(".")[0] in OURS
