"""One key's waiters, in the order in which they will be admitted."""

from collections import OrderedDict
from collections.abc import Iterator, MutableMapping

from keyedlock._core.protocols import Ticket


class Waiters:
    """Lowest priority first, and arrival order among equals. O(1) until priorities differ, then O(log n)."""

    __slots__ = ("_levels", "head")

    def __init__(self) -> None:
        # A plain dict would do for the order, but finding its first item slows as items are deleted.
        self._levels: MutableMapping[float, OrderedDict[Ticket, None]] = {}
        self.head: Ticket | None = None

    def __len__(self) -> int:
        return sum(map(len, self._levels.values()))

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for level in self._levels.values() for ticket in level)

    def add(self, ticket: Ticket) -> None:
        priority = ticket.terms.priority
        level = self._levels.get(priority)
        if level is None:
            if self._levels and type(self._levels) is dict:
                from sortedcontainers import SortedDict  # Here, as it is a tenth of `import keyedlock`.

                self._levels = SortedDict(self._levels)
            level = self._levels[priority] = OrderedDict()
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
            if not self._levels:
                self.head = None
                return
            level = self._levels[next(iter(self._levels))]
        if ticket is self.head:
            self.head = next(iter(level))
