import asyncio

from keyedlock import MemoryBackend
from keyedlock.testing import override_backend
from tests.support.clock import now


class Log:
    """Jobs that note when they start and end."""

    def __init__(self):
        self.started = {}
        self.ended = {}

    async def work(self, name, seconds=1):
        self.started[name] = now()
        try:
            await asyncio.sleep(seconds)
        finally:
            self.ended[name] = now()
        return name

    async def stubborn(self, name, seconds=1):
        """Swallows a cancellation, and takes `seconds` more."""
        self.started[name] = now()
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            await asyncio.sleep(seconds)
        self.ended[name] = now()


def end_holds(backend):
    """Take away all that is held on `backend`."""
    with override_backend(backend, MemoryBackend()):
        pass


async def fail(error):
    raise error


async def echo(value):
    return value
