"""Reads the small text files that settings come from. No message repeats any of their content."""

import os
import re
from pathlib import Path

from click import UsageError

_MAX_SECRETS_BYTES = 64 * 1024
_COMMENT = re.compile(r"#+( |$)|//|```")


def read_text(path: Path, max_bytes: int, what: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise UsageError(f"{path} is too large to be {what}")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None


def read_secrets(path: Path) -> tuple[str, ...]:
    """One a line."""
    if not os.path.lexists(path):
        # The path is left out, since it may be the secret itself, put under the wrong name.
        raise UsageError("there is no such file, or its folder cannot be entered")
    text = read_text(path, _MAX_SECRETS_BYTES, "a file of secrets")
    lines = [line.strip() for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        # Taken for a secret, a comment would admit anyone who could guess it.
        if _COMMENT.match(line) or not line.isprintable():
            raise UsageError(f"line {number} of {path} is a comment, or is not text; remove it")
    if not any(lines):
        raise UsageError(f"{path} has no secret in it")
    return tuple(filter(None, lines))
