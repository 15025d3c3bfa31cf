"""Getting past a Sentinel or a cluster node that has gone silent, or a master that was replaced.

redis-py moves on only after its own timeouts and retries. We give up sooner, so it would never get that far.
"""

import asyncio
import contextlib
import copy
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from redis.asyncio import RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.exceptions import ReadOnlyError, RedisError, ResponseError

T = TypeVar("T")

_MAX_CONNECTIONS = 16
_TRUST_MASTER_FOR = 1.0
_SENTINEL_PATIENCE = 0.25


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


class MasterConnections:
    """A few connections to the master, for calls outside a batch. `connect` goes through `sentinels`."""

    def __init__(self, sentinels: Sentinels, connect: Callable[[], Awaitable[AbstractConnection]]) -> None:
        self._sentinels = sentinels
        self._connect = connect
        self._turns = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._spare: list[AbstractConnection] = []
        self._master: tuple[str, int] | None = None
        self._check_at = 0.0

    async def execute(self, *command: object) -> Any:
        async with self._turns:
            connection = await self._take()
            try:
                await connection.send_command(*command)
                reply = await connection.read_response()
            except BaseException as error:
                if isinstance(error, ResponseError) and not isinstance(error, ReadOnlyError):
                    self._spare.append(connection)
                else:
                    self._spare, lost = [], [connection, *self._spare]  # The rest went the same way.
                    await _disconnect(lost)
                raise
            self._spare.append(connection)
            return reply

    async def aclose(self) -> None:
        self._spare, spare = [], self._spare
        await _disconnect(spare)

    async def _take(self) -> AbstractConnection:
        # A master that was replaced goes on taking writes for some seconds, and they are lost.
        now = asyncio.get_running_loop().time()
        if self._spare and now >= self._check_at:
            self._check_at = now + _TRUST_MASTER_FOR
            with contextlib.suppress(RedisError, OSError):
                async with asyncio.timeout(_SENTINEL_PATIENCE):
                    self._master = await self._sentinels.find_master()
        while self._spare:
            connection = self._spare.pop()
            if address_of(connection) == self._master:
                return connection
            await connection.disconnect(nowait=True)
        connection = await self._connect()
        self._master = address_of(connection)
        return connection


def address_of(connection: Any) -> tuple[str, int]:
    return connection.host, connection.port


async def _disconnect(connections: list[AbstractConnection]) -> None:
    for connection in connections:
        await connection.disconnect(nowait=True)


class ClusterMap:
    """Has the client read the cluster's map again before it goes back to a node that left it waiting."""

    def __init__(self, client: RedisCluster, patience: float) -> None:
        self._client = client
        # A caller who cancels sooner than this says nothing about the node.
        self._suspect_after = min(patience / 2, 0.5)
        self._suspects: set[str] = set()

    async def call(self, key: str, action: Callable[[], Awaitable[T]]) -> T:
        """Return `await action()`, which is to ask the node that has `key`."""
        if self._suspects and (owner := self._owner(key)) in self._suspects:
            self._suspects.remove(owner)
            await self._reread(owner)
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            return await action()
        except asyncio.CancelledError:
            if clock() - began >= self._suspect_after and (owner := self._owner(key)) is not None:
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
