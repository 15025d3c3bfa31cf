"""Which records of a partition are finished, and the commit that says so."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from keyedlock.kafka import _metadata
from keyedlock.kafka._clients.protocol import Commit, PartitionName
from keyedlock.kafka._metadata import Anchor, Progress

# One bit says whether a record is finished. This allows for base64, and for compression that is not perfect.
_CHARACTERS_PER_RECORD = 0.2
_HEADER_CHARACTERS = 50
_MEASURE_BACKOFF_FACTOR = 20  # As a multiple of the time that it took.


class OffsetTracker:
    """Keeps only the unfinished records, so its size does not depend on how many have passed them.

    Args:
        start: The offset that reading starts from, if it is known.
        finished: The ranges past `start` that an earlier owner has finished, in rising order.

    Attributes:
        position: Every record before this offset has been added.
    """

    def __init__(self, start: int | None = None, finished: Iterable[range] = ()) -> None:
        self.position = start
        self._finished_ahead = deque(finished)
        # Each unfinished offset, and where the gap before it begins. A gap counts as part of the record after
        # it, or a compacted or transactional log would have a finished range between any two records.
        self._unfinished: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._unfinished)

    @property
    def safe_offset(self) -> int | None:
        """What may be committed: every record before it is finished."""
        return next(iter(self._unfinished), self.next_to_fetch)

    @property
    def next_to_fetch(self) -> int | None:
        """The first offset from `position` on that is not known to be finished."""
        ahead = self._finished_ahead
        if ahead and self.position is not None and self.position in ahead[0]:
            return ahead[0].stop
        return self.position

    def add(self, offset: int) -> bool:
        """Note the record at `offset`, which is not before `position`. Return whether it is unfinished."""
        gap_start = offset if self.position is None else self.position
        self.position = offset + 1
        ahead = self._finished_ahead
        while ahead and ahead[0].stop <= offset:
            ahead.popleft()
        if ahead and ahead[0].start <= offset:
            return False
        self._unfinished[offset] = gap_start
        return True

    def finish(self, offset: int) -> None:
        del self._unfinished[offset]

    def skip_to(self, position: int) -> None:
        """Move forward past offsets that have no record, or only finished ones."""
        self.position = position

    def rewind_to(self, position: int) -> None:
        """Forget all from `position` on: the log was cut there, and those offsets are for new records."""
        self.position = position
        self._finished_ahead.clear()
        self._unfinished = {offset: start for offset, start in self._unfinished.items() if offset < position}

    def finished_ranges(self, stop: int) -> list[range]:
        """Return the finished offsets from `safe_offset` up to `stop`, in ranges that do not touch."""
        start = self.safe_offset
        if start is None or self.position is None:
            return []
        ranges = []
        for offset, gap_start in self._unfinished.items():
            if gap_start > start:
                ranges.append(range(start, gap_start))
            start = offset + 1
        end = self.position
        for ahead in self._finished_ahead:
            if ahead.start > end:
                ranges.append(range(start, end))
                start = ahead.start
            end = max(end, ahead.stop)
        ranges.append(range(start, end))
        return [range(each.start, min(each.stop, stop)) for each in ranges if each and each.start < stop]

    def count_unfinished(self, end: int) -> int:
        """Count the unfinished records in a log that ends at `end`, taking each offset not read for one."""
        position = end if self.position is None else self.position
        skipped = sum(
            len(range(max(position, each.start), each.stop)) for each in self._finished_ahead.copy()
        )
        return len(self._unfinished) + max(0, end - position - skipped)


class CommitState:
    """Turns a partition's offsets into commits, and knows when their metadata is about to overflow.

    Attributes:
        committed: The last commit that the broker is known to have.
        unverified: What that commit's metadata claims, until the log is seen to have its anchor.
        is_complete: Whether the latest commit that was made up had room for all that is finished.
    """

    def __init__(self, name: PartitionName, committed: Commit | None, unverified: Progress | None) -> None:
        self.committed = committed
        self.unverified = unverified
        self.offsets = OffsetTracker(None if committed is None else committed.offset)
        self.is_complete = True
        self._name = name
        self._limit = _metadata.MAX_LENGTH
        self._anchor: Anchor | None = None
        self._capacity = 0
        self._measure_after = 0.0

    def verify(self, found: Anchor | None) -> bool:
        """Take the claim over if `found` is its anchor, and drop it otherwise. Return which."""
        progress, self.unverified = self.unverified, None
        if progress is None or found != progress.anchor:
            return False
        self.offsets, self._anchor = OffsetTracker(progress.offset, progress.finished), found
        self._capacity = 0
        return True

    def limit_to(self, length: int) -> None:
        """Keep the metadata this short, as the broker takes no more."""
        self._limit, self._capacity = length, 0

    def note_fetch(self, count: int, newest: Anchor) -> None:
        self._capacity -= count
        if self._anchor is None or newest.offset >= self._anchor.offset:
            self._anchor = newest

    def rewind_to(self, position: int) -> None:
        self.offsets.rewind_to(position)
        self._anchor = None

    def reset(self, position: int) -> None:
        """Forget all: the log is another one, and the broker has dropped the old one's commit."""
        self.offsets = OffsetTracker(position)
        self.committed = self.unverified = self._anchor = None
        self._capacity = 0

    def next_commit(self) -> Commit | None:
        """Return what could be committed now, or `None` if we know no better than the last commit."""
        offset = self.offsets.safe_offset
        if offset is None or self.unverified is not None:
            return None
        progress = self._progress(offset)
        text, self.is_complete = (
            _metadata.encode(*self._name, progress, self._limit) if progress else ("", True)
        )
        return Commit(offset, text)

    def capacity(self, share_of_other_keys: Callable[[], float]) -> int:
        """Return how many more records the metadata has room for, in whatever order they finish.

        Args:
            share_of_other_keys: Gives the share of the unfinished records that are not the busiest key's.
        """
        position = self.offsets.position
        if self._anchor is not None and position is not None and position <= self._anchor.offset:
            return self._anchor.offset + 1 - position  # The owner before us has made room for these.
        if self._capacity <= 0 and (began := time.monotonic()) >= self._measure_after:
            spare = 0.97 * self._limit - self._worst_case_length(share_of_other_keys)
            # One record with nothing before it needs no metadata, so even a broker that takes none is served.
            self._capacity = max(int(spare / _CHARACTERS_PER_RECORD), 0 if self.offsets else 1)
            # Measuring takes time for each unfinished record, which is not worth it for a few more.
            if self._capacity < len(self.offsets) / 10:
                self._measure_after = began + _MEASURE_BACKOFF_FACTOR * (time.monotonic() - began)
        return max(0, self._capacity)

    def _progress(self, offset: int) -> Progress | None:
        if self._anchor is None or not (finished := self.offsets.finished_ranges(self._anchor.offset + 1)):
            return None
        return Progress(offset, finished, self._anchor)

    def _worst_case_length(self, share_of_other_keys: Callable[[], float]) -> float:
        """Return how long the metadata may get if no more is fetched."""
        offset = self.offsets.safe_offset
        if offset is None:
            return _HEADER_CHARACTERS
        length, adjacent = _HEADER_CHARACTERS, len(self.offsets)
        if progress := self._progress(offset):
            text, is_complete = _metadata.encode(*self._name, progress, self._limit)
            length = len(text) if is_complete else self._limit
            adjacent = max(0, adjacent - len(progress.finished))
        # Records that are queued side by side cost nothing now, and a bit each if they finish out of order.
        # One key's records finish in order, so it is less if most are one key's: the root bounds the entropy.
        bits_each = min(1, 2 * math.sqrt(share_of_other_keys()))
        return length + adjacent * bits_each * _CHARACTERS_PER_RECORD
