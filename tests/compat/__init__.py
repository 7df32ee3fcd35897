"""What each release offered and stored, checked against today's code. See docs/compatibility.md."""

from pathlib import Path

RELEASES = Path(__file__).with_name("releases")


def releases():
    found = sorted(folder.name for folder in RELEASES.iterdir() if folder.is_dir())
    assert found, f"{RELEASES} has no release to check against"
    return found
