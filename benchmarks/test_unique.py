"""A sweep of 100,000 claims: its time, its memory, and its longest script."""

import asyncio
import time
import tracemalloc

from keyedlock import Reaper, UniqueJobs
from keyedlock.redis import RedisBackend

FEW, MANY, BATCH = 10_000, 100_000, 1000


async def is_alive(claim):
    return claim.key % 100 != 0


async def claim_all(unique, keys):
    keys = iter(keys)

    async def work():
        for key in keys:
            await unique.claim(key, f"job-{key}")

    await asyncio.gather(*(work() for _ in range(16)))


async def sweep_all(unique, claims):
    """Return the microseconds per claim of one lap, in which one claim in a hundred is reaped."""
    reaper = Reaper(unique, is_alive, grace=0, batch=BATCH, timeout=600)
    began = time.perf_counter()
    sweeps = [await reaper.sweep() for _ in range(claims // BATCH)]
    elapsed = time.perf_counter() - began
    assert sum(sweep.reaped for sweep in sweeps) == claims // 100
    await claim_all(unique, range(0, claims, 100))
    return elapsed / claims * 1e6


async def peak_of_a_cycle(unique):
    tracemalloc.start()
    try:
        await Reaper(unique, is_alive, grace=3600, batch=BATCH).sweep()
        return tracemalloc.get_traced_memory()[1] / 1024
    finally:
        tracemalloc.stop()


def test_a_sweep(compare, own_redis, caplog):
    caplog.set_level("ERROR", "keyedlock")
    few, many = (
        UniqueJobs(name="jobs", backend=RedisBackend(own_redis.url, prefix=p)) for p in ("few", "many")
    )
    with asyncio.Runner() as runner:
        runner.run(claim_all(few, range(FEW)))
        runner.run(claim_all(many, range(MANY)))
        own_redis.call("CONFIG", "SET", "slowlog-log-slower-than", 500, "slowlog-max-len", 100_000)
        own_redis.call("SLOWLOG", "RESET")
        times = compare.run(
            rounds=3,
            few=lambda: runner.run(sweep_all(few, FEW)),
            many=lambda: runner.run(sweep_all(many, MANY)),
        )
        with own_redis.client() as client:
            slowest = max((entry["duration"] for entry in client.slowlog_get(-1)), default=500)
        peaks = [[runner.run(peak_of_a_cycle(unique))] for unique in (many, few)]
    work = "sweep of 100,000 claims against 10,000"
    compare.ratio(f"{work}: time per claim", times["many"], times["few"], unit="µs", at_most=1.5)
    compare.ratio(f"{work}: peak memory of a cycle", *peaks, unit="KiB", at_most=1.5)
    compare.figure("sweep of 100,000 claims: longest script call", [slowest / 1000], unit="ms", at_most=50)
