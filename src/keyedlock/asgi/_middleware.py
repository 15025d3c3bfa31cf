"""Holding a key from before a request is handled until its response has been sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from keyedlock._api import checks
from keyedlock._api.capabilities import is_down
from keyedlock._api.checks import Duration
from keyedlock._api.errors import (
    BackendError,
    BackendUnavailable,
    Closed,
    HoldLost,
    KeyedLockError,
    NeverFits,
)
from keyedlock._api.events import logger
from keyedlock._api.hold import Hold
from keyedlock._api.options import Options
from keyedlock._primitives.counted import Counted
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of
from keyedlock._primitives.semaphore import Semaphore
from keyedlock.asgi._incoming import HungUp, Incoming
from keyedlock.asgi._refusals import is_from_outer, is_over_limit, refuse
from keyedlock.asgi._types import Application, Headers, Message, Receive, Scope, Send

# The longest that a response is kept waiting for its usage headers, as when an outage has just begun.
USAGE_TIMEOUT = 1.0

_OPENINGS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_BODIES = frozenset(
    {
        "http.response.body",
        "http.response.pathsend",
        "http.response.zerocopysend",
        "websocket.http.response.body",
        "websocket.close",
    }
)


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
            it 503. Such an answer has no usage headers, as the key's own allowance is not the reason.
    """

    outer_status: ClassVar[int] = 429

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
        checks.plain_function("LimitMiddleware: key", key)
        if self.outer_status not in (429, 503):
            raise ValueError(f"LimitMiddleware: outer_status must be 429 or 503, not {self.outer_status!r}.")
        self._options = Options(timeout=timeout)
        if callable(cost):
            checks.plain_function("LimitMiddleware: cost", cost)
            self._options["cost"] = 0  # Stands in for the function's answers in the check below.
        elif checks.count("LimitMiddleware: cost", cost, minimum=0) != 1:
            self._options["cost"] = cost
        factory_of(primitive).check_options(self._options)
        self.app = app
        self._primitive = primitive
        self._key_of = key
        self._cost_of = cost if callable(cost) else None
        self._may_wait = checks.timeout_seconds("LimitMiddleware: timeout", timeout) != 0
        self._reported: set[type[Exception]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one connection. The application's own errors pass through.

        Cancellation:
            A waiting request leaves the queue having spent nothing, and a running one releases its hold.

        Raises:
            HoldLost: The hold was lost after the response had begun, so the server must cut it short.
        """
        key = self._key_of(scope) if scope["type"] in ("http", "websocket") else None
        if key is None:
            await self.app(scope, receive, send)
            return
        options = self._options.copy()
        if self._cost_of is not None:
            options["cost"] = self._cost_of(scope)
        incoming, outgoing = Incoming(scope, receive), None
        try:
            async with contextlib.AsyncExitStack() as block:
                async with incoming.watching() if self._may_wait else contextlib.nullcontext():
                    hold = await block.enter_async_context(self._primitive(key, **options))
                scope.setdefault("state", {})["hold"] = hold
                outgoing = _Outgoing(send, hold, self._usage_headers)
                await self.app(scope, incoming.receive, outgoing.send)
        except HungUp:
            pass
        except KeyedLockError as error:
            if not (_is_refusal(error) if outgoing is None else outgoing.can_answer(error)):
                raise
            if isinstance(error, BackendError):
                self._report_once("Requests get 503, as the backend refuses them", error)
            status, usage = await self._answer_to(error, key)
            await refuse(scope, send, status, error, usage)
        finally:
            incoming.close()

    async def _answer_to(self, error: KeyedLockError, key: Any) -> tuple[int, Headers]:
        if not is_over_limit(error):
            return 503, []
        if is_from_outer(error, factory_of(self._primitive), key):
            return 429 if isinstance(error, NeverFits) else self.outer_status, []
        return 429, await self._usage_headers(key)

    async def _usage_headers(self, key: Any) -> Headers:
        """The response matters more than its headers, so this gives none if they cannot be had."""
        if not isinstance(self._primitive, Limiter):
            return []
        if is_down(factory_of(self._primitive).states.get().keyspace, key):
            return []
        try:
            async with asyncio.timeout(USAGE_TIMEOUT):
                usage = await self._primitive.usage(key)
        except (BackendUnavailable, Closed, TimeoutError):
            return []
        except Exception as error:
            self._report_once("Responses go without usage headers", error)
            return []
        return [(name.lower().encode(), value.encode()) for name, value in usage.headers().items()]

    def _report_once(self, text: str, error: Exception) -> None:
        if type(error) not in self._reported:
            self._reported.add(type(error))
            logger.error("LimitMiddleware: %s. This is logged once.", text, exc_info=error)


class _Outgoing:
    """What the application sends under one hold."""

    def __init__(self, send: Send, hold: Hold[Any], usage: Callable[[Any], Awaitable[Headers]]) -> None:
        self._send = send
        self._hold = hold
        self._usage = usage
        self._has_begun = False

    async def send(self, message: Message) -> None:
        if message["type"] in _OPENINGS:
            # The backend's figures say nothing of what a fallback admits.
            usage = [] if self._hold.is_fallback else await self._usage(self._hold.key)
            # A copy, as an application may send one response object to many clients.
            message = {**message, "headers": [*message.get("headers", ()), *usage]}
        self._has_begun = True
        await self._send(message)
        if message["type"] in _BODIES and not message.get("more_body"):
            # The application may go on, as with a background task, and that is no part of the response.
            await self._hold.release()

    def can_answer(self, error: KeyedLockError) -> bool:
        """Say whether `error` is the loss of this hold, and the client can still be told."""
        return isinstance(error, HoldLost) and self._hold.lost and not self._has_begun


def _is_refusal(error: KeyedLockError) -> bool:
    return is_over_limit(error) or isinstance(error, BackendUnavailable | BackendError | Closed | HoldLost)
