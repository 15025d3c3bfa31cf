"""The answers to a request that was not served. None repeats a key or a name, which may be secret."""

import json
import math
from typing import Any

from keyedlock._api.errors import AcquireTimeout, BackendUnavailable, KeyedLockError, NeverFits, QueueFull
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.factory import fallback_of, levels_of
from keyedlock.asgi._types import Headers, Scope, Send

_TRY_AGAIN_LATER = 1013  # A WebSocket close code.
_DETAILS = {429: "Too many requests.", 503: "Service unavailable."}


def is_over_limit(error: KeyedLockError) -> bool:
    """Say whether some level's limits refused the request, as opposed to a service that is in trouble."""
    # A timeout during an outage is of both kinds.
    return isinstance(error, AcquireTimeout | QueueFull | NeverFits) and not isinstance(
        error, BackendUnavailable
    )


def is_from_outer(error: KeyedLockError, factory: RequestFactory[Any], key: object) -> bool:
    """Say whether `error` names a level that `factory` is within, by another name or another key."""
    own_names = [level.subject.name for level in (factory, fallback_of(factory)) if level is not None]
    return len(levels_of(factory)) > 1 and not (error.name in own_names and error.key == key)


async def refuse(scope: Scope, send: Send, status: int, error: KeyedLockError, usage: Headers) -> None:
    if scope["type"] == "http":
        response = "http.response"
    elif "websocket.http.response" in (scope.get("extensions") or ()):
        response = "websocket.http.response"
    else:
        await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
        return
    body = json.dumps({"detail": _DETAILS[status]}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *usage]
    if (seconds := _retry_after(error)) is not None:
        headers.append((b"retry-after", b"%d" % seconds))
    await send({"type": f"{response}.start", "status": status, "headers": headers})
    await send({"type": f"{response}.body", "body": body})


def _retry_after(error: KeyedLockError) -> int | None:
    """Return the whole seconds to wait, or `None` if waiting will not help."""
    if isinstance(error, AcquireTimeout | QueueFull) and error.retry_after is not None:
        return max(1, math.ceil(error.retry_after))
    is_out_of_credit = isinstance(error, AcquireTimeout) and error.rate is not None
    return None if is_out_of_credit or isinstance(error, NeverFits) else 1
