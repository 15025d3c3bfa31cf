"""`PostgresBackend`, and the driver that it gives each `Link`."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from keyedlock._api.checks import Duration
from keyedlock._remote.client.backend import RemoteBackend
from keyedlock._remote.client.timing import Timing
from keyedlock._unique.store import ClaimStore
from keyedlock.postgres._claims import PostgresClaims
from keyedlock.postgres._connection.connection import read_address
from keyedlock.postgres._queues.codec import BatchRequestCodec
from keyedlock.postgres._queues.transaction import apply_batches
from keyedlock.postgres._schema import check_schema
from keyedlock.postgres._transport import PostgresTransport


class PostgresDriver:
    """See `Driver`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        url: str,
        listen_url: str | None,
        schema: str,
        timing: Timing,
        *,
        is_read_only: bool = False,
    ) -> None:
        address = read_address("url", url, is_read_only=is_read_only)
        listen_address = None if listen_url is None else read_address("listen_url", listen_url)
        self.transport = PostgresTransport(
            loop, address, listen_address, schema, timing, is_read_only=is_read_only
        )
        self._timing = timing

    def channel(self, link_id: str) -> str:
        return f"keyedlock:{link_id}"

    def batch_codec(self, shard: int, channel: str) -> BatchRequestCodec:
        return BatchRequestCodec(apply_batches, shard, channel, self._timing.lease)


class PostgresBackend(RemoteBackend):
    """Keeps the queues on PostgreSQL 14 or later, for every process that uses the same database and `schema`.

    It connects on first use, makes or updates its schema, and may be made at import time. Make one for the
    process and share it. It serves everything but `CommandQueue`.

    Args:
        url: A `postgresql://` URL, or libpq's `key=value` form. It may name several hosts, for a failover.
        schema: Where the tables are. Their names start with `keyedlock_`.
        lease: How long a dead process blocks the others, from 0.1 s to a day. It does not limit the work, as
            live holds renew themselves; but a process that stalls for two thirds of it may lose its holds.
        unavailable_after: How long a request rides out an outage before it gets `BackendUnavailable`.
        listen_url: A direct address of the server, if `url` is that of a pooler such as PgBouncer.
        confirm_release: Whether an exit waits for its release to be committed. If not, another process may
            find the key still held for that long. `aclose` waits in any case.
    """

    def __init__(
        self,
        url: str,
        /,
        *,
        schema: str = "keyedlock",
        lease: Duration = 15,
        unavailable_after: Duration = 10,
        listen_url: str | None = None,
        confirm_release: bool = True,
    ) -> None:
        read_address("url", url)
        if listen_url is not None:
            read_address("listen_url", listen_url)
        check_schema("PostgresBackend: schema", schema)
        super().__init__("PostgresBackend", lease, unavailable_after, confirm_release)
        self._url = url
        self._listen_url = listen_url
        self._schema = schema
        self._transports: WeakSet[PostgresTransport] = WeakSet()

    def __repr__(self) -> str:
        return f"<PostgresBackend schema={self._schema!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._pickled()

    def __keyedlock_claims__(self, name: str) -> ClaimStore:
        return PostgresClaims(self._links.get, name)

    def _new_driver(self, loop: asyncio.AbstractEventLoop) -> PostgresDriver:
        # Close the connections of dead loops now: PostgreSQL has too few to wait for the garbage collector.
        for transport in self._transports:
            transport.close_if_orphaned()
        driver = PostgresDriver(loop, self._url, self._listen_url, self._schema, self._timing)
        self._transports.add(driver.transport)
        return driver

    def _constructor(self) -> Callable[..., Any]:
        return functools.partial(PostgresBackend, self._url, schema=self._schema, listen_url=self._listen_url)
