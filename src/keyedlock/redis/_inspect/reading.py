"""The inspector's way to Redis."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from keyedlock._remote.courier import BACKEND_CLOSED
from keyedlock._remote.link import Link
from keyedlock._remote.timing import Timing
from keyedlock.redis._connection.calls import SingleCalls
from keyedlock.redis._driver import RedisDriver

# Seconds. Someone is waiting at a terminal.
PATIENCE = 4


class Reading(SingleCalls):
    """The inspector's script calls under one prefix."""

    def __init__(self, link: Link, prefix: str) -> None:
        self.get_link = lambda: link
        self.prefix = prefix
        super().__init__(self.get_link)


@contextlib.asynccontextmanager
async def open_link(url: str, prefix: str, *, is_read_only: bool) -> AsyncIterator[Link]:
    """Yield a link to the server at `url`, or to its whole cluster. A failure to connect is final.

    If it `is_read_only`, Redis itself refuses any write, so a replica or a user who may only read will do.
    """
    loop, timing = asyncio.get_running_loop(), Timing(lease=15, unavailable_after=PATIENCE)
    driver = RedisDriver(loop, url, prefix, timing, is_read_only=is_read_only)
    link = Link(driver, loop, driver, timing, lambda key, holder: None)
    try:
        server = driver.wire.server
        try:
            (await server.connect(None, PATIENCE)).retire()
        except Exception as error:
            raise server.translate(error) from None
        yield link
    finally:
        await link.aclose(BACKEND_CLOSED)
