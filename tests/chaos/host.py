"""The bad habits of the application around the library. None of them excuses anything by itself."""

import asyncio
import contextlib
import threading
import time

from tests.chaos import rules
from tests.chaos.connections import POOL_SIZE

# The manual promises that a hold survives a cut connection with turns of a thirtieth of a lease, and an
# unbroken one with turns of a fifth. The rest of each is room for a busy machine.
SLOW_TURN = rules.LEASE / 50
VERY_SLOW_TURN = rules.LEASE / 8


class BadHost:
    def __init__(self, random, client, very_slow_signal, is_calm):
        self.turn = 0  # How long each turn of the loop is being held up for.
        self._random, self._client, self._very_slow_signal = random, client, very_slow_signal
        self._is_calm = is_calm

    async def misbehave(self):
        if self._is_calm:
            return
        async with asyncio.TaskGroup() as group:
            group.create_task(self._fill_executor())
            group.create_task(self._slow_the_loop())
            for number in range(4 * POOL_SIZE if self._client else 0):
                group.create_task(self._keep_a_connection(f"nothing-{number}"))

    async def _fill_executor(self):
        is_over = threading.Event()
        try:
            await asyncio.gather(*(asyncio.to_thread(is_over.wait) for _ in range(40)))
        finally:
            is_over.set()

    async def _keep_a_connection(self, key):
        from redis import RedisError
        from redis.exceptions import RedisClusterException

        while not asyncio.current_task().cancelling():  # redis-py can swallow a cancellation.
            with contextlib.suppress(RedisError, RedisClusterException):
                await self._client.blpop([key], timeout=3)
            await asyncio.sleep(0.3)

    async def _slow_the_loop(self):
        while True:
            slow_from = time.monotonic() + self._random.uniform(2, 8)
            slow_until = slow_from + self._random.uniform(0.5, 2)
            while (now := time.monotonic()) < slow_until:
                self.turn = (
                    VERY_SLOW_TURN if self._very_slow_signal.exists() else SLOW_TURN * (now > slow_from)
                )
                time.sleep(self.turn)
                await asyncio.sleep(0 if self.turn else 0.05)
