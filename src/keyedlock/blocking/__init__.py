"""The primitives for threads and sync code. They share keys with async code through Redis."""

from keyedlock.blocking._hold import Hold
from keyedlock.blocking._limiter import Limiter
from keyedlock.blocking._lock import KeyedLock
from keyedlock.blocking._semaphore import Semaphore
from keyedlock.blocking._unique import UniqueJobs

__all__ = ["Hold", "KeyedLock", "Limiter", "Semaphore", "UniqueJobs"]
