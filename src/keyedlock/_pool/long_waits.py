"""The warning for work that stands still in a pool's queues."""

from collections.abc import Hashable

from keyedlock._kernel.long_waits import LONG_WAIT
from keyedlock._kernel.waits import whereabouts
from keyedlock._pool.scheduler import LOOK_EVERY, Scheduler


class LongPoolWaits:
    """Warns once of each job that has long kept others from its key, and of a pool in which no job ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._looks: dict[Hashable, int] = {}  # How many in a row have found each obstacle.

    def look(self) -> None:
        scheduler = self._scheduler
        obstacles = {("its key", job.number): [job] for job in scheduler.keeping_keys()}
        if working := scheduler.keeping_capacity():
            obstacles["a worker, or for room", scheduler.ended_count] = working
        self._looks = {obstacle: self._looks.get(obstacle, 0) + 1 for obstacle in obstacles}
        for obstacle, jobs in obstacles.items():
            if self._looks[obstacle] == LONG_WAIT // LOOK_EVERY + 1:
                message = "%s: work has waited over %g seconds for %s. It is held up by %s."
                names = whereabouts([job.task for job in jobs])
                scheduler.log.warn(
                    "long waits", message, scheduler.subject.label, LONG_WAIT, obstacle[0], names
                )
