"""Many commands, on replicas that are killed and restarted at random."""

import asyncio
import collections
import random

import pytest

from tests.commands.replicas import busy_replica
from tests.commands.support import command_keys
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_2000_commands_survive_random_kills(spawn, on_redis, own_redis, prefix, tmp_path):
    chance, queue = random.Random(5), on_redis(own_redis.url, lease=6, retention=4)
    log = tmp_path / "log"
    log.touch()

    async def follow(number):
        # A few outlast the time after which a command is offered again.
        seconds = 1.5 if number % 100 == 1 else chance.uniform(0, 0.05)
        await queue.enqueue("plain" if number % 10 else "external", seconds, id=f"c{number}")
        return await queue.result(f"c{number}", 100)

    def runs():
        return collections.Counter(log.read_text().splitlines())

    replicas = [spawn(busy_replica, own_redis.url, prefix, str(tmp_path)) for _ in range(3)]
    results = asyncio.gather(*map(follow, range(2000)))
    for progress in sorted(chance.sample(range(50, 1900), 8)):
        await eventually(lambda progress=progress: len(runs()) >= progress, 100, interval=0.1)
        victim = chance.randrange(3)
        assert replicas[victim].alive, replicas[victim].stderr
        replicas[victim].kill()
        replicas[victim] = spawn(busy_replica, own_redis.url, prefix, str(tmp_path))
    assert await results == [f"c{number}" for number in range(2000)]
    for each in replicas:
        each.kill()
    assert not [line for line in runs() if line.startswith("overlap")]
    assert any(runs()[f"run c{number}"] > 1 for number in range(2000) if number % 10), "No kill hit a run."
    assert command_keys(own_redis, prefix)
    await eventually(lambda: all(key.endswith(":kept") for key in own_redis.call("KEYS", "*")), interval=0.2)
