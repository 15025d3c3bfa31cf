"""How a limit on HTTP requests is set up and what it answers, whatever the framework."""

import asyncio
import json
import math
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from keyedlock._api import checks
from keyedlock._api.capabilities import is_down
from keyedlock._api.checks import Duration
from keyedlock._api.errors import (
    AcquireTimeout,
    BackendError,
    BackendUnavailable,
    Closed,
    HoldLost,
    KeyedLockError,
    NeverFits,
    QueueFull,
)
from keyedlock._api.events import logger
from keyedlock._api.terms import Limits, Options
from keyedlock._api.usage import headers_of
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.factory import fallback_of, levels_of

# The longest that a response is kept waiting for its usage headers, as when an outage has just begun.
USAGE_TIMEOUT = 1.0

_LIMITERS_MET = "keyedlock.limiters"
_DETAILS = {429: "Too many requests.", 503: "Service unavailable."}


class Refusal(NamedTuple):
    """The answer to a request that was not served. It has no key or name in it, as those may be secret."""

    status: int
    headers: dict[str, str]
    body: bytes


class HttpLimit:
    """The checked arguments of one limit. `key` and `cost` take whatever a request is to the framework."""

    def __init__(
        self,
        label: str,
        factory: RequestFactory[Any],
        key: Callable[[Any], Any],
        cost: int | Callable[[Any], int],
        timeout: Duration | None,
        outer_status: int,
    ) -> None:
        checks.plain_function(f"{label}: key", key)
        if outer_status not in _DETAILS:
            raise ValueError(f"{label}: outer_status must be 429 or 503, not {outer_status!r}.")
        self._options = Options(timeout=timeout)
        if callable(cost):
            checks.plain_function(f"{label}: cost", cost)
            self._options["cost"] = 0  # A placeholder, so the check below sees that a cost will be given.
        elif checks.count(f"{label}: cost", cost, minimum=0) != 1:
            self._options["cost"] = cost
        factory.check_options(self._options)
        self.factory = factory
        self.key_of = key
        self.may_wait = checks.timeout_seconds(f"{label}: timeout", timeout) != 0
        self._label = label
        self._cost_of = cost if callable(cost) else None
        self._outer_status = outer_status
        self._has_rates = "cost" in factory.accepted
        self._reported: set[type[Exception]] = set()

    def options(self, request: object) -> Options:
        return self._options if self._cost_of is None else self._options | {"cost": self._cost_of(request)}

    def policy_suffix(self, scope: MutableMapping[str, Any]) -> str:
        """Count this limit in a request's `scope`, and return what tells its policies from earlier ones'."""
        scope[_LIMITERS_MET] = place = scope.get(_LIMITERS_MET, 0) + self._has_rates
        return f"-{place}" if place > 1 else ""

    async def refusal(
        self, error: KeyedLockError, key: Any, suffix: str, limits: Limits | None = None
    ) -> Refusal:
        if isinstance(error, BackendError):
            self._report_once("Requests get 503, as the backend refuses them", error)
        headers = {"Content-Type": "application/json"}
        if not _is_over_limit(error):
            status = 503
        elif _is_from_outer(error, self.factory, key):
            status = 429 if isinstance(error, NeverFits) else self._outer_status
        else:
            status = 429
            headers |= await self.usage_headers(key, suffix, limits, error)
        if (seconds := _retry_after(error)) is not None:
            headers["Retry-After"] = str(seconds)
        body = json.dumps({"detail": _DETAILS[status]}).encode()
        return Refusal(status, headers | {"Content-Length": str(len(body))}, body)

    async def usage_headers(
        self, key: Any, suffix: str, limits: Limits | None = None, error: Exception | None = None
    ) -> dict[str, str]:
        """Return the key's usage as headers. If that fails or is slow, the response goes without them.

        A caller whose functions of the key must not run on the loop passes the `limits` that they gave.
        """
        if not self._has_rates or is_down(self.factory.states.get().keyspace, key):
            return {}
        try:
            async with asyncio.timeout(USAGE_TIMEOUT):
                usage = await self.factory.usage(key, limits or self.factory.limits(key))
        except (BackendUnavailable, Closed, TimeoutError):
            return {}
        except Exception as failure:
            self._report_once("Responses go without usage headers", failure)
            return {}
        return headers_of(usage, suffix, error if isinstance(error, AcquireTimeout | QueueFull) else None)

    def _report_once(self, text: str, error: Exception) -> None:
        if type(error) not in self._reported:
            self._reported.add(type(error))
            logger.error("%s: %s. This is logged once.", self._label, text, exc_info=error)


def is_refusal(error: KeyedLockError) -> bool:
    """Say whether `error`, from asking for a key, is for the client to hear. Any other is a bug."""
    return _is_over_limit(error) or isinstance(error, BackendUnavailable | BackendError | Closed | HoldLost)


def _is_over_limit(error: KeyedLockError) -> bool:
    """Say whether some level's limits refused the request, as opposed to a service that is in trouble."""
    # A timeout during an outage is both an `AcquireTimeout` and a `BackendUnavailable`.
    return isinstance(error, AcquireTimeout | QueueFull | NeverFits) and not isinstance(
        error, BackendUnavailable
    )


def _is_from_outer(error: KeyedLockError, factory: RequestFactory[Any], key: object) -> bool:
    """Say whether a level that `factory` is `within` raised `error`, as a different name or key shows."""
    own_names = [level.subject.name for level in (factory, fallback_of(factory)) if level is not None]
    return len(levels_of(factory)) > 1 and not (error.name in own_names and error.key == key)


def _retry_after(error: KeyedLockError) -> int | None:
    """Return the whole seconds to wait, or `None` if waiting will not help."""
    if isinstance(error, AcquireTimeout | QueueFull) and error.retry_after is not None:
        return max(1, math.ceil(error.retry_after))
    is_out_of_credit = isinstance(error, AcquireTimeout) and error.rate is not None
    return None if is_out_of_credit or isinstance(error, NeverFits) else 1
