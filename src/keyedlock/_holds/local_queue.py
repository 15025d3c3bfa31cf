"""One primitive's requests for one key, in this process."""

from typing import Any, Protocol

from keyedlock._api.protocols import Ticket


class LocalRequest(Ticket, Protocol):
    """What the records of requests need to know of a `Request`."""

    loop_state: Any

    @property
    def owner(self) -> object: ...

    @property
    def lost(self) -> bool: ...

    def local_queue(self) -> "LocalQueue": ...


class LocalQueue:
    """The holders and the waiters of a key that has had more than one request.

    Attributes:
        queued: How many of the waiters the backend has told to wait. The others are not answered yet.
        waking: How many of the holders have not started their work.
    """

    __slots__ = ("holders", "queued", "waiters", "waking")

    def __init__(self) -> None:
        self.holders: dict[LocalRequest, None] = {}
        self.waiters: dict[LocalRequest, None] = {}
        self.queued = 0
        self.waking = 0

    def is_certain_to_overflow(self, newest: Ticket, max_waiters: int) -> bool:
        """Say whether `newest` passes `max_waiters`, whatever a distant backend is going to answer."""
        terms = newest.terms
        slots = terms.limits.slots
        if slots is not None and len(self.holders) + len(self.waiters) > slots + max_waiters:
            return True
        return self.queued >= max_waiters > 0 and terms.priority >= next(iter(self.waiters)).terms.priority
