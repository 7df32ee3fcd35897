"""Many accounts on one server: are all writes served, do sessions expire on time, how much disk?

Run it as `python benchmarks/ars_accounts.py`. The server is a real process on loopback.
"""

import argparse
import asyncio
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

BY = {"actor": "bench"}
SESSION_SECONDS = 20
RESTING_SECONDS = 35


async def post(http, account, tool, **arguments):
    async with http.post(f"/v1/accounts/{account}/tools/{tool}", json=arguments) as reply:
        return reply.status, await reply.json()


async def write_at_random(http, accounts, clients, seconds):
    statuses, waits, end = Counter(), [], time.monotonic() + seconds

    async def client(choose):
        while (began := time.monotonic()) < end:
            note = {"type": "note", "data": 0, "provenance": BY}
            status, _ = await post(http, choose(accounts), "ars_log_append", **note)
            statuses[status] += 1
            waits.append(time.monotonic() - began)

    await asyncio.gather(*(client(random.Random(seed).choice) for seed in range(clients)))
    waits.sort()
    print(f"writes by status: {dict(statuses)}; {statuses[200] / seconds:.0f} served a second")
    print(f"wait: p50 {waits[len(waits) // 2]:.2f} s, longest {waits[-1]:.2f} s")


async def let_sessions_expire(http, accounts, data):
    for account in accounts:
        seat = {"role": "r", "class": "seat", "provenance": BY}
        await post(http, account, "ars_session_checkin", **seat)
    await asyncio.sleep(SESSION_SECONDS + 10)
    # The gauge is read instead of the sessions, since a call would wake its account.
    async with http.get("/metrics") as reply:
        lines = (await reply.text()).splitlines()
    ended = [line for line in lines if "ars_resident_rows{" in line and '"sessions"' in line]
    lost = sum(float(line.split()[-1]) > 0 for line in ended)
    print(f"sessions lost 10 s after the last deadline: {lost} of {len(accounts)}")
    await asyncio.sleep(RESTING_SECONDS)
    held = sum(path.stat().st_blocks * 512 for path in data.iterdir())
    print(f"disk at rest: {held / 1e6:.0f} MB")


async def measure(url, data, options):
    accounts = [f"account-{number}" for number in range(options.accounts)]
    async with aiohttp.ClientSession(url) as http:
        for account in accounts:
            await post(http, account, "ars_log_append", type="note", data=0, provenance=BY)
        await write_at_random(http, accounts, options.clients, options.seconds)
        await let_sessions_expire(http, accounts, data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("accounts", 200), ("clients", 64), ("open", 32), ("seconds", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, log = Path(folder, "data"), Path(folder, "log")
        command = [sys.executable, "-m", "ars_adapter", "serve", "--port=0", f"--data={data}"]
        command += [f"--objects={folder}/objects", f"--session-timeout={SESSION_SECONDS}s"]
        command += [f"--max-open-accounts={options.open}"]
        with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
            try:
                while "listening on " not in (text := log.read_text()):
                    if server.poll() is not None:
                        sys.exit(text)
                    time.sleep(0.1)
                asyncio.run(measure(text.split("listening on ")[1].split()[0], data, options))
            finally:
                server.send_signal(signal.SIGTERM)
        print(f"exit status: {server.returncode}")


if __name__ == "__main__":
    main()
