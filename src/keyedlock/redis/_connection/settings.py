"""Reading the user's URL or client. A client is only ever read, so nothing that it is doing can delay us."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.exceptions import RedisError

Target: TypeAlias = str | Redis | RedisCluster
Address: TypeAlias = tuple[str, int]


@dataclass(frozen=True, repr=False)
class ConnectionSpec:
    """How to connect: one of redis-py's connection classes, and the arguments that it would be given."""

    connection_class: Any
    options: dict[str, Any]

    def template(self, **changes: Any) -> Any:
        """Return an unopened redis-py connection, which has checked the options and added the defaults."""
        # Drop redis-py's options for maintenance notifications: they need protocol 3, and act on the user's
        # pool.
        options = {name: value for name, value in self.options.items() if "maint" not in name}
        return self.connection_class(**options | {"protocol": 2} | changes)


@dataclass(frozen=True, repr=False)
class SentinelSettings:
    """`own_discovery` is the user's `Sentinel`, if it has a way of its own to find the master."""

    service: str
    sentinels: list[ConnectionSpec]
    min_other_sentinels: int
    forced_master_ip: str | None
    own_discovery: Sentinel | None


@dataclass(frozen=True, repr=False)
class ServerSettings:
    """`name` is how messages refer to the server. Only a cluster client gives `cluster_nodes`."""

    name: str
    spec: ConnectionSpec
    sentinel: SentinelSettings | None = None
    cluster_nodes: list[Address] = field(default_factory=list)
    remap: Callable[[Address], Address] = lambda address: address


def check_target(target: object) -> None:
    """Refuse anything but a usable URL or an asyncio client, without repeating a password."""
    if isinstance(target, Redis | RedisCluster):
        return
    if not isinstance(target, str):
        raise TypeError(f"RedisBackend needs a URL or a redis.asyncio client, not {type(target)}.")
    try:
        parts = urlsplit(target)
        ConnectionPool.from_url(target).make_connection()  # type: ignore[no-untyped-call]
        # An "@" past the host means that part of a password was taken for the address, which errors show.
        past_host = parts.path + parts.query.partition("=")[0] + parts.fragment
        # redis-py takes a path that is not a number for database 0.
        names_database = re.fullmatch(r"/?\d*/?", parts.path) is not None
        is_usable = parts.scheme == "unix" or (names_database and "@" not in past_host)
    except (TypeError, ValueError, RedisError):
        is_usable = False
    if not is_usable:
        raise ValueError(
            "RedisBackend cannot use that URL. It takes redis://[[user]:password@]host[:port][/db], "
            "rediss:// or unix://, with redis-py's options in the query, and odd characters percent-encoded."
        )


def read_settings(target: Target) -> ServerSettings:
    if isinstance(target, RedisCluster):
        return _of_cluster(target)
    pool = ConnectionPool.from_url(target) if isinstance(target, str) else target.connection_pool
    spec = _spec_of(pool)
    if isinstance(pool, SentinelConnectionPool):
        manager = pool.sentinel_manager
        sentinel = SentinelSettings(
            pool.service_name,
            [_spec_of(each.connection_pool) for each in manager.sentinels],
            manager.min_other_sentinels,
            getattr(manager, "_force_master_ip", None),
            None
            if all(_is_inherited(manager, name) for name in ("discover_master", "check_master_state"))
            else manager,
        )
        return ServerSettings(f"Redis (Sentinel's {pool.service_name!r})", spec, sentinel)
    options = spec.options
    where = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
    return ServerSettings(f"Redis at {where}", spec)


def _is_inherited(manager: Sentinel, method: str) -> bool:
    return getattr(getattr(manager, method), "__func__", None) is getattr(Sentinel, method)


def _spec_of(pool: ConnectionPool) -> ConnectionSpec:
    return ConnectionSpec(pool.connection_class, dict(pool.connection_kwargs))


def _of_cluster(client: RedisCluster) -> ServerSettings:
    as_given = getattr(client, "startup_nodes", ())  # redis-py 6 does not keep them.
    known = [*client.nodes_manager.startup_nodes.values(), *as_given]
    addresses = list(dict.fromkeys((node.host, int(node.port)) for node in known))
    node = ClusterNode(*addresses[0], **client.connection_kwargs)
    options = dict(node.connection_kwargs)
    if options.get("redis_connect_func") == client.on_connect:
        del options["redis_connect_func"]  # It only allows reading from replicas, which we never do.
    remap = client.nodes_manager.address_remap or (lambda address: address)
    return ServerSettings(
        "Redis Cluster", ConnectionSpec(node.connection_class, options), None, addresses, remap
    )
