"""A small TCP server on the test's own loop, which leaves nothing open."""

import asyncio
import contextlib
import socket

from tests.support.redis_servers import HOST
from tests.support.remote import soon


@contextlib.asynccontextmanager
async def serving(handler):
    """Yield a port whose connections each run `handler(reader, writer)`. The exit waits for them all.

    `asyncio.start_server` takes several turns of the loop to start a handler, and leaks the socket if
    it is closed meanwhile. A client that keeps reconnecting hits that now and then.
    """
    loop = asyncio.get_running_loop()
    handlers = []

    async def handle(connection):
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer):
            await handler(reader, writer)

    def accept():
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            handlers.append(loop.create_task(handle(listener.accept()[0])))

    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        loop.add_reader(listener, accept)
        try:
            yield listener.getsockname()[1]
        finally:
            loop.remove_reader(listener)
    await soon(asyncio.gather(*handlers))
