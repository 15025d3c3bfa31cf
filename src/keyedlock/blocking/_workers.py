"""Worker processes that start or end without telling Python.

uWSGI forks without taking the GIL or resetting it. A worker hangs for good if another thread just then
had the GIL or was waiting for it. So until there are workers, each call leaves the loop's thread asleep.

A worker that `multiprocessing` forked ends with `os._exit`, which would drop the releases not yet sent.
"""

import asyncio
import functools
import sys
import time
import weakref
from typing import Any

from keyedlock._kernel.factory import RequestFactory
from keyedlock.blocking._portal import Portal
from keyedlock.blocking._wakeups import ThreadWakeup

_TIME_TO_FLUSH = 1.0
_TIME_TO_FALL_ASLEEP = 0.005

# Not a WeakSet, which cannot be copied while another thread adds to it.
hosted_factories: weakref.WeakValueDictionary[int, RequestFactory[Any]] = weakref.WeakValueDictionary()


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
        factories = [factory for ref in hosted_factories.valuerefs() if (factory := ref()) is not None]
        await asyncio.gather(
            *(state.keyspace.flush() for factory in factories if (state := factory.states.peek()))
        )
        flushed.set()
        if then_sleep and not any(factory.active_keys() for factory in factories):
            portal.sleep_until_posted()

    if portal.is_open:
        portal.post(lambda: portal.spawn(flush()))
        flushed.wait(_TIME_TO_FLUSH)
