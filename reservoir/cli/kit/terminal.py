"""What reaches the operator's terminal: safe text and readable figures."""


def printable(text: str, *, keep: str = "") -> str:
    """Spell out whatever could move the cursor, reorder the line or command the terminal."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() or each in keep else each.encode("unicode_escape").decode()
        for each in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size_bytes: float) -> str:
    return _scaled(size_bytes, {" TiB": 2**40, " GiB": 2**30, " MiB": 2**20, " KiB": 2**10}, " B")


def percent_text(share: float) -> str:
    """Rounded down, so that 100% always means full."""
    return f"{int(share * 100 + 1e-9)}%"


def duration_text(seconds: float) -> str:
    return _scaled(seconds, {"d": 86400, "h": 3600, "m": 60}, "s")


def _scaled(value: float, units: dict[str, int], smallest: str) -> str:
    unit = next((unit for unit, size in units.items() if value >= size), smallest)
    return f"{value / units.get(unit, 1):.1f}".removesuffix(".0") + unit
