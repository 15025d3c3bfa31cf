"""Getting past a Sentinel or a cluster node that has gone silent.

redis-py moves on only after its own timeouts and retries. We give up sooner, so it would never get that far.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from redis.asyncio import RedisCluster
from redis.asyncio.sentinel import SentinelConnectionPool

T = TypeVar("T")


class Sentinels:
    """Asks one Sentinel at a time, and keeps to it for as long as it answers."""

    def __init__(self, pool: SentinelConnectionPool) -> None:
        self._manager = pool.sentinel_manager
        self._service = pool.service_name
        self._in_turn = deque(self._manager.sentinels)

    async def find_master(self) -> tuple[str, int]:
        sentinel = self._in_turn[0]
        manager = copy.copy(self._manager)
        manager.sentinels = [sentinel]
        try:
            host, port = await manager.discover_master(self._service)
        except BaseException:
            if self._in_turn[0] is sentinel:
                self._in_turn.rotate(-1)
            raise
        return host, port


class ClusterMap:
    """Has the client read the cluster's map again before it goes back to a node that left it waiting."""

    def __init__(self, client: RedisCluster) -> None:
        self._client = client
        self._suspects: set[str] = set()

    async def call(self, key: str, action: Callable[[], Awaitable[T]]) -> T:
        """Return `await action()`, which is to ask the node that has `key`."""
        if self._suspects and (owner := self._owner(key)) in self._suspects:
            self._suspects.remove(owner)
            await self._reread(owner)
        try:
            return await action()
        except asyncio.CancelledError:
            if (owner := self._owner(key)) is not None:
                self._suspects.add(owner)
            raise

    async def _reread(self, suspect: str) -> None:
        nodes = self._client.nodes_manager
        if suspect in nodes.startup_nodes:
            nodes.startup_nodes[suspect] = nodes.startup_nodes.pop(suspect)  # Older versions ask in order.
        await nodes.initialize()

    def _owner(self, key: str) -> str | None:
        nodes = self._client.nodes_manager.slots_cache.get(self._client.keyslot(key))
        return nodes[0].name if nodes else None
