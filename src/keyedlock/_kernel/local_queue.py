"""One primitive's requests for one key, on one loop. The backend has the queue that decides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from keyedlock._api.protocols import Ticket

T = TypeVar("T", bound=Ticket)


@dataclass(slots=True)
class Front:
    """A queue's oldest waiter, and when `Standstills` first saw it as that.

    Attributes:
        due: When a rate was to admit it, if that was asked.
        patience: Doubles with each of the queue's warnings, so that a run of slow holders gets few.
        waiters: What the last look found in the queues that stood still, if this was one.
    """

    oldest: Ticket | None = None
    since: float = 0.0
    due: float | None = None
    is_warned_of: bool = False
    patience: int = 1
    waiters: object = None


class LocalQueue(Generic[T]):
    """The holders and the waiters of a key that has had more than one request.

    Attributes:
        holders: In order of admission.
        waiters: In order of arrival.
        queued: How many of the waiters the backend has told to wait. The others are not answered yet.
        waking: How many of the holders have not started their work.
        is_reported: Whether the log has been told that the waiters have long to wait for a rate.
    """

    __slots__ = ("front", "holders", "is_reported", "queued", "waiters", "waking")

    def __init__(self) -> None:
        self.holders: dict[T, None] = {}
        self.waiters: dict[T, None] = {}
        self.queued = 0
        self.waking = 0
        self.is_reported = False
        self.front: Front | None = None

    def ahead_of(self, ticket: T) -> Iterator[T]:
        """Yield the waiters that go before `ticket`, which may be one of them or a newcomer."""
        priority, is_earlier = ticket.terms.priority, True
        for waiter in self.waiters:
            if waiter is ticket:
                is_earlier = False
            elif waiter.terms.priority < priority or (is_earlier and waiter.terms.priority == priority):
                yield waiter

    def is_certain_to_overflow(self, newest: T, max_waiters: int) -> bool:
        """Say whether `newest` passes `max_waiters`, whatever a distant backend is going to answer."""
        terms = newest.terms
        slots = terms.limits.slots
        if slots is not None and len(self.holders) + len(self.waiters) > slots + max_waiters:
            return True
        return self.queued >= max_waiters > 0 and terms.priority >= next(iter(self.waiters)).terms.priority
