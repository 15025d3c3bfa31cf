"""One key's waiters, in the order in which they will be admitted."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator

from keyedlock._api.protocols import Ticket


class Waiters:
    """Lowest priority first, and arrival order among equals. O(1) until priorities differ, then O(log n)."""

    __slots__ = ("_levels", "_priorities", "head")

    def __init__(self) -> None:
        # A plain dict would do for a level's order, but finding its first item slows as items are deleted.
        self._levels: dict[float, OrderedDict[Ticket, None]] = {}
        self._priorities: list[float] = []  # A heap of those in `_levels`, and some that have emptied.
        self.head: Ticket | None = None

    def __len__(self) -> int:
        return sum(map(len, self._levels.values()))

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for priority in sorted(self._levels) for ticket in self._levels[priority])

    def add(self, ticket: Ticket) -> None:
        priority = ticket.terms.priority
        level = self._levels.get(priority)
        if level is None:
            level = self._levels[priority] = OrderedDict()
            heapq.heappush(self._priorities, priority)
            if self.head is None or priority < self.head.terms.priority:
                self.head = ticket
        level[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        priority = ticket.terms.priority
        level = self._levels.get(priority)
        if level is None or level.pop(ticket, True):
            return
        if not level:
            del self._levels[priority]
            if len(self._priorities) > 2 * len(self._levels):
                self._priorities = sorted(self._levels.keys() & self._priorities)
            if not self._levels:
                self.head = None
                return
            while (level := self._levels.get(self._priorities[0])) is None:
                heapq.heappop(self._priorities)
        if ticket is self.head:
            self.head = next(iter(level))
