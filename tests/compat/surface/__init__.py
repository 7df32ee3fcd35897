"""All that a program can depend on, as lines of text, and which changes to them break one.

A line names a subject, such as `reservoir > Reservoir > claim > limit`, or states one of its
traits after a colon. Each line is a promise that a later release must still make, so anything may
be added. The one exception is `is required`, which is a demand: it may be dropped, and not added.
"""

from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import reservoir
from tests.compat.surface import commands, python, servers
from tests.compat.surface.facts import REQUIRED


def describe():
    """The sorted lines of the checkout that `reservoir` was imported from."""
    checkout = Path(reservoir.__file__).parents[1]
    with TemporaryDirectory() as scratch, chdir(scratch):
        return sorted(
            {*python.describe(), *commands.describe(checkout), *servers.describe(checkout)}
        )


def breaks(released, today):
    """One line for each subject on which a program written for `released` could now fail."""
    before, now = _traits(released), _traits(today)
    found = []
    for subject in sorted(before.keys() | now.keys()):
        parent = subject.rpartition(" > ")[0]
        if parent and not (parent in before and parent in now):
            continue  # it came or went with its parent
        old, new = before.get(subject, set()), now.get(subject, set())
        if subject not in now:
            found.append(f"{subject}: is gone")
        elif REQUIRED in new - old:
            found.append(f"{subject}: is now required")
        elif lost := old - new - {REQUIRED}:
            instead = f" (now: {_listed(new - old)})" if new - old else ""
            found.append(f"{subject}: lost: {_listed(lost)}{instead}")
    return found


def _traits(lines):
    traits = defaultdict(set)
    for line in lines:
        subject, _, trait = line.partition(": ")
        traits[subject] |= {trait} - {""}
    return dict(traits)


def _listed(traits):
    return "; ".join(sorted(traits))
