"""The primitives for threads and greenlets. They share keys with async code through Redis or PostgreSQL."""

from keyedlock.blocking._classes import KeyedLock, Limiter, ReadWriteLock, Semaphore
from keyedlock.blocking._closing import close
from keyedlock.blocking._commands import CommandQueue
from keyedlock.blocking._hold import Hold
from keyedlock.blocking._reaper import Reaper
from keyedlock.blocking._unique import UniqueJobs

__all__ = [
    "CommandQueue",
    "Hold",
    "KeyedLock",
    "Limiter",
    "ReadWriteLock",
    "Reaper",
    "Semaphore",
    "UniqueJobs",
    "close",
]
