"""`limit`, which is `LimitMiddleware` for one view."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from keyedlock import blocking
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import HoldLost, KeyedLockError
from keyedlock._http import HttpLimit, Refusal, is_refusal
from keyedlock._transactions import Keeper, SharedHolds, may_wait
from keyedlock.blocking._calls import PortalCall, portal_for, running_portal
from keyedlock.blocking._hold import is_released, release
from keyedlock.blocking._primitives import BlockingPrimitive, blocking_factory_of
from keyedlock.django._keepers import end_when_closed, keep_holds_for_threads, new_stream
from keyedlock.django._transactions import in_use, open_transactions

View = TypeVar("View", bound=Callable[..., Any])


def limit(
    primitive: blocking.KeyedLock[Any] | blocking.Semaphore[Any] | blocking.Limiter[Any],
    *,
    key: Callable[[Any], Any],
    cost: int | Callable[[Any], int] = 1,
    timeout: Duration | None = 0,
    outer_status: int = 503,
) -> Callable[[View], View]:
    """Return a decorator that admits each call of a sync or async view, or answers 429 or 503.

    The answers and headers are those of [keyedlock.asgi.LimitMiddleware][]. The view finds its hold in
    `request.hold`. That lasts until the view returns, any open transaction ends, and a stream is closed.
    It also outlasts what an async view left running in a thread, as when the client hangs up.

    Args:
        primitive: A `KeyedLock`, `Semaphore` or `Limiter` from `keyedlock.django` or `keyedlock.blocking`.
        key: A plain function from the request to the key. `None` lets the request through without a hold.
        cost: What a request draws from a `Limiter`'s rates, or a plain function from the request to that.
        timeout: How long a request may wait. With 0 it never queues, and `None` is no limit.
        outer_status: The answer when a level that `primitive` is `within` has no room: 503 or 429.
    """
    if not isinstance(primitive, BlockingPrimitive):
        raise TypeError(
            "limit: primitive must be a KeyedLock, Semaphore or Limiter from keyedlock.django, also for an "
            f"async view, not {primitive!r}."
        )
    rules = HttpLimit("limit", blocking_factory_of(primitive), key, cost, timeout, outer_status)

    def decorate(view: View) -> View:
        checks.function("limit: view", view)

        def limited(request: HttpRequest, /, *args: Any, **keywords: Any) -> Any:
            call = functools.partial(view, request, *args, **keywords)
            admission = _admission_of(rules, request)
            return call() if admission is None else admission.serve(call)

        async def limited_async(request: HttpRequest, /, *args: Any, **keywords: Any) -> Any:
            call = functools.partial(view, request, *args, **keywords)
            # In a thread, as the user's functions may use the ORM, as `request.user` does.
            admission = await sync_to_async(_admission_of)(rules, request)
            return await (call() if admission is None else admission.serve_async(call))

        return cast(View, functools.wraps(view)(limited_async if iscoroutinefunction(view) else limited))

    return decorate


def _admission_of(rules: HttpLimit, request: Any) -> "_Admission | None":
    if not hasattr(request, "META"):
        raise TypeError("limit needs a view that takes the request first. On a method, use method_decorator.")
    # The ASGI scope, if there is one, is where a `LimitMiddleware` in front has counted itself.
    suffix = rules.policy_suffix(getattr(request, "scope", request.META))
    key = rules.key_of(request)
    return None if key is None else _Admission(rules, request, key, suffix)


class _Admission:
    """One request. Its hold is on the background loop, since an async view's own may end before a stream."""

    def __init__(self, rules: HttpLimit, request: Any, key: Any, suffix: str) -> None:
        self._rules = rules
        self._request = request
        self._key = key
        self._suffix = suffix
        self._label = rules.factory.subject.label
        self._terms = rules.factory.terms(key, rules.options(request))
        self._held = rules.factory.request(key, self._terms)
        self._portal = running_portal(self._label)
        self._hold = hold = blocking.Hold(self._label, True, self._portal, self._held)
        # A hold that only spends protects nothing, so its loss refuses no commit.
        holds = {} if self._terms.only_spends else {key: hold}
        self._shared = SharedHolds(
            rules.factory,
            holds,
            self._terms.weight,
            lambda error: release(hold, may_wait(error)),
            is_released,
        )

    def serve(self, view: Callable[[], Any]) -> Any:
        portal = portal_for(self._label)
        if refusal := PortalCall(portal, self._enter, self._undo).result(self._label):
            return _response_of(refusal)
        self._request.hold = self._hold
        with in_use(self._shared):
            try:
                response = view()
            except HoldLost:
                if not self._is_lost():
                    raise
                _roll_back()
            else:
                if not (self._is_lost() and _roll_back()):
                    _add_headers(response, PortalCall(portal, self._leave_view).result(self._label))
                    if _is_streaming(response):
                        self._keep_for(response, new_stream())
                    return response
            return _response_of(PortalCall(portal, self._refusal_for_loss).result(self._label))

    async def serve_async(self, view: Callable[[], Any]) -> Any:
        if refusal := await self._on_portal(self._enter, self._undo):
            return _response_of(refusal)
        self._request.hold = self._hold
        with in_use(self._shared):
            try:
                if self._shared.holds:
                    keep_holds_for_threads()
                response = await view()
                _add_headers(response, await self._on_portal(self._leave_view))
                if _is_streaming(response):
                    self._keep_for(response, await sync_to_async(new_stream)())
                return response
            except HoldLost:
                if not self._is_lost():
                    raise
                return _response_of(await self._on_portal(self._refusal_for_loss))
            finally:
                # The block cannot wait for its release on a loop, and the client's next request may be quick.
                if len(self._shared.keepers) == 1:
                    await self._on_portal(self._held.release)

    async def _on_portal(self, *steps: Any) -> Any:
        return await PortalCall(self._portal, *steps).result_async(self._label)

    def _is_lost(self) -> bool:
        return bool(self._shared.holds) and self._hold.lost

    def _keep_for(self, response: Any, stream: Keeper) -> None:
        stream.keep(self._shared)
        end_when_closed(response, stream)

    async def _refusal_for_loss(self) -> Refusal:
        return await self._rules.refusal(HoldLost(), self._key, self._suffix)

    async def _enter(self) -> Refusal | None:
        try:
            await self._held.acquire()
        except KeyedLockError as error:
            if not is_refusal(error):
                raise
            return await self._rules.refusal(error, self._key, self._suffix, self._terms.limits)
        return None

    async def _undo(self, refusal: Refusal | None) -> None:
        await self._held.release()

    async def _leave_view(self) -> dict[str, str]:
        """Return the usage headers. The hold stops being the thread's block, as a stream may outlast that."""
        self._held.detach()
        if self._held.is_fallback:  # The backend's figures say nothing of what a fallback admits.
            return {}
        return await self._rules.usage_headers(self._key, self._suffix, self._terms.limits)


def _roll_back() -> bool:
    """Mark the enclosing `atomic` blocks for a rollback, and say whether there are any."""
    atomic = [each.connection for each in open_transactions() if each.connection.in_atomic_block]
    for connection in atomic:
        connection.set_rollback(True)
    return bool(atomic)


def _is_streaming(response: Any) -> bool:
    return bool(getattr(response, "streaming", False))


def _response_of(refusal: Refusal) -> Any:
    return HttpResponse(refusal.body, status=refusal.status, headers=refusal.headers)


def _add_headers(response: Any, headers: dict[str, str]) -> None:
    if isinstance(response, HttpResponseBase):  # Django itself reports a view that returns anything else.
        for name, value in headers.items():
            response[name] = f"{response[name]}, {value}" if name in response else value
