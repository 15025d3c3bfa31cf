"""Holding a key from before a request is handled until its response has been sent."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any, ClassVar, TypeAlias

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import HoldLost, KeyedLockError
from keyedlock._api.hold import Hold
from keyedlock._http import HttpLimit, Refusal, is_refusal
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import Counted, factory_of
from keyedlock._primitives.semaphore import Semaphore

# The types of the ASGI specification, loose enough to match any framework's own.
Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
Application: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_START_MESSAGES = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_BODY_MESSAGES = frozenset(
    {
        "http.response.body",
        "http.response.pathsend",
        "http.response.zerocopysend",
        "websocket.http.response.body",
        "websocket.close",
    }
)

# The bytes to read ahead for one request, and for all that wait, so that uploads cannot fill the memory.
MAX_READ_AHEAD = 2**20
READ_AHEAD_BUDGET = 16 * 2**20
# A request this small takes nothing from the budget, so uploads cannot hide its hang-up.
_SMALL_REQUEST = 2**14
# Roughly the bytes that one buffered message takes, so that empty messages count toward the limit too.
_MESSAGE_OVERHEAD = 256

_CLIENT_CLOSED_REQUEST = Refusal(499, {"Content-Length": "0"}, b"")  # The status that nginx logs.
_TRY_AGAIN_LATER = 1013  # A WebSocket close code.


class LimitMiddleware:
    """Admits each HTTP request and WebSocket through `primitive`, and answers 429 or 503 if it cannot.

    The hold lasts until the last byte of the response, or the end of the WebSocket. The application finds it
    in `scope["state"]["hold"]`. A `Limiter`'s usage is added to the response's headers. A request whose
    client hangs up while it waits leaves the queue, and spends nothing.

    Args:
        app: The ASGI application to protect.
        primitive: A `KeyedLock`, `Semaphore` or `Limiter`.
        key: A function from the ASGI scope to the key. `None` lets the request through without a hold.
        cost: What a request draws from a `Limiter`'s rates, or a function from the scope to that.
        timeout: How long a request may wait. With 0 it never queues, and `None` is no limit.

    Attributes:
        outer_status: The answer when a level that `primitive` is `within` has no room. A subclass may make
            it 429. Such an answer has no usage headers, as the key's own allowance is not the reason.
    """

    outer_status: ClassVar[int] = 503

    def __init__(
        self,
        app: Application,
        primitive: KeyedLock[Any] | Semaphore[Any] | Limiter[Any],
        *,
        key: Callable[[Scope], Any],
        cost: int | Callable[[Scope], int] = 1,
        timeout: Duration | None = 0,
    ) -> None:
        checks.function("LimitMiddleware: app", app)
        if not isinstance(primitive, KeyedLock | Counted):
            raise TypeError(
                "LimitMiddleware: primitive must be a KeyedLock, Semaphore or Limiter from keyedlock, "
                f"not {primitive!r}."
            )
        self._limit = HttpLimit(
            "LimitMiddleware", factory_of(primitive), key, cost, timeout, self.outer_status
        )
        self.app = app
        self._primitive = primitive
        self._budget = _Budget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one connection. The application's own errors pass through.

        Cancellation:
            A waiting request leaves the queue having spent nothing, and a running one releases its hold.

        Raises:
            HoldLost: The hold was lost after the response had begun, so the server must cut it short.
        """
        limit, key = self._limit, None
        if scope["type"] in ("http", "websocket"):
            suffix, key = limit.policy_suffix(scope), limit.key_of(scope)
        if key is None:
            await self.app(scope, receive, send)
            return
        options = limit.options(scope)
        incoming, outgoing = _Incoming(scope, receive, self._budget), None
        try:
            async with contextlib.AsyncExitStack() as block:
                async with incoming.watching_for_disconnect() if limit.may_wait else contextlib.nullcontext():
                    hold = await block.enter_async_context(self._primitive(key, **options))
                scope.setdefault("state", {})["hold"] = hold
                outgoing = _Outgoing(send, hold, functools.partial(limit.usage_headers, key, suffix))
                await self.app(scope, incoming.receive, outgoing.send)
        except _ClientDisconnected:
            # Nobody hears this, but a middleware in front of us may insist on a response.
            if scope["type"] == "http":
                with contextlib.suppress(OSError):  # What a server may raise once the client has gone.
                    await _send_refusal(scope, send, _CLIENT_CLOSED_REQUEST)
        except KeyedLockError as error:
            if not (is_refusal(error) if outgoing is None else outgoing.can_answer(error)):
                raise
            await _send_refusal(scope, send, await limit.refusal(error, key, suffix))
        finally:
            incoming.close()


