"""The inspector's way to Redis: it finds out whether a URL names a cluster, and can only read."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from redis.asyncio import RedisCluster
from redis.exceptions import NoScriptError

from keyedlock._core.cancellation import is_cancelling
from keyedlock._core.errors import BackendError
from keyedlock.redis._scripts import Script, with_flags
from keyedlock.redis._server import Client, Server

# Seconds. Someone is waiting at a terminal.
PATIENCE = 4


@contextlib.asynccontextmanager
async def open_client(url: str) -> AsyncIterator[Client]:
    """Yield a client of the server at `url`, or of its whole cluster. The first failure is final."""
    server = Server(url)
    client: Any = server.client
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.aclose)
        try:
            async with asyncio.timeout(PATIENCE):
                mode = await _mode_of(client)
                if mode == "cluster":
                    client = RedisCluster.from_url(url)
                    stack.push_async_callback(client.aclose)
                    await client.initialize()
        except Exception as error:
            raise server.translate(error) from None
        if mode == "sentinel":
            raise BackendError(f"{server.address} is a Sentinel. Give the URL of its master")
        yield client


async def _mode_of(client: Any) -> str:
    # Unlike INFO, HELLO needs no ACL right.
    reply = await client.execute_command("HELLO")
    fields = reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
    return str(fields.get("mode") or fields[b"mode"].decode())


class ReadOnlyServer(Server):
    """Has Redis itself refuse any write by a script, so a replica or a user who may only read will do."""

    async def run(
        self, script: Script, keys: Sequence[str], args: Sequence[str | bytes | int | float]
    ) -> Any:
        client: Any = self.client
        script = with_flags(script, "no-writes")
        options = {}
        if isinstance(client, RedisCluster):
            # Left to itself, redis-py would ask the server where the keys of each call are.
            await client.initialize()
            options["target_nodes"] = client.get_node_from_key(keys[0])
        try:
            reply = await client.execute_command("EVALSHA_RO", script.sha, len(keys), *keys, *args, **options)
        except NoScriptError:
            reply = await client.execute_command("EVAL_RO", script.source, len(keys), *keys, *args, **options)
        # redis-py sends under `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation.
        if is_cancelling(asyncio.current_task()):
            raise asyncio.CancelledError
        return reply
