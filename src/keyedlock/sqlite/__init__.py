"""The backend for the processes of one machine. It needs only the standard library."""

from keyedlock.sqlite._backend import SQLiteBackend

__all__ = ["SQLiteBackend"]
