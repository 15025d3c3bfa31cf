"""Finding the master through Sentinel, and noticing when it has been replaced."""

import asyncio
import contextlib
import contextvars
import copy
from collections import deque
from collections.abc import Callable

from redis.asyncio import Sentinel

from keyedlock._loop.cancellation import is_cancelling
from keyedlock._remote.client.timing import Timing
from keyedlock.redis._connection import resp
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.connector import Connector
from keyedlock.redis._connection.settings import Address, SentinelSettings

_ASK_EVERY = 0.5


class Sentinels:
    """Asks one Sentinel at a time, and stays with it for as long as it answers.

    After a failover, the old master goes on taking writes for some seconds, and they are lost. So this keeps
    polling once it has found a master, and calls `on_change` when Sentinel names a different one.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: SentinelSettings,
        timing: Timing,
        on_change: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._settings = settings
        self._timing = timing
        self._on_change = on_change
        self._rotation = deque(Connector(loop, spec, timing) for spec in settings.sentinels)
        self._connection: Connection | None = None
        self._failures = 0
        self._asking = asyncio.Lock()
        self._master: Address | None = None
        self._watching: asyncio.Task[None] | None = None

    async def find_master(self) -> Address:
        async with self._asking:
            master = await self._ask_next()
        previous, self._master = self._master, master
        if previous not in (None, master):
            self._on_change()
        if self._watching is None or self._watching.done():
            self._watching = self._loop.create_task(self._watch(), context=contextvars.Context())
        return master

    def is_silent_for(self, seconds: float) -> bool:
        return any(connector.is_silent_for(seconds) for connector in self._rotation)

    async def aclose(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        for connector in self._rotation:
            await connector.aclose()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_ASK_EVERY)
            with contextlib.suppress(Exception):  # The master that we have may still be the right one.
                await self.find_master()

    async def _ask_next(self) -> Address:
        """Return the next Sentinel's answer. If it has none, the one after it is asked next time."""
        try:
            if not self._rotation:
                raise ConnectionError("the client names no Sentinel")
            if self._settings.own_discovery is not None:
                return await self._ask_with_own_discovery(self._settings.own_discovery)
            if self._connection is None or self._connection.failure is not None:
                self._connection, _ = await self._rotation[0].connect(None, self._timing.attempt_timeout / 2)
            [masters] = await self._connection.ask(resp.command("SENTINEL", "MASTERS"))
            if isinstance(masters, Exception):
                raise masters
            return self._pick(masters)
        except Exception:
            if self._connection is not None:
                self._connection.retire()
            self._connection = None
            self._rotation.rotate(-1)
            self._failures += 1
            raise

    async def _ask_with_own_discovery(self, manager: Sentinel) -> Address:
        """Run the user's discovery on one Sentinel at a time, as it would wait too long for a silent one."""
        only = copy.copy(manager)
        only.sentinels = [manager.sentinels[self._failures % len(manager.sentinels)]]
        task = asyncio.current_task()
        try:
            async with asyncio.timeout(self._timing.attempt_timeout / 2):
                host, port = await only.discover_master(self._settings.service)
        finally:
            if is_cancelling(task):  # redis-py can swallow a cancellation.
                raise asyncio.CancelledError
        return host, int(port)

    def _pick(self, masters: list[list[bytes]]) -> Address:
        settings = self._settings
        for fields in masters:
            state = dict(zip(fields[::2], fields[1::2], strict=True))
            flags = set(state[b"flags"].split(b","))
            if (
                state[b"name"] == settings.service.encode()
                and flags & {b"master", b"s_down", b"o_down"} == {b"master"}
                and int(state[b"num-other-sentinels"]) >= settings.min_other_sentinels
            ):
                return settings.forced_master_ip or state[b"ip"].decode(), int(state[b"port"])
        raise ConnectionError(f"Sentinel knows no working master for {settings.service!r}")
