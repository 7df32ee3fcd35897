"""The load on every HTTP server. Requests are built and signed here, before wrk starts."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Result, Trial, require
from benchmarks.processes import Server, output

GUID = "\0"  # the script puts a new one here in each request
_SCRIPT = Path(__file__).resolve().with_suffix(".lua")


class Load(NamedTuple):
    answered: int  # events
    in_flight: int  # the most that were sent beyond those
    result: Result


def run(
    trial: Trial,
    server: Server,
    method_and_path: str,
    headers: Callable[[bytes], dict[str, str]] = lambda body: {},
    *,
    connections: int = 64,
    batch: int = 1,
) -> Load:
    bodies = trial.bodies if batch == 1 else [b"[%s]" % b",".join(trial.first(batch))]
    common = {"Host": f"127.0.0.1:{server.port}", "Content-Type": "application/json"}
    for number, body in enumerate(bodies, 1):
        fields = common | {"Content-Length": len(body)} | headers(body)
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        head = f"{method_and_path} HTTP/1.1\r\n{lines}\r\n"
        (trial.folder / f"{number}.http").write_bytes(head.encode() + body)

    flags = ["-t", 1, "-c", connections, "-d", max(round(trial.seconds), 1), "--timeout", 30]
    report = output("wrk", *flags, "-s", _SCRIPT, server.url, "--", len(bodies), cwd=trial.folder)
    requests, microseconds, p99_microseconds, errors = map(int, report.splitlines()[-1].split())
    require(errors == 0, f"every {method_and_path} was accepted")
    result = Result(1e6 * requests * batch / microseconds, p99_microseconds / 1e6)
    # wrk takes one more request from the script than it sends, to check its syntax.
    return Load(requests * batch, (connections + 1) * batch, result)
