"""Who runs, and which ratios are wanted of them."""

from functools import partial
from typing import NamedTuple

from benchmarks import in_process, over_sockets, redis_peers, streams
from benchmarks.measuring import BATCH, Contender, Turns, median_rate
from benchmarks.queues import PEERS, BareApsw, Ours

CONTENDERS: dict[str, Contender] = {
    "One caller": partial(in_process.one_caller, Ours),
    **{f"One caller: {name}": partial(in_process.one_caller, kind) for name, kind in PEERS.items()},
    "One caller: bare apsw": partial(in_process.one_caller, BareApsw),
    "Refusals": in_process.refusals,
    "64 tasks": in_process.tasks,
    "64 tasks, 16 streams": partial(in_process.tasks, streams=16),
    "64 tasks, 255 idle streams": partial(streams.beside_idle, in_process.tasks),
    "64 clients: Redis": partial(redis_peers.redis, 64, 1),
    "16 threads": partial(in_process.threads, Ours),
    **{f"16 threads: {name}": partial(in_process.threads, kind) for name, kind in PEERS.items()},
    "Batches": partial(in_process.batches, Ours),
    "Batches: bare apsw": partial(in_process.batches, BareApsw),
    "Batches: Redis": partial(redis_peers.redis, 1, BATCH),
    "Claim and ack": in_process.claim_and_ack,
    "Claim and ack: persist-queue": in_process.get_and_ack,
    "HTTP": over_sockets.http_events,
    "HTTP: storing nothing": over_sockets.http_storing_nothing,
    "HTTP: Webdis, 1 thread": partial(redis_peers.webdis, 1, 1),
    "HTTP: Webdis, 4 threads": partial(redis_peers.webdis, 4, 8),
    "HTTP, github door": over_sockets.http_door,
    "HTTP, 255 idle forwarders": partial(streams.beside_idle, over_sockets.http_beside_forwarders),
    "HTTP batches": over_sockets.http_batches,
    "Forwarding": over_sockets.forwarder,
    "Forwarding: bare client": over_sockets.bare_client,
}


class Target(NamedTuple):
    ours: str
    against: str
    rivals: list[str]  # the fastest of them counts
    small: float | None  # the least ratio for 256 B, if there is one
    large: float | None  # and for webhooks, or the filler that stands in for them

    def reached(self, turns: Turns) -> float | None:
        if not {self.ours, *self.rivals} <= turns.keys():
            return None
        return median_rate(turns[self.ours]) / max(median_rate(turns[name]) for name in self.rivals)


_ALONE = [f"One caller: {name}" for name in PEERS]
_THREADED = [f"16 threads: {name}" for name in PEERS]
_WEBDIS = [name for name in CONTENDERS if "Webdis" in name]

TARGETS = [
    Target("One caller", "the fastest Python peer", _ALONE, 1, 1),
    Target("64 tasks", "the fastest Python peer", _ALONE, 10, 10),
    Target("64 tasks", "Redis with 64 clients", ["64 clients: Redis"], 1, 1.5),
    Target("16 threads", "the peers' best", _ALONE + _THREADED, 4, 4),
    Target("Batches", "bare apsw", ["Batches: bare apsw"], 0.5, 0.5),
    Target("Batches", "pipelined Redis", ["Batches: Redis"], 2, 2),
    Target("Claim and ack", "persist-queue", ["Claim and ack: persist-queue"], 30, 30),
    Target("HTTP", "a handler that stores nothing", ["HTTP: storing nothing"], 1, 0.6),
    Target("HTTP", "Redis behind the faster Webdis", _WEBDIS, 1, 1.5),
    Target("HTTP, github door", "unsigned, without keys", ["HTTP"], None, 0.7),
    Target("HTTP batches", "single events over HTTP", ["HTTP"], 10, 10),
    Target("Forwarding", "a bare client loop", ["Forwarding: bare client"], 0.75, 0.75),
    Target("Refusals", "acceptances", ["One caller"], 1, 1),
    Target("64 tasks, 16 streams", "one stream", ["64 tasks"], 0.5, 0.5),
    Target("64 tasks, 255 idle streams", "no other stream", ["64 tasks"], 0.9, 0.9),
    Target("HTTP, 255 idle forwarders", "no other stream", ["HTTP"], 0.9, 0.9),
    # These are rates, like the rest. The cost may be 1.5 times as much.
    Target("One caller, 5,000,000 keys", "20,000 keys", ["One caller, 20,000 keys"], 1 / 1.5, None),
    Target("64 tasks, 5,000,000 keys", "20,000 keys", ["64 tasks, 20,000 keys"], 1 / 1.5, None),
]
