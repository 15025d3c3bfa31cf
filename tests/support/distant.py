"""A backend that answers late, as one across a network does."""

import asyncio
from collections import deque

from keyedlock import BackendUnavailable, MemoryBackend


class DistantBackend:
    """Delivers every call to a `MemoryBackend`, in order, `delay` seconds later."""

    def __init__(self, delay):
        self._memory = MemoryBackend()
        self._delay = delay
        self._in_transit = deque()

    def keyspace(self, name, on_reaped):
        return _DistantKeyspace(self._memory.keyspace(name, on_reaped), self._send)

    def take_away(self, key, name="far"):
        """Have the one request for `key` lose its hold, as when an operator releases it."""
        engine = self._memory.keyspace(name, None)
        ticket = engine.keys[key]
        ticket.lose("it was taken away")
        engine.leave(ticket)

    def _send(self, call, *args):
        loop = asyncio.get_running_loop()
        arrived = loop.create_future()
        self._in_transit.append((call, args, arrived))
        loop.call_later(self._delay, self._deliver)
        return arrived

    def _deliver(self):
        call, args, arrived = self._in_transit.popleft()
        call(*args)
        if not arrived.done():
            arrived.set_result(None)


class _DistantKeyspace:
    def __init__(self, near, send):
        self._near, self._send = near, send
        self.rank, self.retry_after = near.rank, near.retry_after

    def enter(self, ticket):
        self._send(self._near.enter, ticket)

    def leave(self, ticket):
        return self._send(self._near.leave, ticket)

    def job_ids(self):
        return _DistantKeyspace(self._near.job_ids(), self._send)

    async def flush(self):
        await self._send(lambda: None)

    def __getattr__(self, method):
        near = getattr(self._near, method)

        async def ask(*args):
            await self.flush()
            return await near(*args)

        return ask


class DistantWithLimits(DistantBackend):
    """Also serves live limits, `usage` and `AcquireTimeout.rate`."""

    def keyspace(self, name, on_reaped):
        return _KeyspaceWithLimits(self._memory.keyspace(name, on_reaped), self._send)


class _KeyspaceWithLimits(_DistantKeyspace):
    def obstacle(self, ticket):
        return self._near.obstacle(ticket)


class DownBackend:
    """A backend that can never be reached."""

    def keyspace(self, name, on_reaped):
        return _DownKeyspace(MemoryBackend().keyspace(name, on_reaped), lambda call, *args: None)


class _DownKeyspace(_DistantKeyspace):
    def enter(self, ticket):
        ticket.fail(BackendUnavailable("it is down"))

    async def flush(self):
        pass

    async def status(self, key):
        raise BackendUnavailable("it is down")
