"""How far a partition of a log can be committed when its records finish in any order."""

from collections import deque


class OffsetTracker:
    """Follows a partition's records from the oldest unfinished one on.

    Records are known by their place in the order of arrival, as offsets have gaps, and even go back after a
    log is truncated.

    Attributes:
        safe_offset: What may be committed: every record before it is finished. `None` until one is known.
    """

    def __init__(self) -> None:
        self.safe_offset: int | None = None
        self._offsets: deque[int] = deque()
        self._first_place = 0
        self._finished: set[int] = set()

    def __len__(self) -> int:
        """Count the unfinished records, and the finished ones that cannot be committed yet."""
        return len(self._offsets)

    def add(self, offset: int) -> int:
        """Note a record's arrival, and return its place."""
        if not self._offsets:
            self.safe_offset = offset
        self._offsets.append(offset)
        return self._first_place + len(self._offsets) - 1

    def finish(self, place: int) -> None:
        self._finished.add(place)
        while self._first_place in self._finished:
            self._finished.remove(self._first_place)
            self._first_place += 1
            offset = self._offsets.popleft()
            self.safe_offset = self._offsets[0] if self._offsets else offset + 1

    def skip_to(self, position: int) -> None:
        """Move past a gap at the end, such as a transaction's marker. Every record before it was added."""
        if not self._offsets:
            self.safe_offset = position
