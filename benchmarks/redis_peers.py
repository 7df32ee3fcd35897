"""Redis, syncing before every reply: by its own protocol, and behind Webdis for HTTP."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

from benchmarks import wrk
from benchmarks.measuring import Result, Trial
from benchmarks.processes import Server, free_port, output, program, serving

# How often each body is in the stream. Fetching them all would take longer than the run.
_COUNT_BODIES = """
local counts, after = {}, "-"
repeat
  local page = redis.call("XRANGE", "events", after, "+", "COUNT", 1000)
  for _, entry in ipairs(page) do
    local body = entry[2][2]
    counts[body], after = (counts[body] or 0) + 1, "(" .. entry[1]
  end
until #page == 0
return cjson.encode(counts)
"""


def redis(clients: int, pipeline: int, trial: Trial) -> Result:
    trial = trial.with_one_body()
    events = min(round(50_000 * trial.seconds) * (4 if pipeline > 1 else 1), trial.max_events // 2)
    events -= events % (clients * pipeline)
    with _redis_server(trial) as server:
        load = ["-c", clients, "-P", pipeline, "-n", events, "--csv"]
        add = ["XADD", "events", "*", "body", trial.bodies[0].decode()]
        report = output("redis-benchmark", "-p", server.port, *load, *add)
        trial.require_stored(_bodies_in(server), events, in_flight=clients * pipeline)
    # The first column quotes the command, with its commas and line ends, so count from the right.
    lines = report.replace('"', "").splitlines()
    names, figures = (line.split(",")[-7:] for line in (lines[0], lines[-1]))
    row = dict(zip(names, map(float, figures), strict=True))
    return Result(row["rps"], row["p99_latency_ms"] / 1000)


def webdis(threads: int, pool_size: int, trial: Trial) -> Result:
    """Each thread has a pool of connections to Redis."""
    path, socket = trial.folder / "webdis.json", trial.folder / "redis.sock"
    with _redis_server(trial, "--unixsocket", socket) as behind:
        port = free_port()
        settings = {"http_host": "127.0.0.1", "http_port": port, "redis_host": str(socket)}
        settings |= {"verbosity": 0, "logfile": str(trial.folder / "webdis.log")}
        path.write_text(json.dumps(settings | {"threads": threads, "pool_size": pool_size}))
        with serving(program("webdis"), path, ready_path="/PING", port=port) as server:
            load = wrk.run(trial, server, "PUT /XADD/events/*/body.raw")
        trial.require_stored(_bodies_in(behind), load.answered, load.in_flight)
    return load.result


def _redis_server(trial: Trial, *flags: object) -> AbstractContextManager[Server]:
    settings = ["--bind", "127.0.0.1", "--dir", trial.folder, "--save", "", "--appendonly", "yes"]
    settings += ["--appendfsync", "always", "--auto-aof-rewrite-percentage", 0]
    return serving(program("redis-server"), *settings, *flags, ready_path=None)


def _bodies_in(server: Server) -> Iterator[bytes]:
    counts = json.loads(output("redis-cli", "-p", server.port, "EVAL", _COUNT_BODIES, 0))
    return Counter({body.encode(): count for body, count in counts.items()}).elements()
