"""Ordered work: one job per key at a time, many keys at once."""

from keyedlock._pool.outcomes import BatchFailed, Done, Failed, Skipped
from keyedlock._pool.pool import KeyedPool

__all__ = ["BatchFailed", "Done", "Failed", "KeyedPool", "Skipped"]
