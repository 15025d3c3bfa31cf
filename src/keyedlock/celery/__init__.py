"""Unique jobs on Celery."""

from keyedlock._api.errors import needs_extra

with needs_extra("celery", "celery", "kombu"):
    from keyedlock.celery._task import UniqueTask

__all__ = ["UniqueTask"]
