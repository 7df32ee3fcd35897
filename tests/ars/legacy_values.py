"""Old `ars_state_v1` values, made up in the shape that froze the original store."""

import json
import random

JULY_2026_MS = 1_784_160_000_000


def saved(value):
    return json.dumps(value, ensure_ascii=False).encode()


def small():
    """One of everything, as maps by id."""
    return {
        "sessions": {"s1": {"role": "builder", "class": "flight", "status": "open"}},
        "leases": {"l1": {"item_id": "login", "session_id": "s1", "status": "active"}},
        "board": {
            "items": {"login": {"title": "Fix Zoë's login", "priority": 1, "workstream": "auth"}},
            "workstreams": {"auth": {"title": "Sign-in"}},
        },
        "runs": {"r1": {"status": "succeeded", "result": {"summary": "done", "n": 2**70}}},
        "seeds": {"r1": {"prompt": "Make login work"}},
        "members": {"m1": {"name": "Builder one"}},
        "driver": {"flights": {"f1": {"status": "up"}}, "paused": False},
        "log": [{"seq": 7, "at": "2026-07-16T00:00:00Z", "type": "note", "data": {"a": 1}}],
    }


def frozen():
    """Over 2 MB: a full log that no longer starts at 1, large results, and items held twice."""
    words = random.Random(0)

    def text(count):
        return " ".join(words.choices(["build", "tested", "merge", "größe", "diff"], k=count))

    def lease(number, item, claimed_at):
        held = {"item_id": item, "session_id": f"s{number}", "status": "active"}
        return {"id": f"l{number}", **held, "claimed_at": claimed_at}

    return {
        "sessions": [{"id": f"s{n}", "role": "builder", "status": "open"} for n in range(5)],
        # Neither the first nor the last in the file, nor the highest id, is the newest.
        "leases": [
            lease(0, "login", JULY_2026_MS - 2000),
            lease(1, "login", "2026-07-16T00:00:00Z"),
            lease(2, "login", JULY_2026_MS / 1000 - 1),
            lease(3, "search", JULY_2026_MS),
        ],
        "board": {"items": {f"item-{n}": {"title": text(5)} for n in range(50)}},
        "runs": {f"r{n}": {"status": "succeeded", "result": text(20_000)} for n in range(10)},
        "seeds": {f"r{n}": text(500) for n in range(10)},
        "log": [
            {"seq": seq, "at": JULY_2026_MS + seq, "type": "note", "data": text(80)}
            for seq in range(501, 2501)
        ],
    }
