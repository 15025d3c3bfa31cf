"""A route to the broker that a test can break for one member, while the others keep theirs."""

import asyncio
import contextlib

from tests.support.proxy import Proxy
from tests.support.serving import serving

HOST = "127.0.0.1"


@contextlib.asynccontextmanager
async def proxy_to(bootstrap):
    """Yield a `Proxy`, and the address that makes a client send everything through it.

    A client connects to the address that the broker advertises, so that is rewritten in every reply.
    """
    broker_port = int(bootstrap.rpartition(":")[2])

    async def forward(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                size = await reader.readexactly(4)
                message = await reader.readexactly(int.from_bytes(size))
                writer.write(size + message.replace(_encoded(broker_port), _encoded(proxy.port)))

    async def serve(from_client, to_client):
        from_broker, to_broker = await asyncio.open_connection(HOST, broker_port)
        await asyncio.gather(forward(from_client, to_broker), forward(from_broker, to_client))

    async with serving(serve) as rewriter_port:
        with Proxy(rewriter_port) as proxy:
            yield proxy, f"{HOST}:{proxy.port}"


def _encoded(port):
    return HOST.encode() + port.to_bytes(4)
