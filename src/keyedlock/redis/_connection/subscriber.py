"""Hearing of what other processes did: their grants, or news of a command queue."""

import asyncio
import contextvars
import functools
from collections.abc import Callable
from typing import Any

from keyedlock._api.events import logger
from keyedlock._remote.timing import Timing
from keyedlock.redis._connection import resp
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.routes import Node
from keyedlock.redis._connection.server import Server


class Subscriber:
    """One connection for all channels, for as long as there is any. See `Wire.subscribe`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, server: Server, timing: Timing) -> None:
        self.node: Node = None
        self.connection: Connection | None = None
        self._loop = loop
        self._server = server
        self._timing = timing
        self._channels: dict[str, dict[Callable[[str], None], Callable[[], None]]] = {}
        self._live: set[Callable[[str], None]] = set()
        self._task: asyncio.Task[None] | None = None
        self._failures = 0

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        listeners = self._channels.setdefault(channel, {})
        if on_message not in listeners:
            listeners[on_message] = on_live
            self._ask_for(channel)
        if self._task is None or self._task.done():
            # Not `create_task`: an eager task factory would start connecting inside the caller's `enter`.
            self._task = asyncio.Task(
                self._run(), loop=self._loop, name="keyedlock-redis-listener", context=contextvars.Context()
            )

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None:
        self._live.discard(on_message)
        listeners = self._channels.get(channel, {})
        if listeners.pop(on_message, None) is None or listeners:
            return
        del self._channels[channel]
        if not self._channels and self._task is not None:
            self._task.cancel()
            self._task = None
            self._hang_up()
        elif self.connection is not None:
            self.connection.send(resp.command("UNSUBSCRIBE", channel), [self._on_unsubscribed])

    async def aclose(self) -> None:
        self._channels.clear()
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            self.node = self._server.routes.any_node
            try:
                self.connection = connection = await self._server.connect(
                    self.node, self._timing.attempt_timeout
                )
                await self._listen(connection)
            except Exception as error:
                logger.debug("The subscription failed: %s.", self._server.translate(error))
            self._hang_up()
            self._server.routes.doubt(self.node)
            self._failures += 1
            await asyncio.sleep(self._timing.backoff(self._failures))

    async def _listen(self, connection: Connection) -> None:
        connection.on_message = self._on_message
        while connection.failure is None:
            # Subscribing again demands a sign of life, as a half-open connection is silent for ever.
            for channel in self._channels:
                self._ask_for(channel)
            await asyncio.wait([connection.ended], timeout=self._timing.renew_after)

    def _hang_up(self) -> None:
        connection, self.connection = self.connection, None
        self._live.clear()
        if connection is not None:
            connection.abort(ConnectionError("the subscription has ended"))

    def _ask_for(self, channel: str) -> None:
        if self.connection is not None:
            on_reply = functools.partial(self._on_subscribed, channel)
            self.connection.send(resp.command("SUBSCRIBE", channel), [on_reply])

    def _on_subscribed(self, channel: str, reply: Any) -> None:
        if isinstance(reply, Exception):
            logger.debug("Could not subscribe to %s: %s.", channel, self._server.translate(reply))
            return
        self._failures = 0
        for on_message, on_live in list(self._channels.get(channel, {}).items()):
            if on_message not in self._live:
                self._live.add(on_message)
                on_live()

    def _on_unsubscribed(self, reply: Any) -> None:
        if isinstance(reply, resp.ErrorReply) and self.connection is not None:
            self.connection.retire()  # A user who lacks that right can still subscribe afresh.

    def _on_message(self, channel: bytes, message: bytes) -> None:
        for on_message in list(self._channels.get(channel.decode("latin-1"), ())):
            on_message(message.decode("ascii", "replace"))
