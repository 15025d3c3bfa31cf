"""The user's Redis, as one event loop sees it: connections to it, and what its errors mean."""

import asyncio
import math
import re
import ssl
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, cast
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError

from keyedlock._core.errors import BackendError, BackendUnavailable
from keyedlock.redis._scripts import Script
from keyedlock.redis._topology import ClusterMap, MasterConnections, Sentinels

Client: TypeAlias = Redis | RedisCluster

_REFUSALS = (
    exceptions.AuthenticationError,
    exceptions.AuthorizationError,
    exceptions.NoPermissionError,
    ssl.SSLCertVerificationError,
)
_OUTAGES = (
    OSError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
)
# redis-py has no types for these.
_OUTAGE_CODES = ("BUSY ", "NOREPLICAS ", "UNBLOCKED ")
# A server that does not know AUTH or HELLO repeats the arguments, password and all.
_ECHOED_ARGUMENTS = "(?<=with args beginning with: ).+"


def check_target(target: object) -> None:
    """Refuse anything but a usable URL or an asyncio client, without repeating a password."""
    if isinstance(target, Redis | RedisCluster):
        return
    if not isinstance(target, str):
        kind = type(target)
        raise TypeError(f"RedisBackend needs a URL or a redis.asyncio client, not {kind}.")
    try:
        parts = urlsplit(target)
        BlockingConnectionPool(**parse_url(target)).make_connection()  # type: ignore[no-untyped-call]
        # An "@" past the host means that part of a password was taken for the address, which errors show.
        past_host = parts.path + parts.query.partition("=")[0] + parts.fragment
        # redis-py takes a path that is not a number for database 0.
        names_database = re.fullmatch(r"/?\d*/?", parts.path) is not None
        is_usable = parts.scheme == "unix" or (names_database and "@" not in past_host)
    except (TypeError, ValueError, exceptions.RedisError):
        is_usable = False
    if not is_usable:
        raise ValueError(
            "RedisBackend cannot use that URL. It takes redis://[[user]:password@]host[:port][/db], "
            "rediss:// or unix://, with redis-py's options in the query, and odd characters percent-encoded."
        )


class Server:
    """Makes a client from a URL and closes it in the end, or borrows the user's.

    `patience` is the least time that its callers give an attempt.
    """

    def __init__(self, target: str | Client, patience: float = math.inf) -> None:
        self._owns_client = isinstance(target, str)
        self.client: Client = (
            Redis.from_pool(BlockingConnectionPool.from_url(target)) if isinstance(target, str) else target
        )
        self._running: set[asyncio.Future[None]] = set()
        self.sentinels: Sentinels | None = None
        self._cluster_map: ClusterMap | None = None
        self._to_master: MasterConnections | None = None
        if isinstance(self.client, RedisCluster):
            self._cluster_map = ClusterMap(self.client, patience)
            options = self.client.connection_kwargs
            self.address = "Redis Cluster"
        else:
            pool = self.client.connection_pool
            options = pool.connection_kwargs
            where = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
            self.address = f"Redis at {where}"
            if isinstance(pool, SentinelConnectionPool):
                self.sentinels = Sentinels(pool)
                self._to_master = MasterConnections(self.sentinels, self.new_connection)
                self.address = f"Redis (Sentinel's {pool.service_name!r})"
        password = options.get("password")
        if isinstance(password, bytes):
            password = password.decode(errors="replace")
        self._secret = re.compile(_ECHOED_ARGUMENTS + (f"|{re.escape(str(password))}" if password else ""))

    async def new_connection(self) -> AbstractConnection:
        """Return a connection like the client's own, but outside its pool, which the user could exhaust.

        It has no timeouts and no retries, as those are ours to decide. On a cluster it goes to any node.
        """
        source: Any
        if isinstance(self.client, RedisCluster):
            await self.client.initialize()
            source = self.client.get_random_node()
        else:
            source = self.client.connection_pool
        ours: dict[str, Any] = {
            "socket_timeout": None,
            "retry": None,
            "retry_on_timeout": False,
            "retry_on_error": [],
        }
        options = {**source.connection_kwargs, **ours, "health_check_interval": 0, "decode_responses": False}
        connection = source.connection_class(**options)
        try:
            if self.sentinels is None:
                await connection.connect()
            else:
                await connection.connect_to(await self.sentinels.find_master())
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return cast(AbstractConnection, connection)

    async def run(
        self, script: Script, keys: Sequence[str], args: Sequence[str | bytes | int | float]
    ) -> Any:
        """Run a script, perhaps more than once. Strings come back as bytes, and errors are redis-py's."""

        async def evaluate() -> Any:
            try:
                return await self._execute("EVALSHA", script.sha, len(keys), *keys, *args)
            except NoScriptError:
                return await self._execute("EVAL", script.source, len(keys), *keys, *args)

        finished = asyncio.get_running_loop().create_future()
        self._running.add(finished)
        task = asyncio.current_task()
        cancelling = 0 if task is None else task.cancelling()
        try:
            reply = await (self._cluster_map.call(keys[0], evaluate) if self._cluster_map else evaluate())
        finally:
            self._running.remove(finished)
            finished.set_result(None)
        # redis-py sends under `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation.
        if task is not None and task.cancelling() > cancelling:
            raise asyncio.CancelledError
        return reply

    async def _execute(self, *command: object) -> Any:
        if self._to_master is not None:
            return await self._to_master.execute(*command)
        client: Any = self.client
        # A damaged value must not make the user's `decode_responses` fail a whole reply.
        return await client.execute_command(*command, **{NEVER_DECODE: True})

    def translate(self, error: BaseException) -> BackendUnavailable | BackendError:
        """Return our error for redis-py's, with no password: `BackendUnavailable` if waiting may help."""
        chain = list(_causes(error))
        refusal = next((each for each in chain if isinstance(each, _REFUSALS)), None)
        text = f"{type(refusal or error).__name__}: {refusal or error}".removesuffix(": ")
        text = self._secret.sub("***", text)
        is_safe = not any(self._secret.search(str(each)) for each in chain)
        translated: BackendUnavailable | BackendError
        if isinstance(error, exceptions.AskError):
            translated = BackendError(
                f"{self.address} is part of a cluster. Pass a redis.asyncio.RedisCluster"
            )
        elif refusal is None and (isinstance(error, _OUTAGES) or str(error).startswith(_OUTAGE_CODES)):
            translated = BackendUnavailable(f"{self.address} is not available ({text})")
        else:
            translated = BackendError(f"{self.address} refused ({text})")
        translated.__cause__ = error if is_safe else None
        return translated

    async def aclose(self) -> None:
        # Each has a time limit. One left running would use the client after its owner has closed it.
        if self._running:
            await asyncio.wait(self._running)
        if self._to_master is not None:
            await self._to_master.aclose()
        if self._owns_client:
            await self.client.aclose()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
