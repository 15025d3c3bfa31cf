"""Counting the unfinished commands of every queue under a prefix."""

import functools
from typing import Any

from keyedlock.redis._backend import RedisBackend
from keyedlock.redis._calls import call
from keyedlock.redis._command_layout import QueueLayout, index_key, unescape
from keyedlock.redis._layout import SHARDS
from keyedlock.redis._scripts import load_script

_INDEX_PAGE = 1000


async def list_backlogs(backend: RedisBackend) -> dict[str, int]:
    """Return the number of unfinished commands in each queue under the backend's prefix, sorted by name.

    A queue is listed while it has any, and for the `retention` of the one that ended last.
    """
    link, prefix = backend._links.get(), backend._prefix
    client: Any = link.server.client
    about, script = "Listing the command queues", load_script("command_index")
    backlogs = {}
    for shard in range(SHARDS):
        offset = 0
        while offset % _INDEX_PAGE == 0:
            read = functools.partial(
                link.server.run, script, [index_key(prefix, shard)], [offset, _INDEX_PAGE]
            )
            page = await call(link, about, read)
            names = (page.decode("latin-1") if isinstance(page, bytes) else page).split()
            for name in filter(None, map(unescape, names)):
                count = functools.partial(client.scard, QueueLayout(prefix, name).pending)
                backlogs[name] = await call(link, about, count)
            offset += len(names) or 1
    return dict(sorted(backlogs.items()))
