"""The library beside another checkout of it, on the same benchmarks and in alternating turns."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import Result, Trial
from benchmarks.targets import CONTENDERS

ROWS = ("One caller", "64 tasks", "16 threads", "Batches", "Claim and ack", "HTTP", "Forwarding")
HERE = Path(__file__).parents[1]


def in_checkout(checkout: Path, row: str, trial: Trial) -> Result:
    """One run, in a process that has these benchmarks and that checkout's `reservoir`."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as root:
        Path(root, "benchmarks").symlink_to(HERE / "benchmarks")
        Path(root, "reservoir").symlink_to((checkout / "reservoir").resolve(strict=True))
        command = [sys.executable, "-m", __name__, row]
        return Result(float(subprocess.check_output(command, cwd=root, input=pickle.dumps(trial))))


if __name__ == "__main__":
    print(CONTENDERS[sys.argv[1]](pickle.load(sys.stdin.buffer)).per_second)
