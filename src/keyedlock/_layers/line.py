"""A set that knows its first member, though members may leave and come back to the same place."""

import heapq
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Order: TypeAlias = tuple[float, int]  # A priority, and the number of an arrival.


class Line(dict[T, Order]):
    """Read it as a dict from each member to its order. Change it only with `add` and `discard`."""

    __slots__ = ("_by_order", "_heap")

    def __init__(self) -> None:
        self._by_order: dict[Order, T] = {}
        self._heap: list[Order] = []  # Those of the members, and of some that have left.

    def add(self, member: T, order: Order) -> None:
        self[member] = order
        self._by_order[order] = member
        heapq.heappush(self._heap, order)

    def discard(self, member: T) -> None:
        if (order := self.pop(member, None)) is not None:
            del self._by_order[order]
            if len(self._heap) > 2 * len(self) + 8:
                self._heap = sorted(self._by_order)

    def first(self) -> T:
        while self._heap[0] not in self._by_order:
            heapq.heappop(self._heap)
        return self._by_order[self._heap[0]]
