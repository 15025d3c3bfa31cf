"""Per-key locks, slots and rates for asyncio."""

import importlib as _importlib
import typing as _typing

from keyedlock import _core  # noqa: F401 (It names the errors' modules.)
from keyedlock._api.checks import Duration
from keyedlock._api.errors import (
    AcquireTimeout,
    BackendError,
    BackendUnavailable,
    Closed,
    Deadlock,
    Duplicate,
    ExecutionCancelled,
    HoldLost,
    KeyedLockError,
    NeverFits,
    QueueFull,
)
from keyedlock._api.events import Event
from keyedlock._api.hold import Hold
from keyedlock._api.keys import GLOBAL, Global
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Bucket, Quota, Rate, Reservoir, Window
from keyedlock._api.retry import Retry
from keyedlock._api.status import Holder, Status
from keyedlock._api.terms import Options
from keyedlock._api.usage import RateUsage, Usage
from keyedlock._jobs.executions import Execution
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.read_write import ReadWriteLock
from keyedlock._primitives.semaphore import Semaphore
from keyedlock._urls import backend_from_url

if _typing.TYPE_CHECKING:
    from keyedlock._pool import BatchFailed, Done, Failed, KeyedPool, Skipped
    from keyedlock._unique import Claim, Reaper, Running, Sweep, UniqueJobs
else:
    # These would double the time of `import keyedlock`, so they load when first named.
    _LAZY = {
        **dict.fromkeys(["BatchFailed", "Done", "Failed", "KeyedPool", "Skipped"], "keyedlock._pool"),
        **dict.fromkeys(["Claim", "Reaper", "Running", "Sweep", "UniqueJobs"], "keyedlock._unique"),
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'keyedlock' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = [
    "GLOBAL",
    "AcquireTimeout",
    "Backend",
    "BackendError",
    "BackendUnavailable",
    "BatchFailed",
    "Bucket",
    "Claim",
    "Closed",
    "Deadlock",
    "Done",
    "Duplicate",
    "Duration",
    "Event",
    "Execution",
    "ExecutionCancelled",
    "Failed",
    "Global",
    "Hold",
    "HoldLost",
    "Holder",
    "KeyedLock",
    "KeyedLockError",
    "KeyedPool",
    "Limiter",
    "MemoryBackend",
    "NeverFits",
    "Options",
    "QueueFull",
    "Quota",
    "Rate",
    "RateUsage",
    "ReadWriteLock",
    "Reaper",
    "Reservoir",
    "Retry",
    "Running",
    "Semaphore",
    "Skipped",
    "Status",
    "Sweep",
    "UniqueJobs",
    "Usage",
    "Window",
    "backend_from_url",
]
