"""Reads secrets from a file, one a line. No message repeats any of its content."""

import re
from pathlib import Path

from click import UsageError

_MAX_BYTES = 64 * 1024
_COMMENT = re.compile(r"#+( |$)|//|```")


def read_secrets(path: Path) -> tuple[str, ...]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"{path} is too large to be a file of secrets")
        lines = [line.strip() for line in content.decode("utf-8-sig").splitlines()]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    for number, line in enumerate(lines, 1):
        # Taken for a secret, a comment would admit anyone who could guess it.
        if _COMMENT.match(line) or not line.isprintable():
            raise UsageError(f"line {number} of {path} is a comment, or is not text; remove it")
    if not any(lines):
        raise UsageError(f"{path} has no secret in it")
    return tuple(filter(None, lines))
