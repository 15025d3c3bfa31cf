"""Worker processes that start or end without telling Python.

uWSGI forks without taking the GIL or resetting it. A worker hangs for good if another thread just then
had the GIL or was waiting for it. So until there are workers, each call leaves the loop's thread asleep.

A worker that `multiprocessing` forked ends with `os._exit`, which would drop the releases not yet sent.
"""

import asyncio
import functools
import sys
import time

from keyedlock._kernel.request import LoopState
from keyedlock._loop import overrides
from keyedlock.blocking._portal import Portal
from keyedlock.blocking._wakeups import ThreadWakeup

_TIME_TO_FLUSH = 1.0
_TIME_TO_FALL_ASLEEP = 0.005


def uwsgi_may_fork() -> bool:
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == 0


def rest(portal: Portal) -> None:
    """Leave the loop's thread asleep, unless it has a hold to renew."""
    _flush(portal, then_sleep=True)
    time.sleep(_TIME_TO_FALL_ASLEEP)


@functools.cache
def flush_when_the_worker_ends(portal: Portal) -> None:
    if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _flush, [portal], exitpriority=0)


def _flush(portal: Portal, then_sleep: bool = False) -> None:
    flushed = ThreadWakeup()

    async def flush() -> None:
        found = (dependent.peek() for dependent in overrides.all_dependents())
        states = [state for state in found if isinstance(state, LoopState) and state.loop is portal.loop]
        await asyncio.gather(*(state.keyspace.flush() for state in states))
        flushed.set()
        if then_sleep and not any(state.queues for state in states):
            portal.sleep_until_posted()

    if portal.is_open:
        portal.post(lambda: portal.spawn(flush()))
        flushed.wait(_TIME_TO_FLUSH)
