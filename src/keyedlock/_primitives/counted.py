"""What Semaphore and Limiter add to a lock: slots per key, and a key that may be left out."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Final, Unpack

from keyedlock._api import checks
from keyedlock._api.errors import describe
from keyedlock._api.hold import Hold
from keyedlock._api.keys import GLOBAL, K, check_key
from keyedlock._api.options import Options
from keyedlock._api.status import Status
from keyedlock._jobs.executions import Execution
from keyedlock._primitives.primitive import Primitive

# Untyped, so that it can be the default of a key of any type.
ANY_GLOBAL: Final[Any] = GLOBAL


class Counted(Primitive[K]):
    """A primitive whose key defaults to `GLOBAL`."""

    def __call__(
        self, key: K = ANY_GLOBAL, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Hold[K], None]:
        """Return a context manager that waits to be admitted on `key`, and holds its slots for the block.

        Cancellation:
            A waiting task leaves the queue having spent nothing, and one in the block releases its slots.

        Raises:
            HoldLost: The hold was lost, and the block was interrupted or never started.
            NeverFits: The weight or the cost could never fit.
        """
        factory = self._factory
        terms = factory.plain_terms
        if options or terms is None or type(key) not in factory.key_forms.unchecked or not key:
            terms = factory.terms(key, options)
        return factory.request(key, terms)

    async def acquire(self, key: K = ANY_GLOBAL, **options: Unpack[Options]) -> Hold[K]:
        """As `KeyedLock.acquire`, cancellation included."""
        return await super().acquire(key, **options)

    async def try_acquire(self, key: K = ANY_GLOBAL, **options: Unpack[Options]) -> Hold[K] | None:
        """As `KeyedLock.try_acquire`, cancellation included."""
        return await super().try_acquire(key, **options)

    async def status(self, key: K = ANY_GLOBAL) -> Status:
        """As `KeyedLock.status`, cancellation included."""
        return await super().status(key)

    async def refresh(self, key: K = ANY_GLOBAL) -> None:
        """Ask the functions of the key for its limits again, and judge its waiters in every process by them.

        Any new request for the key does the same. With fixed limits, this does nothing.

        Cancellation:
            The new limits apply all the same.
        """
        check_key(self._label, key)
        await self._factory.refresh(key, self._factory.limits(key))

    def current_execution(self, key: K = ANY_GLOBAL) -> Execution[K] | None:
        """As `KeyedLock.current_execution`."""
        return super().current_execution(key)

    def is_active(self, key: K = ANY_GLOBAL) -> bool:
        """As `KeyedLock.is_active`."""
        return super().is_active(key)

    def _slots_for(self, key: K, option: str, slots: int | Callable[[K], int | None] | None) -> int | None:
        if not callable(slots):
            return slots
        answer = slots(key)
        if type(answer) is int and 0 < answer <= checks.MAX_COUNT:
            return answer
        if answer is None and option == "concurrency":
            return None
        return checks.count(f"{describe(self._label, key)}: {option}", answer)
