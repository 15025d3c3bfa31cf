"""The assigned partitions, and how many more records each may take."""

from keyedlock.kafka._clients.protocol import PartitionName
from keyedlock.kafka._partition import Partition


class Assignment(dict[PartitionName, Partition]):
    """The assigned partitions, which share `max_pending`.

    Half of it is reserved in equal parts, so that one stuck partition cannot starve the others. The rest goes
    to whichever needs it.
    """

    def __init__(self, max_pending: int) -> None:
        super().__init__()
        self._max_pending = max_pending

    def allocate_capacity(self) -> dict[PartitionName, int]:
        """Return how many more records each partition could take if the others took none.

        A partition that can take none is left out, and gets a `pause_reason`.
        """
        if not self:
            return {}
        reserved = (self._max_pending // len(self) + 1) // 2
        sizes = [len(partition.jobs) for partition in self.values()]
        shared = max(0, self._max_pending - sum(max(size, reserved) for size in sizes))
        free = self._max_pending - sum(sizes)
        capacities = {}
        for partition, size in zip(self.values(), sizes, strict=True):
            capacity = min(free, shared + max(0, reserved - size))
            if partition.is_stopping:
                continue
            if capacity <= 0:
                partition.pause_reason = "max_pending"
            elif metadata_capacity := partition.commit_state.capacity(partition.share_of_other_keys):
                partition.pause_reason = None
                capacities[partition.name] = min(capacity, metadata_capacity)
            else:
                partition.pause_reason = "metadata"
        return capacities
