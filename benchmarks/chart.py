"""The rates of single appends, as one SVG bar chart."""

from benchmarks.measuring import Turns, median_rate

_BARS = {
    "One caller: diskcache": "diskcache, one caller",
    "One caller: persist-queue": "persist-queue, one caller",
    "One caller: huey": "huey, one caller",
    "One caller": "reservoir, one caller",
    "16 threads: huey": "huey, 16 threads",
    "16 threads": "reservoir, 16 threads",
    "HTTP: Webdis, 1 thread": "Redis and Webdis, HTTP, 1 thread",
    "HTTP: Webdis, 4 threads": "Redis and Webdis, HTTP, 4 threads",
    "HTTP": "reservoir, HTTP, 64 connections",
    "64 tasks": "reservoir, 64 asyncio tasks",
    "64 clients: Redis": "Redis, 64 clients",
}
_LEFT, _LONGEST, _TOP, _PITCH = 230, 400, 44, 26


def svg(turns: Turns, size: str) -> str:
    rates = {label: median_rate(turns[name]) for name, label in _BARS.items() if name in turns}
    height = _TOP + _PITCH * len(rates) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">Synced single appends per second, {size} '
        "each</text>",
    ]
    for row, (label, rate) in enumerate(rates.items()):
        y, width = _TOP + _PITCH * row, _LONGEST * rate / max(rates.values())
        colour = "#1f6feb" if label.startswith("reservoir") else "#9aa4af"
        lines += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="19" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
