"""The backend on PostgreSQL. It needs the extra "postgres"."""

from keyedlock._api.errors import needs_extra

with needs_extra("postgres", "psycopg"):
    from keyedlock.postgres._backend import PostgresBackend

__all__ = ["PostgresBackend"]
