"""The public face of the Redis backend."""

import asyncio
import functools
import re
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis, RedisCluster

from keyedlock._api.checks import Duration
from keyedlock._remote.backend import RemoteBackend
from keyedlock._unique.store import ClaimStore
from keyedlock.commands._store import CommandStore
from keyedlock.redis._claims.store import RedisClaims
from keyedlock.redis._commands.store import RedisCommandStore
from keyedlock.redis._connection.settings import check_target
from keyedlock.redis._driver import RedisDriver

_PREFIX = re.compile(r"[!-z|~]{1,200}")


class RedisBackend(RemoteBackend):
    """Keeps the queues on Redis 7.0 or later, or Valkey, for every process that uses the same `prefix`.

    It connects on first use, and may be made at import time. Make one for the process and share it.

    Args:
        url_or_client: A `redis://`, `rediss://` or `unix://` URL, or your own `redis.asyncio` client (plain,
            Sentinel or Cluster). Only the client's settings are used: the backend has its own connections.
        prefix: What every Redis key and channel starts with: printable ASCII, with no space or brace.
        lease: How long a dead process blocks the others, from 0.1 s to a day. It does not limit the work, as
            live holds renew themselves; but a process that stalls for two thirds of it may lose its holds.
        unavailable_after: How long a request rides out an outage before it gets `BackendUnavailable`.
        confirm_release: Whether an exit waits for Redis to confirm its release. If not, that saves a round
            trip, and another process may find the key still held for that long. `aclose` waits in any case.
    """

    def __init__(
        self,
        url_or_client: str | Redis | RedisCluster,
        /,
        *,
        prefix: str = "keyedlock",
        lease: Duration = 15,
        unavailable_after: Duration = 10,
        confirm_release: bool = True,
    ) -> None:
        check_target(url_or_client)
        if not isinstance(prefix, str):
            raise TypeError(f"RedisBackend: prefix must be a str, not {type(prefix).__name__}.")
        if not _PREFIX.fullmatch(prefix):
            raise ValueError(
                "RedisBackend: prefix must be 1 to 200 printable ASCII characters, with no space or brace."
            )
        super().__init__("RedisBackend", lease, unavailable_after, confirm_release)
        self._target = url_or_client
        self._prefix = prefix

    def __repr__(self) -> str:
        return f"<RedisBackend prefix={self._prefix!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._target, str):
            raise TypeError(
                "A RedisBackend on your own client cannot be pickled. "
                "Give it a URL, or make the client and the backend in the other process."
            )
        return self._pickled()

    def __keyedlock_claims__(self, name: str) -> ClaimStore:
        return RedisClaims(self._links.get, self._prefix, name)

    def __keyedlock_commands__(self, name: str) -> CommandStore:
        return RedisCommandStore(self._links.get, self._prefix, name)

    def _new_driver(self, loop: asyncio.AbstractEventLoop) -> RedisDriver:
        return RedisDriver(loop, self._target, self._prefix, self._timing)

    def _recipe(self) -> Callable[..., Any]:
        return functools.partial(RedisBackend, self._target, prefix=self._prefix)
