"""The two transports. They import neither httpx nor httpx2, and use the one that a request comes from."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Self

from keyedlock import KeyedLockError, Limiter, blocking
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock.blocking._hold import release
from keyedlock.httpx._bodies import AsyncBody, Body
from keyedlock.httpx._headers import LimitHeaders

if TYPE_CHECKING:
    import httpx
    import httpx2

    class _AsyncBase(httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport): ...  # type: ignore[misc]

    class _Base(httpx.BaseTransport, httpx2.BaseTransport): ...  # type: ignore[misc]
else:
    _AsyncBase = _Base = object


class _Limited:
    _limiter_class: type
    _default_transport: str

    def __init__(
        self,
        limiter: Any,
        key: Callable[[Any], Hashable] | None,
        cost: int | Callable[[Any], int],
        transport: Any,
        timeout: Duration | None,
        priority: float,
    ) -> None:
        label = type(self).__name__
        if not isinstance(limiter, self._limiter_class):
            raise TypeError(
                f"{label} cannot use {limiter!r}. AsyncLimitTransport takes a keyedlock.Limiter, "
                "and LimitTransport a keyedlock.blocking.Limiter."
            )
        if key is not None:
            checks.plain_function(f"{label}: key", key)
        if callable(cost):
            checks.plain_function(f"{label}: cost", cost)
        else:
            checks.count(f"{label}: cost", cost, minimum=0)
        self._limiter: Any = limiter
        self._key = key
        self._cost = cost
        self._options = {
            "timeout": checks.timeout_seconds(f"{label}: timeout", timeout),
            "priority": checks.priority(f"{label}: priority", priority),
        }
        # A list, so that threads that each make a default at once agree on the first.
        self._transports = [] if transport is None else [transport]
        self._bodies: weakref.WeakKeyDictionary[AsyncBody | Body, None] = weakref.WeakKeyDictionary()

    def _wrapped(self, request: Any) -> Any:
        if not self._transports:
            self._transports.append(getattr(_library_of(request), self._default_transport)())
        return self._transports[0]

    def _key_and_cost(self, request: Any) -> tuple[Hashable, int]:
        key = request.url.host if self._key is None else self._key(request)
        return key, self._cost(request) if callable(self._cost) else self._cost

    def _keep_open(self, response: Any, hold: Any, body: type, stream: type) -> None:
        response.stream = _as_stream(body, stream)(response.stream, hold)
        self._bodies[response.stream] = None

    def _closing(self) -> list[Any]:
        """Release the holds of the open responses, and return the transports to close."""
        for reference in self._bodies.keyrefs():  # An atomic copy, as another thread may be adding one.
            if (body := reference()) is not None:
                body.release()
        return self._transports

    def _reports(self, response: Any, hold: Any) -> Iterator[Callable[[], Any]]:
        """Yield the calls that tell the limiter what `response` says."""
        headers = LimitHeaders(response.headers, time.time())
        if headers.is_refusal(response.status_code):
            yield functools.partial(hold.back_off, headers.retry_after())
        # Without a `cost`, the limiter does not know what a request takes of the tokens.
        tokens = None if self._cost == 1 else headers.tokens_left()
        for per_call, left in ((True, headers.calls_left()), (False, tokens)):
            if left is not None:
                yield functools.partial(
                    hold.observe, left.remaining, left.resets_in, per_call, refill=left.refill
                )


class AsyncLimitTransport(_Limited, _AsyncBase):
    """Sends each request under a hold of `limiter`, which lasts until the response is closed.

    It calls the hold's `back_off` when the service turns a request away, and `observe` when the headers say
    what is left. It never retries. The hold is `response.extensions["keyedlock.hold"]`, for `settle`.

    Args:
        limiter: Its limits are the ceiling. The client raises its errors, such as `AcquireTimeout`.
        key: A function from a request to its key. The default is its host.
        cost: A request's cost in tokens, or a function from a request to that.
        transport: The transport that sends the requests. The default is the client library's own.
        timeout: The longest wait for the limiter. The client's timeouts begin only after that wait.
        priority: Lower goes first, among all the limiter's requests.

    Cancellation:
        The request leaves the queue, or its connection is closed and its hold released.
    """

    _limiter_class = Limiter
    _default_transport = "AsyncHTTPTransport"

    def __init__(
        self,
        limiter: Limiter[Any],
        *,
        key: Callable[[Any], Hashable] | None = None,
        cost: int | Callable[[Any], int] = 1,
        transport: "httpx.AsyncBaseTransport | httpx2.AsyncBaseTransport | None" = None,
        timeout: Duration | None = None,
        priority: float = 0,
    ) -> None:
        super().__init__(limiter, key, cost, transport, timeout, priority)

    async def handle_async_request(self, request: Any) -> Any:
        transport, (key, cost) = self._wrapped(request), self._key_and_cost(request)
        async with contextlib.AsyncExitStack() as undo:
            hold = await self._limiter.acquire(key, cost=cost, **self._options)
            # No release waits for the backend, or an outage would hold up a response that has arrived.
            undo.callback(hold.release_now)
            response = await transport.handle_async_request(request)
            undo.push_async_callback(response.aclose)
            response.extensions["keyedlock.hold"] = hold
            # The response has been paid for. If the backend's trouble lasts, the next request raises it.
            with contextlib.suppress(KeyedLockError):
                for report in self._reports(response, hold):
                    await report()
            if not response.is_closed:  # Otherwise it was read already, and nobody will close its stream.
                self._keep_open(response, hold, AsyncBody, _library_of(request).AsyncByteStream)
                undo.pop_all()
            return response

    async def __aenter__(self) -> Self:
        for transport in self._transports:
            await transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        for transport in self._closing():
            await transport.__aexit__(*exc_info)

    async def aclose(self) -> None:
        """Close the wrapped transport, and release the holds of open responses. The limiter stays open."""
        for transport in self._closing():
            await transport.aclose()


class LimitTransport(_Limited, _Base):
    """As `AsyncLimitTransport`, for a sync client and a `keyedlock.blocking.Limiter`."""

    _limiter_class = blocking.Limiter
    _default_transport = "HTTPTransport"

    def __init__(
        self,
        limiter: blocking.Limiter[Any],
        *,
        key: Callable[[Any], Hashable] | None = None,
        cost: int | Callable[[Any], int] = 1,
        transport: "httpx.BaseTransport | httpx2.BaseTransport | None" = None,
        timeout: Duration | None = None,
        priority: float = 0,
    ) -> None:
        super().__init__(limiter, key, cost, transport, timeout, priority)

    def handle_request(self, request: Any) -> Any:
        transport, (key, cost) = self._wrapped(request), self._key_and_cost(request)
        with contextlib.ExitStack() as undo:
            hold = self._limiter.acquire(key, cost=cost, **self._options)
            undo.callback(release, hold, may_wait=False)
            response = transport.handle_request(request)
            undo.callback(response.close)
            response.extensions["keyedlock.hold"] = hold
            with contextlib.suppress(KeyedLockError):
                for report in self._reports(response, hold):
                    report()
            if not response.is_closed:
                self._keep_open(response, hold, Body, _library_of(request).SyncByteStream)
                undo.pop_all()
            return response

    def __enter__(self) -> Self:
        for transport in self._transports:
            transport.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        for transport in self._closing():
            transport.__exit__(*exc_info)

    def close(self) -> None:
        """Close the wrapped transport, and release the holds of open responses. The limiter stays open."""
        for transport in self._closing():
            transport.close()


def _library_of(request: Any) -> Any:
    return sys.modules[type(request.url).__module__.partition(".")[0]]


@functools.cache
def _as_stream(body: type, stream: type) -> type:
    """Return `body` as a subclass of `stream`, as each library accepts only its own."""
    return type(body.__name__, (body, stream), {})
