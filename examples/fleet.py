"""Four processes share one lock and one rate on Redis, and one of them is killed while it holds the lock.

python examples/fleet.py redis://localhost:6379/0
"""

import asyncio
import itertools
import json
import sys
import time
import uuid

from keyedlock import KeyedLock, Limiter, Window
from keyedlock.redis import RedisBackend

LEASE = 2
RATE = Window(10, per=0.5)
SURVIVORS = ["ash", "birch", "cedar"]
ROUNDS = 10


def tell(**observation):
    print(json.dumps(observation), flush=True)


async def work(url, prefix, name):
    """What each process does. Only `backend=` differs from a program that runs alone."""
    async with RedisBackend(url, prefix=prefix, lease=LEASE) as backend:
        lock = KeyedLock(name="accounts", backend=backend)
        api = Limiter(RATE, name="bank", backend=backend)

        if name == "doomed":
            async with lock("account-1") as hold:
                tell(name=name, token=hold.fencing_token)
                await asyncio.sleep(60)

        for _ in range(ROUNDS):
            async with lock("account-1") as hold:
                began = time.time()
                async with api():
                    called = time.time()
                    await asyncio.sleep(0.005)
                tell(name=name, token=hold.fencing_token, began=began, called=called, ended=time.time())


async def watch(url):
    prefix = f"fleet-{uuid.uuid4().hex[:8]}"
    processes = []

    async def start(name):
        command = [sys.executable, __file__, url, prefix, name]
        processes.append(await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE))
        return processes[-1]

    async with RedisBackend(url, prefix=prefix) as backend, asyncio.timeout(60):
        lock = KeyedLock(name="accounts", backend=backend)
        await lock.status("account-1")  # Fail here, and only once, if Redis is not there.
        try:
            doomed = await start("doomed")
            first = json.loads(await doomed.stdout.readline())
            survivors = [await start(name) for name in SURVIVORS]
            while (status := await lock.status("account-1")).waiting < len(survivors):
                await asyncio.sleep(0.05)
            print(
                f"{status.holders[0].owner} holds the lock, and {status.waiting} processes wait. Killing it."
            )
            doomed.kill()
            killed_at = time.time()
            await doomed.wait()
            outputs = [await survivor.communicate() for survivor in survivors]
        finally:
            for process in processes:
                if process.returncode is None:
                    process.kill()
                await process.communicate()
        status = await lock.status("account-1")

    holds = [json.loads(line) for output, _ in outputs for line in output.splitlines()]
    report(first, sorted(holds, key=lambda hold: hold["began"]), killed_at)
    print(f"left on the lock: {len(status.holders)} holders, {status.waiting} waiters")


def report(first, holds, killed_at):
    overlaps = sum(later["began"] < earlier["ended"] for earlier, later in itertools.pairwise(holds))
    tokens = [hold["token"] for hold in [first, *holds]]
    rises = sum(earlier < later for earlier, later in itertools.pairwise(tokens))
    print(f"the lock passed on {holds[0]['began'] - killed_at:.2f} s later, with a lease of {LEASE} s")
    print("first turns:", ", ".join(hold["name"] for hold in holds[:9]))
    print(f"{len(holds)} holds, of which {overlaps} overlapped")
    print(f"the fencing token rose at {rises} of {len(holds)} handovers")
    print(f"at {RATE.n} per {RATE.per} s for all processes together:")
    for number in range(0, len(holds), RATE.n):
        print(f"  call {number + 1} went out at {holds[number]['called'] - holds[0]['began']:.2f} s")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [url]:
            asyncio.run(watch(url))
        case [url, prefix, name]:
            asyncio.run(work(url, prefix, name))
        case _:
            sys.exit("usage: python fleet.py REDIS_URL")
