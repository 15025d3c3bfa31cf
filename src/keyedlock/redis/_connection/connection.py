"""One pipelined connection: commands go out without waiting for replies, which come back in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from keyedlock._remote.client.transport import Watchdog
from keyedlock.redis._connection import resp


class Connection(asyncio.Protocol):
    """Every command's callback gets a reply, an `ErrorReply`, or the `failure` that ended the connection.

    It ends by itself if the server is silent for `timeout` while a reply is due, or while it is being opened.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        self.failure: Exception | None = None
        self.ended: asyncio.Future[None] = loop.create_future()
        self.watchdog = Watchdog(loop, timeout, self._on_silence)
        self.on_message: Callable[[bytes, bytes], None] | None = None
        self.keep_alive: object = None
        self._loop = loop
        self._transport: asyncio.Transport | None = None
        self._callbacks: deque[Callable[[Any], None]] = deque()
        self._is_retiring = False
        self._unparsed: list[bytes] = []
        self._missing = 0

    def send(self, commands: bytes, callbacks: list[Callable[[Any], None]]) -> None:
        self._callbacks += callbacks
        if self.failure is not None or self._transport is None or self._transport.is_closing():
            self._loop.call_soon(self.abort, ConnectionError("the connection was closed"))
        else:
            self._transport.write(commands)
            self.watchdog.expect_reply()

    async def ask(self, *commands: bytes) -> list[Any]:
        """Return the commands' replies, errors included, or raise what ended the connection."""
        replies: list[Any] = []
        answered = self._loop.create_future()

        def note(reply: Any) -> None:
            replies.append(reply)
            if len(replies) == len(commands) and not answered.done():
                answered.set_result(None)

        self.send(b"".join(commands), [note] * len(commands))
        await answered
        if self.failure is not None and replies[0] is self.failure:
            raise self.failure
        return replies

    def abort(self, failure: Exception) -> None:
        if self.failure is None:
            self.failure = failure
            self.watchdog.stop()
            if self._transport is not None:
                self._transport.abort()
            else:
                self.ended.set_result(None)
        while self._callbacks:
            self._callbacks.popleft()(self.failure)

    def retire(self) -> None:
        """Close once the commands that were sent have been answered."""
        self._is_retiring = True
        if not self._callbacks:
            self.abort(ConnectionError("the connection was closed"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.failure is not None:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(error or ConnectionError("the server closed the connection"))
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            # Parsing a long reply again for each of its pieces would take quadratic time.
            self._unparsed.append(data)
            self._missing -= len(data)
            data = b"".join(self._unparsed) if self._missing <= 0 else b""
            if data:
                self._unparsed = []
        start = 0
        while start < len(data) and self.failure is None:
            try:
                reply, start = resp.parse(data, start)
            except resp.Incomplete as incomplete:
                self._unparsed, self._missing = [data[start:]], incomplete.needed - len(data)
                break
            except (ValueError, RecursionError):
                self.abort(ConnectionError("the server does not speak Redis's protocol"))
                break
            if self.on_message is not None and isinstance(reply, list) and reply[:1] == [b"message"]:
                self.on_message(reply[1], reply[2])
            elif self._callbacks:
                self._callbacks.popleft()(reply)
            # An unrequested reply is the error that Redis sends before it closes a connection, as at
            # `maxclients`.
            else:
                self.abort(reply if isinstance(reply, Exception) else ConnectionError("a reply to nothing"))
        self.watchdog.note_activity(expects_more=bool(self._callbacks))
        if self._is_retiring:
            self.retire()

    def _on_silence(self) -> None:
        self.abort(TimeoutError(f"no answer within {self.watchdog.timeout:.3g} s"))
