"""The user's Redis as a whole: which node has which shard, and how to connect to it."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from keyedlock._api.errors import KeyedLockError
from keyedlock._remote.client.timing import Timing
from keyedlock.redis._connection.connection import Connection, OnMessage
from keyedlock.redis._connection.connector import Connector
from keyedlock.redis._connection.eviction import READ_POLICY, EvictionPolicy
from keyedlock.redis._connection.failures import ErrorReply, Refusal, describe, is_passing, translate
from keyedlock.redis._connection.scripts import pack_command
from keyedlock.redis._connection.sentinels import Sentinels
from keyedlock.redis._connection.settings import Address, ServerSettings

# `None` is wherever the URL, the client or Sentinel points.
Node: TypeAlias = Address | None

# HELLO tells the server's mode and, unlike INFO, needs no ACL right.
_HELLO = pack_command("HELLO")


class Routes:
    """Which node has which shard, as learnt from MOVED. A single server is a cluster that never redirects."""

    def __init__(self, settings: ServerSettings) -> None:
        self.is_cluster = bool(settings.cluster_nodes)
        self._remap = settings.remap
        self._seeds: list[Node] = list(settings.cluster_nodes) or [None]
        self._rotation = deque(self._seeds)
        self._owners: dict[int, Node] = {}
        self._suspect: set[int] = set()

    @property
    def any_node(self) -> Node:
        return self._rotation[0]

    def node_for(self, shard: int) -> Node:
        if shard in self._owners and shard not in self._suspect:
            return self._owners[shard]
        return self._rotation[0]

    def last_owner(self, shard: int) -> Hashable:
        return self._owners.get(shard, "unknown") if self.is_cluster else None

    def is_spare(self, node: Node) -> bool:
        """Say whether this node has none of our shards, and one that has will be asked in its turn."""
        owners = set(self._owners.values())
        return node not in owners and not owners.isdisjoint(self._rotation)

    def assign(self, shard: int, node: Node) -> None:
        self._owners[shard] = node
        self._suspect.discard(shard)

    def mark_suspect(self, node: Node) -> None:
        """Note that a node has failed, so that its shards' requests go to another and are redirected."""
        self._suspect.update(shard for shard, owner in self._owners.items() if owner == node)
        self.pass_over(node)

    def pass_over(self, node: Node) -> None:
        """Have `any_node` be another."""
        if self._rotation[0] == node:
            self._rotation.rotate(-1)

    def redirection(self, reply: ErrorReply, own_host: str) -> Address:
        """Return where a MOVED or an ASK points. With no host, it means the one that was asked."""
        self.is_cluster = True
        host, _, port = str(reply).rpartition(" ")[2].rpartition(":")
        return self._address(host, int(port), own_host)

    def learn_nodes(self, slots: Any, own_host: str) -> None:
        """Note the nodes in a reply to CLUSTER SLOTS, so that there is another to ask when one fails."""
        if not isinstance(slots, list):
            return
        nodes = [node for served in slots for node in served[2:]]
        found = [self._address((host or b"").decode(), port, own_host) for host, port, *_ in nodes]
        current = dict.fromkeys([*self._seeds, *found])
        self._rotation = deque(
            dict.fromkeys([*(node for node in self._rotation if node in current), *current])
        )

    def _address(self, host: str, port: int, own_host: str) -> Address:
        host, port = self._remap((own_host if host in ("", "?") else host.strip("[]"), port))
        return host, int(port)


class Server:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: ServerSettings,
        timing: Timing,
        on_new_master: Callable[[], None],
        *,
        is_read_only: bool,
    ) -> None:
        self.name = settings.name
        self.routes = Routes(settings)
        self.eviction = EvictionPolicy(settings.name)
        self._handshake = [_HELLO] if is_read_only else [_HELLO, pack_command(*READ_POLICY)]
        self._host = settings.host
        self._connector = Connector(loop, settings.make_connection)
        pool = settings.sentinel_pool
        self._sentinels = None if pool is None else Sentinels(loop, pool, timing, on_new_master)

    async def connect(self, node: Node, timeout: float, on_message: OnMessage | None = None) -> Connection:
        address = await self._sentinels.find_master() if node is None and self._sentinels else node
        try:
            connection, [hello, *memory] = await self._connector.connect(
                address, timeout, *self._handshake, on_message=on_message
            )
        except Exception as error:
            # A cluster may announce addresses that its certificate does not name, and work without them.
            if self.routes.is_spare(node) and not is_passing(error):
                raise ConnectionError(f"a spare node refused: {describe(error)}") from None
            raise
        try:
            self._read_hello(hello)
            if memory:
                self._read_memory(memory[0])
        except Exception as error:
            connection.abort(error)
            raise
        if self.routes.is_cluster:
            learn = functools.partial(self.routes.learn_nodes, own_host=self.host_of(node))
            connection.send(pack_command("CLUSTER", "SLOTS"), [learn])
        return connection

    def is_slow_to_connect(self, seconds: float) -> bool:
        """Say whether some connection has been kept waiting for that long."""
        return self._connector.is_silent_for(seconds) or bool(
            self._sentinels and self._sentinels.is_silent_for(seconds)
        )

    def host_of(self, node: Node) -> str:
        return self._host if node is None else node[0]

    def translate(self, error: Exception) -> KeyedLockError:
        return translate(self.name, error)

    async def aclose(self) -> None:
        if self._sentinels is not None:
            await self._sentinels.aclose()
        await self._connector.aclose()

    def _read_hello(self, hello: object) -> None:
        if isinstance(hello, ErrorReply) and is_passing(hello):
            raise hello
        if isinstance(hello, list):  # Protocol 2 has no maps.
            hello = dict(zip(hello[::2], hello[1::2], strict=False))
        mode = hello.get(b"mode") if isinstance(hello, dict) else None
        if mode == b"sentinel":
            raise Refusal("it is a Sentinel. Give the URL of its master, or a Sentinel's client")
        self.routes.is_cluster |= mode == b"cluster"

    def _read_memory(self, reply: object) -> None:
        if isinstance(reply, ErrorReply) and is_passing(reply):
            if self.routes.is_cluster:
                return  # This node may still redirect us to others, which report their policies.
            raise reply  # Only the handshake reads the policy, so the connection must be made again.
        self.eviction.read(reply)
