"""The assigned partitions, and how many more records each may take."""

from typing import NamedTuple

from keyedlock.kafka._clients.protocol import PartitionName
from keyedlock.kafka._partition import Partition


class Capacity(NamedTuple):
    """The partitions that may be fetched from, and how much each of them can take at least.

    A record fits as long as any bytes are left, however large it is.
    """

    names: set[PartitionName]
    records: int
    bytes: int


class Assignment(dict[PartitionName, Partition]):
    """The assigned partitions, which share `max_pending` and `max_pending_bytes`."""

    def __init__(self, max_pending: int, max_pending_bytes: int) -> None:
        super().__init__()
        self._max_pending = max_pending
        self._max_pending_bytes = max_pending_bytes

    def allocate_capacity(self) -> Capacity:
        """Return what the next fetch may bring. A partition that can take nothing gets a `pause_reason`."""
        if not self:
            return Capacity(set(), 1, 1)
        partitions, names, counts, sizes = self.values(), set(), list[int](), []
        free_records = _share(self._max_pending, [len(each.jobs) for each in partitions])
        free_bytes = _share(self._max_pending_bytes, [each.pending_bytes for each in partitions])
        for partition, records, size in zip(partitions, free_records, free_bytes, strict=True):
            if partition.is_stopping:
                continue
            if records <= 0:
                partition.pause_reason = "max_pending"
            elif size <= 0:
                partition.pause_reason = "max_pending_bytes"
            elif metadata_capacity := partition.commit_state.capacity(partition.share_of_other_keys):
                partition.pause_reason = None
                names.add(partition.name)
                counts += records, metadata_capacity
                sizes.append(size)
            else:
                partition.pause_reason = "metadata"
        return Capacity(names, min(counts, default=1), min(sizes, default=1))


def _share(limit: int, used: list[int]) -> list[int]:
    """Return how much more of `limit` each user could have.

    Half is reserved in equal parts, so that one stuck partition cannot starve the others. The rest goes to
    whichever needs it. A reserve holds even if the others have gone over theirs, as they may have filled
    `limit` before this partition was assigned.
    """
    reserved = (limit // len(used) + 1) // 2
    shared = max(0, limit - sum(max(each, reserved) for each in used))
    return [shared + max(0, reserved - each) for each in used]
