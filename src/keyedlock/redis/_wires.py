"""Running `batch.lua`: on a connection of our own, or through a cluster client."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, ReadOnlyError, RedisError, ResponseError

from keyedlock.redis._scripts import load_script
from keyedlock.redis._server import Server
from keyedlock.redis._timing import Timing
from keyedlock.redis._topology import Sentinels, address_of

# A script's keys and its arguments, all in ASCII.
Call: TypeAlias = tuple[tuple[str, ...], Sequence[str]]


class Wire(Protocol):
    async def exchange(self, calls: Sequence[Call]) -> list[str | Exception]:
        """Return each call's reply or error. After an error or a cancellation, any of them may have run."""

    async def aclose(self) -> None: ...


class ClusterWire:
    """Leaves routing and failovers to redis-py. Its retries are safe, as batches are numbered."""

    def __init__(self, server: Server) -> None:
        self._server = server

    async def exchange(self, calls: Sequence[Call]) -> list[str | Exception]:
        replies = [await self._server.run(load_script("batch"), keys, arguments) for keys, arguments in calls]
        return [reply.decode() for reply in replies]

    async def aclose(self) -> None:
        """Do nothing: the client is the user's."""


class DirectWire:
    """Pipelines the calls on a kept connection, which spares each the client's pool and retry layers."""

    def __init__(self, server: Server, timing: Timing) -> None:
        self._server = server
        self._timing = timing
        self._script = load_script("batch")
        self._connection: AbstractConnection | None = None
        self._check_master_at = 0.0

    async def exchange(self, calls: Sequence[Call]) -> list[str | Exception]:
        try:
            if self._server.sentinels is not None:
                await self._follow_master(self._server.sentinels)
            if self._connection is None:
                self._connection = await self._server.new_connection()
            replies = await self._round_trip(self._connection, calls, with_source=False)
            if missed := [i for i, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
                again = await self._round_trip(self._connection, [calls[i] for i in missed], with_source=True)
                for i, reply in zip(missed, again, strict=True):
                    replies[i] = reply
        except BaseException:
            await self.aclose()
            raise
        return replies

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)

    async def _round_trip(
        self, connection: AbstractConnection, calls: Sequence[Call], *, with_source: bool
    ) -> list[str | Exception]:
        request = []
        for keys, arguments in calls:
            script = ("EVAL", self._script.source) if with_source else ("EVALSHA", self._script.sha)
            with_source = False  # The first call leaves it in the cache for the rest.
            request.append(f"*{3 + len(keys) + len(arguments)}\r\n{_opening(script, keys)}{_bulk(arguments)}")
        await connection.send_packed_command("".join(request).encode(), check_health=False)
        replies: list[str | Exception] = []
        for _ in calls:
            try:
                replies.append((await connection.read_response()).decode())
            except ReadOnlyError:
                raise  # Connecting again may reach the new master.
            except ResponseError as error:
                replies.append(error)
        return replies

    async def _follow_master(self, sentinels: Sentinels) -> None:
        """Leave a master that Sentinel has replaced: it goes on taking writes for some seconds."""
        now = asyncio.get_running_loop().time()
        if self._connection is None or now < self._check_master_at:
            return
        self._check_master_at = now + self._timing.renew_after / 2
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(self._timing.patience / 4):
                master = await sentinels.find_master()
            if master != address_of(self._connection):
                await self.aclose()


def _bulk(parts: Sequence[str]) -> str:
    return "".join([f"${len(part)}\r\n{part}\r\n" for part in parts])


@functools.lru_cache(maxsize=256)
def _opening(script: tuple[str, str], keys: tuple[str, ...]) -> str:
    """Return the part of a call that is the same every time, packed. The source is not all ASCII."""
    command, body = script
    return f"{_bulk([command])}${len(body.encode())}\r\n{body}\r\n{_bulk([str(len(keys)), *keys])}"
