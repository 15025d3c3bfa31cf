"""Which records of a partition are finished, and the commit that says so."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from keyedlock.kafka import _metadata
from keyedlock.kafka._clients.protocol import Commit, PartitionName
from keyedlock.kafka._metadata import Anchor, Progress

# A record costs one bit, or a sixth of a base64 character. The rest allows for imperfect compression.
_CHARACTERS_PER_RECORD = 0.2
_HEADER_CHARACTERS = 50
_MEASURE_BACKOFF_FACTOR = 20  # The pause after measuring the metadata, in multiples of the time taken.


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
        # Maps each unfinished offset to the start of the gap before it. Counting gaps as finished would put
        # a range between any two records of a compacted or transactional log, and fill the metadata.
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
        """Forget the offsets from `position` on. The log was truncated there, so they will be reused."""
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

    def count_unfinished(self, end: int | None) -> int | None:
        """Count the unfinished records up to `end`, assuming a record at every offset not yet fetched."""
        position = self.position
        if position is None or end is None:
            return None
        skipped = sum(
            len(range(max(position, each.start), each.stop)) for each in self._finished_ahead.copy()
        )
        return len(self._unfinished) + max(0, end - position - skipped)


class CommitState:
    """Turns a partition's offsets into commits, and knows when their metadata is about to overflow.

    Attributes:
        committed: The last commit that the broker is known to have.
        unverified: That commit's decoded metadata, until its anchor has been checked against the log.
        is_complete: Whether every finished range fitted in the latest result of `next_commit`.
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
        """Adopt the unverified ranges and return `True` if `found` is their anchor. Otherwise drop them."""
        progress, self.unverified = self.unverified, None
        if progress is None or found != progress.anchor:
            return False
        self.offsets, self._anchor = OffsetTracker(progress.offset, progress.finished), found
        self._capacity = 0
        return True

    def limit_to(self, length: int) -> None:
        """Limit the metadata to `length` characters, for a broker that accepts less than the default."""
        self._limit, self._capacity = length, 0

    def note_fetch(self, count: int, newest: Anchor) -> None:
        self._capacity -= count
        if self._anchor is None or newest.offset >= self._anchor.offset:
            self._anchor = newest

    def rewind_to(self, position: int) -> None:
        self.offsets.rewind_to(position)
        self._anchor = None

    def reset(self, position: int) -> None:
        """Forget everything, as the topic was recreated and the broker has deleted its commit."""
        self.offsets = OffsetTracker(position)
        self.committed = self.unverified = self._anchor = None
        self._capacity = 0

    def next_commit(self) -> Commit | None:
        """Return what could be committed now, or `None` while the position is unknown or unverified."""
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
            return self._anchor.offset + 1 - position  # The previous owner reserved space for these.
        if self._capacity <= 0 and (began := time.monotonic()) >= self._measure_after:
            spare = 0.97 * self._limit - self._worst_case_length(share_of_other_keys)
            # Always allow a lone record: it needs no metadata, so it works whatever the limit is.
            self._capacity = max(int(spare / _CHARACTERS_PER_RECORD), 0 if self.offsets else 1)
            # Measuring is linear in the unfinished records, so back off when it gains little capacity.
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
        # Adjacent unfinished records cost nothing now, but up to a bit each if they finish out of order.
        # One key's records finish in order, so they cost less if one key has most of them. If the other keys
        # have a share p, the entropy per record is at most 2 * sqrt(p).
        bits_each = min(1, 2 * math.sqrt(share_of_other_keys()))
        return length + adjacent * bits_each * _CHARACTERS_PER_RECORD
