"""Locks that last until the commit, and limits for views, on the project's own database."""

from keyedlock._api.errors import needs_extra

with needs_extra("django", "django", "asgiref"):
    from keyedlock.django._backend import database_backend
    from keyedlock.django._primitives import KeyedLock, Limiter, ReadWriteLock, Semaphore, UniqueJobs
    from keyedlock.django._views import limit

__all__ = ["KeyedLock", "Limiter", "ReadWriteLock", "Semaphore", "UniqueJobs", "database_backend", "limit"]
