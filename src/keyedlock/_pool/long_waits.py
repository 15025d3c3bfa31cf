"""The warning for a job that waits for its own pool through other tasks, where no deadlock is proven."""

from keyedlock._kernel.awaits import Awaited, suspension_of
from keyedlock._kernel.long_waits import SUSPECT_WAIT
from keyedlock._loop.timers import Alarm
from keyedlock._pool.job import PoolJob
from keyedlock._pool.scheduler import Scheduler

_MESSAGE = (
    "%s: a job has waited over %g seconds for work that has not started in its own pool. It keeps its key "
    "and its worker meanwhile, so this may be a deadlock. Wait for that work outside the job."
)


class LongPoolWaits:
    """Looks at what the running jobs await, once one of them has handed in work."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._alarm = Alarm(scheduler.loop, self._check)
        self._last_awaited: dict[int, set[int]] = {}  # By the job's number, so that nothing is kept alive.
        self._warned_of: set[int] = set()

    def watch(self) -> None:
        self._alarm.ring_by(self._scheduler.loop.time() + SUSPECT_WAIT)

    def _check(self) -> None:
        scheduler = self._scheduler
        running = {job.number: job for job in scheduler.running_jobs()}
        self._warned_of &= running.keys()
        before, self._last_awaited = self._last_awaited, {}
        for number in running.keys() - self._warned_of:
            awaited = self._last_awaited[number] = self._awaited_if_stalled(running[number])
            if awaited and awaited == before.get(number):
                self._warned_of.add(number)
                about = scheduler.subject.about(running[number].key)
                scheduler.log.warn("long waits inside a job", _MESSAGE, about, SUSPECT_WAIT)
        if self._last_awaited:
            self.watch()

    def _awaited_if_stalled(self, job: PoolJob) -> set[int]:
        """Return the ids of all that `job` awaits, if that comes down to work that has not started."""
        assert job.task is not None
        pending: list[Awaited] = [job.task]
        seen = {id(job.task)}
        for work in pending:
            if work is self._scheduler or self._scheduler.is_wait_for_room(work):
                continue
            if not (needs := suspension_of(work).on):
                return set()
            pending += (each for each in needs if id(each) not in seen)
            seen.update(map(id, needs))
        return seen