class _Outgoing:
    """What the application sends under one hold."""

    def __init__(self, send: Send, hold: Hold[Any], usage: Callable[[], Awaitable[dict[str, str]]]) -> None:
        self._send = send
        self._hold = hold
        self._usage = usage
        self._has_begun = False

    async def send(self, message: Message) -> None:
        if message["type"] in _START_MESSAGES:
            # The backend's figures say nothing of what a fallback admits.
            usage = {} if self._hold.is_fallback else await self._usage()
            # A copy, as an application may send one response object to many clients.
            message = {**message, "headers": [*message.get("headers", ()), *_encoded(usage)]}
        self._has_begun = True
        await self._send(message)
        if message["type"] in _BODY_MESSAGES and not message.get("more_body"):
            # Release now: the application may keep running after its response, as for a background task.
            await self._hold.release()

    def can_answer(self, error: KeyedLockError) -> bool:
        """Say whether `error` is the loss of this hold, and the client can still be told."""
        return isinstance(error, HoldLost) and self._hold.lost and not self._has_begun


class _ClientDisconnected(Exception):
    """The client left before its request was admitted."""


class _Budget:
    """The bytes that one middleware's waiting requests may still read ahead."""

    left = READ_AHEAD_BUDGET


class _Incoming:
    """What one client sends, and whether it hangs up while its request waits.

    A server reports a disconnect only through `receive`, after the request's body. So the body is read ahead,
    and buffered for the application.
    """

    def __init__(self, scope: Scope, receive: Receive, budget: _Budget) -> None:
        self._scope = scope
        self._budget = budget
        self._reserved = 0
        self._receive = receive
        self._buffer: collections.deque[Message] = collections.deque()
        self._reader: asyncio.Task[None] | None = None
        self._wait: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def watching_for_disconnect(self) -> AsyncIterator[None]:
        """Interrupt the block with `_ClientDisconnected` if the client leaves."""
        # Start reading on the next loop turn, so that a request that is admitted at once costs no task.
        start = asyncio.get_running_loop().call_soon(self._start_reading)
        wait = self._wait = asyncio.timeout(None)
        try:
            async with wait:
                yield
        except TimeoutError:
            if wait.expired():
                raise _ClientDisconnected from None
            raise
        finally:
            self._wait = None
            start.cancel()
            self._budget.left += self._reserved

    async def receive(self) -> Message:
        """The application's `receive`."""
        # The reader's last call is left to end by itself, as cancelling a `receive` may lose a message.
        while not self._buffer and (reader := self._reader) is not None:
            if reader.done():
                self._reader = None
                reader.result()
            else:
                await asyncio.wait([reader])
        return self._buffer.popleft() if self._buffer else await self._receive()

    def close(self) -> None:
        if self._reader is not None and not self._reader.cancel() and not self._reader.cancelled():
            self._reader.exception()  # Mark it as retrieved. The application never read that far.

    def _start_reading(self) -> None:
        headers = {name.lower(): value for name, value in self._scope.get("headers", ())}
        if b"expect" in headers:
            return  # Reading would make the client upload a body that we may yet refuse.
        # Reserve first: if only what has arrived counted, every waiter could have one more read under way.
        if (room := _room_for_body(self._scope, headers)) > _SMALL_REQUEST:
            if room > self._budget.left:
                return
            self._reserved = room
            self._budget.left -= room
        self._reader = asyncio.create_task(self._read_ahead(max(room, _SMALL_REQUEST)))

    async def _read_ahead(self, room: int) -> None:
        size = 0
        while self._wait is not None and size < room:
            message = await self._receive()
            self._buffer.append(message)
            size += len(message.get("body", b"")) + _MESSAGE_OVERHEAD
            if message["type"] in ("http.disconnect", "websocket.disconnect"):
                if self._wait is not None:
                    self._wait.reschedule(0)
                return


def _room_for_body(scope: Scope, headers: dict[bytes, bytes]) -> int:
    """Return the bytes to set aside for a request's body and the messages that carry it."""
    if b"transfer-encoding" in headers:
        return MAX_READ_AHEAD
    with contextlib.suppress(KeyError, ValueError):
        return min(2 * int(headers[b"content-length"]), MAX_READ_AHEAD)
    # HTTP/2 may send a body without announcing it.
    return 0 if scope["type"] == "websocket" or scope.get("method") in ("GET", "HEAD") else MAX_READ_AHEAD


async def _send_refusal(scope: Scope, send: Send, refusal: Refusal) -> None:
    if scope["type"] == "http":
        response = "http.response"
    elif "websocket.http.response" in (scope.get("extensions") or ()):
        response = "websocket.http.response"
    else:
        await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
        return
    await send({"type": f"{response}.start", "status": refusal.status, "headers": _encoded(refusal.headers)})
    await send({"type": f"{response}.body", "body": refusal.body})


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]
