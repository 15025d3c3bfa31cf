"""The backend that crosses processes. It needs the extra "redis"."""

from keyedlock._api.errors import needs_extra

with needs_extra("redis", "redis"):
    from keyedlock.redis._backend import RedisBackend

__all__ = ["RedisBackend"]
