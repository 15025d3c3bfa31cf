"""How a worker reaches its servers: through its proxies, and by name where it can."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

from tests.chaos import rules

HOST = "127.0.0.1"
POOL_SIZE = 2
_OPTIONS = {"lease": rules.LEASE, "unavailable_after": rules.UNAVAILABLE_AFTER}


class Servers(NamedTuple):
    new_backend: Callable
    client: object = None  # The application's own client of Redis, which the backends are made from.


def postgres_url(host, ports):
    return f"postgresql://postgres@{','.join(f'{host}:{port}' for port in ports)}/postgres"


@contextlib.asynccontextmanager
async def connect(address, routes):
    """`routes` maps each server's port to that of the proxy in front of it."""
    if address == ["postgres"]:
        from keyedlock.postgres import PostgresBackend

        url = postgres_url("localhost", routes.values())
        yield Servers(functools.partial(PostgresBackend, url, schema=rules.PREFIX, **_OPTIONS))
    elif address[0] == "sqlite":
        from keyedlock.sqlite import SQLiteBackend

        yield Servers(functools.partial(SQLiteBackend, address[1], **_OPTIONS))
    else:
        from keyedlock.redis import RedisBackend

        async with _redis_client(address, routes) as client:
            yield Servers(functools.partial(RedisBackend, client, prefix=rules.PREFIX, **_OPTIONS), client)


@contextlib.asynccontextmanager
async def _redis_client(address, routes):
    from redis.asyncio import Redis, RedisCluster, Sentinel
    from redis.asyncio.cluster import ClusterNode

    host, pool = "localhost", {"max_connections": POOL_SIZE}

    def reroute(server):
        return host, routes.get(int(server[1]), server[1])

    class ReroutedSentinel(Sentinel):
        async def discover_master(self, service_name):
            return reroute(await super().discover_master(service_name))

    # Not `async with` the client: that could connect now, perhaps in the middle of a fault.
    match address:
        case ["single"]:
            [port] = routes.values()
            async with contextlib.aclosing(Redis(host=host, port=port, **pool)) as client:
                yield client
        case ["cluster"]:
            nodes = [ClusterNode(host, port) for port in routes.values()]
            cluster = RedisCluster(startup_nodes=nodes, address_remap=reroute, **pool)
            async with contextlib.aclosing(cluster) as client:
                yield client
        case ["sentinel", service, port]:
            sentinel = ReroutedSentinel([(HOST, port)])
            master = sentinel.master_for(service, **pool)
            async with contextlib.aclosing(sentinel.sentinels[0]), contextlib.aclosing(master) as client:
                yield client
