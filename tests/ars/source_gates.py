"""The gates that read the adapter's code, and so also see the branches that no test takes."""

import ast
import importlib
from functools import cache

from tests.ars.policies import OFF_PATH, require

RUNS_A_PASS = {"alarm", "_alarm", "verify"}

# Each planted copy of the package differs from the others in one file.
_parsed = cache(ast.parse)


def trees_of(package):
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), parts, _parsed(path.read_bytes())


def imports_of(package):
    """For each module in the folder, the pairs of a module and a name that it imports."""
    found = {}
    for name, parts, tree in trees_of(package):
        pairs = found[name] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                pairs |= {(alias.name, None) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = parts[: -node.level] if node.level else ()
                module = ".".join(filter(None, (*base, node.module)))
                pairs |= {(module, alias.name) for alias in node.names}
    return found


def mirror_alarm_only(package):
    """klappy://canon/constraints/ars-bounded-storage#P4: no tool can reach the code that uploads.

    An object store takes writes only inside `alarm_path`, so who imports that is who may write.
    """
    imports = imports_of(package)
    for module, pairs in imports.items():
        if ("ars_adapter.model.enforcers", "alarm_path") in pairs:
            require(module.startswith("ars_adapter.alarm"), OFF_PATH, f"{module} may write objects")
    waiting, reached = ["ars_adapter.nouns.registry"], set()
    while waiting:
        reached.add(module := waiting.pop())
        for source, name in imports[module]:
            target = f"{source}.{name}" if f"{source}.{name}" in imports else source
            require(
                not target.startswith("ars_adapter.alarm"), OFF_PATH, f"{module} imports the alarm"
            )
            if target in imports and target not in reached:
                waiting.append(target)
    # A handler that holds a store needs no import to run its alarm.
    for module, _, tree in trees_of(package):
        libraries = {source.split(".")[0] for source, _ in imports[module]}
        answers = module.startswith("ars_adapter.server") and libraries & {"aiohttp", "mcp"}
        if answers or module in reached:
            used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            require(not used & RUNS_A_PASS, OFF_PATH, f"{module} runs the alarm")


def private_imports(package):
    """What the adapter takes from the core beyond its public names and the shared plumbing."""
    public = {
        name: set(importlib.import_module(name).__all__)
        for name in ("reservoir", "reservoir.http", "reservoir.metrics")
    }
    shared = ("cli.kit", "files", "http.accounts", "http.listening", "model.json_text")
    plumbing = tuple(f"reservoir.{name}" for name in shared)
    return sorted(
        f"{module}: {source}.{name}"
        for module, pairs in imports_of(package).items()
        for source, name in pairs
        if source.split(".")[0] == "reservoir"
        and name not in public.get(source, ())
        and not f"{source}.{name}".startswith(plumbing)
    )
