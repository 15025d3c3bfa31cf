"""Hearing of what other processes did: their grants, or news of a command queue."""

import asyncio
import contextvars
from collections.abc import Callable

from redis.asyncio.connection import AbstractConnection

from keyedlock._core.cancellation import is_cancelling
from keyedlock._core.events import logger
from keyedlock.redis._server import Server
from keyedlock.redis._timing import Timing


class Listener:
    """One subscription, which reconnects. It can lose messages, so its users must only save time by it."""

    def __init__(
        self,
        server: Server,
        timing: Timing,
        channel: str,
        on_message: Callable[[str], None],
        on_subscribed: Callable[[], None],
    ) -> None:
        self._server = server
        self._timing = timing
        self._channel = channel
        self._on_message = on_message
        self._on_subscribed = on_subscribed
        self._task: asyncio.Task[None] | None = None
        self._failures = 0

    def start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.Task(
                self._run(), name="keyedlock-redis-listener", context=contextvars.Context()
            )

    async def aclose(self) -> None:
        # redis-py can swallow a cancellation that lands as it connects.
        while self._task is not None and not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)

    async def _run(self) -> None:
        # A cancellation that lands as the connection fails can come out as that failure.
        while not is_cancelling(asyncio.current_task()):
            try:
                async with asyncio.timeout(self._timing.patience_after(self._failures)):
                    connection = await self._server.new_connection()
                try:
                    await self._listen(connection)
                finally:
                    await connection.disconnect(nowait=True)
            except Exception as error:
                logger.debug("The subscription failed: %s.", self._server.translate(error))
            self._failures += 1
            await asyncio.sleep(self._timing.backoff(self._failures))

    async def _listen(self, connection: AbstractConnection) -> None:
        await connection.send_command("SUBSCRIBE", self._channel)
        async with asyncio.timeout(self._timing.patience) as silence, asyncio.TaskGroup() as group:
            group.create_task(self._ping(connection, silence))
            while True:
                message = await connection.read_response(push_request=True)
                if silence.when() is not None and not silence.expired():
                    silence.reschedule(None)
                if isinstance(message, list) and message[0] == b"message":
                    self._on_message(message[2].decode("ascii", "replace"))
                elif isinstance(message, list) and message[0] == b"subscribe":
                    self._failures = 0
                    self._on_subscribed()

    async def _ping(self, connection: AbstractConnection, silence: asyncio.Timeout) -> None:
        """Demand a sign of life now and then, as a half-open subscription is silent for ever."""
        while True:
            await asyncio.sleep(self._timing.renew_after)
            if silence.when() is None:
                silence.reschedule(asyncio.get_running_loop().time() + self._timing.patience)
                await connection.send_command("PING")
