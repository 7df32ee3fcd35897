"""Records a release: `python -m tests.compat CHECKOUT` writes releases/VERSION/."""

import argparse
import sys
import tomllib
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.compat import RELEASES


def main():
    parser = argparse.ArgumentParser("python -m tests.compat", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the released commit")
    checkout = parser.parse_args().checkout.resolve()
    if not (checkout / "pyproject.toml").is_file():
        parser.error(f"{checkout} has no pyproject.toml")
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]

    # Before the first import of either package, or this checkout's own would be recorded.
    sys.path.insert(0, str(checkout))
    import ars_adapter
    import reservoir
    from tests.compat import stored, surface

    for package in (reservoir, ars_adapter):
        if Path(package.__file__).parents[1] != checkout:
            parser.error(f"{package.__name__} comes from {package.__file__}, not from {checkout}")

    makers = {
        "stored.tar.xz": stored.archive,
        "surface.txt": lambda: "".join(f"{fact}\n" for fact in surface.describe()).encode(),
    }
    # Never over a record: one made from later code would hide whatever that code has broken.
    missing = [name for name in makers if not (RELEASES / version / name).exists()]
    if not missing:
        parser.error(f"{version} is recorded already")
    (RELEASES / version).mkdir(parents=True, exist_ok=True)
    for name in missing:
        with TemporaryDirectory() as scratch, chdir(scratch):
            content = makers[name]()
        (RELEASES / version / name).write_bytes(content)
        print(f"wrote {RELEASES / version / name}")


main()
