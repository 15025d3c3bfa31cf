"""KeyedLock, Semaphore and Limiter: options in, tickets out."""
