"""A redis-py connection, pipelined: commands go out without waiting for replies, which come in order."""

import asyncio
import contextlib
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from redis.asyncio.connection import AbstractConnection

from keyedlock._remote.client.transport import Watchdog
from keyedlock.redis._connection.failures import ErrorReply, describe, unwrap

OnMessage = Callable[[bytes, bytes], None]


class Connection:
    """Every command's callback gets a reply, an `ErrorReply`, or the `failure` that ended the connection.

    It ends by itself if the server is silent for `timeout` while a reply is due, or while it is being opened.
    Only a subscription has `on_message`. This is the `SocketObserver` of its own opening.

    Attributes:
        ended: Done as soon as there is a `failure`.
        closed: Done when the socket has been closed too.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        wire: AbstractConnection,
        timeout: float,
        on_message: OnMessage | None,
    ) -> None:
        self.failure: Exception | None = None
        self.ended: asyncio.Future[None] = loop.create_future()
        self.closed: asyncio.Future[None] = loop.create_future()
        self.watchdog = Watchdog(loop, timeout, self._on_silence)
        self.on_message = on_message
        self._loop = loop
        self._wire = wire
        self._transport: asyncio.Transport | None = None
        self._opening: asyncio.Task[Any] | None = None
        self._reader: _Stepper | None = None
        self._callbacks: deque[Callable[[Any], None]] = deque()
        self._unsent: deque[bytes] = deque()
        self._is_retiring = False
        self._before_reading: Callable[[], None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._callbacks

    async def open(self, opening: Coroutine[Any, Any, Any]) -> Any:
        """Return the result of `opening`, which connects and calls `start`. If that fails, so does this."""
        self.watchdog.expect_reply()
        self._opening = self._loop.create_task(opening)
        try:
            return await self._opening
        except BaseException as error:
            failure, task = self.failure, asyncio.current_task()
            self.abort(ConnectionError("the connection could not be opened"))
            if isinstance(error, asyncio.CancelledError) and failure and task and not task.cancelling():
                raise failure from None
            raise

    def start(self) -> None:
        """Take over the reading, now that redis-py has logged in."""
        self.watchdog.note_activity(expects_more=False)
        self._reader = _Stepper(self._loop, self._read(), self._note_activity)
        self._reader.step()

    def send(self, commands: bytes, callbacks: list[Callable[[Any], None]]) -> None:
        self._callbacks += callbacks
        self._unsent.append(commands)
        if len(self._unsent) == 1:
            _Stepper(self._loop, self._write()).step()
        if self.failure is None:
            self.watchdog.expect_reply()

    def call_before_reading(self, callback: Callable[[], None]) -> None:
        """Have `callback` run in the next turn of the loop, and read on only then. A reply's handler may ask.

        If it sends something, the server works on that while redis-py gets ready to read.
        """
        self._before_reading = callback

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
            self.ended.set_result(None)
            self._abort_transport()
            self._close()
        while self._callbacks:
            self._callbacks.popleft()(self.failure)

    def retire(self) -> None:
        """Close once the commands that were sent have been answered."""
        self._is_retiring = True
        if not self._callbacks:
            self.abort(ConnectionError("the connection was closed"))

    def on_progress(self) -> None:
        self.watchdog.note_activity(expects_more=True)

    def on_transport(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def on_data(self, feed: Callable[[bytes], None], data: bytes) -> None:
        if self._reader is None:
            feed(data)
        else:
            # The reader would wake by itself, but a turn of the loop later.
            self._reader.step_after(feed, data)

    async def _write(self) -> None:
        try:
            while self._unsent:
                # redis-py would connect again by itself, and the replies would no longer match.
                if self.failure is not None or not self._wire.is_connected:
                    raise ConnectionError
                await self._wire.send_packed_command(self._unsent[0], check_health=False)
                self._unsent.popleft()
        except Exception:
            self._unsent.clear()
            self._loop.call_soon(self.abort, ConnectionError("the connection was closed"))

    async def _read(self) -> None:
        read, is_subscription = self._wire.read_response, self.on_message is not None
        while self.failure is None:
            try:
                reply = await read(
                    disable_decoding=True, disconnect_on_error=False, push_request=is_subscription
                )
            except Exception as error:
                reply = unwrap(error)
                if not isinstance(reply, ErrorReply):
                    self.abort(reply if isinstance(reply, OSError) else ConnectionError(describe(reply)))
                    return
            try:
                self._deliver(reply)
                if self._before_reading is not None:
                    callback, self._before_reading = self._before_reading, None
                    await _next_turn()
                    callback()
            except Exception as error:  # Otherwise the other callbacks would wait with nobody reading.
                self._loop.call_exception_handler({"message": "Handling a reply failed", "exception": error})
                self.abort(ConnectionError("a reply could not be handled"))

    def _deliver(self, reply: Any) -> None:
        if self.failure is not None:
            return
        if self.on_message is not None and isinstance(reply, list) and reply[:1] == [b"message"]:
            self.on_message(reply[1], reply[2])
        elif self._callbacks:
            self._callbacks.popleft()(reply)
        # An unrequested reply is the error that Redis sends before it closes a connection.
        else:
            self.abort(reply if isinstance(reply, Exception) else ConnectionError("a reply to nothing"))

    def _note_activity(self) -> None:
        self.watchdog.note_activity(expects_more=bool(self._callbacks))
        if self._is_retiring:
            self.retire()

    def _on_silence(self) -> None:
        self.abort(TimeoutError(f"no answer within {self.watchdog.timeout:.3g} s"))

    def _abort_transport(self) -> None:
        """redis-py only closes, which waits for a silent server to take what is unsent and to end TLS."""
        transport, self._transport = self._transport, None
        if transport is not None:
            with contextlib.suppress(AttributeError):  # From a TLS transport that was closed twice.
                transport.abort()

    def _close(self) -> None:
        closing = asyncio.Task(self._disconnect(), loop=self._loop, name="keyedlock-redis-close")
        # `asyncio.run` cancels every task as it ends.
        closing.add_done_callback(
            lambda _: self._close() if closing.cancelled() else self.closed.set_result(None)
        )

    async def _disconnect(self) -> None:
        if self._opening is not None and self._opening.cancel():
            await asyncio.wait([self._opening])
            self._abort_transport()
        with contextlib.suppress(Exception):
            await self._wire.disconnect(nowait=True)


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    yield


class _Stepper:
    """Runs a coroutine with no task, and calls `on_wait` whenever it has gone as far as it can.

    A task would take a turn of the loop to start or to wake, and `asyncio.run` would cancel it before the
    last releases were sent.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        coroutine: Coroutine[Any, Any, None],
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        self._loop = loop
        self._coroutine: Coroutine[Any, Any, None] | None = coroutine
        self._on_wait = on_wait
        self._awaited: asyncio.Future[Any] | None = None

    def step(self, _: object = None) -> None:
        """Go on, if what the coroutine awaits is done."""
        if self._coroutine is None:
            return
        if self._awaited is None or self._awaited.done():
            try:
                self._awaited = self._coroutine.send(None)
            except StopIteration:
                self._coroutine = None
                return
        if self._awaited is None:
            self._loop.call_soon(self.step)
        else:
            self._awaited.add_done_callback(self.step)
            self._on_wait()

    def step_after(self, wake: Callable[[bytes], None], data: bytes) -> None:
        """Call `wake`, which may finish what the coroutine awaits, and go on at once."""
        # If nothing was removed, a step is already on its way.
        is_waiting = self._awaited is not None and self._awaited.remove_done_callback(self.step)
        try:
            wake(data)
        finally:
            if is_waiting:
                self.step()
