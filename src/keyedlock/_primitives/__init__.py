"""The public classes KeyedLock, ReadWriteLock, Semaphore and Limiter."""
