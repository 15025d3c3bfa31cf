import asyncio
import contextlib
from urllib.parse import parse_qs

from tests.support.waiting import eventually


class App:
    """Echoes the body. On /stream and /slow, it waits for `go_on` after and before its first bytes."""

    def __init__(self):
        self.go_on = asyncio.Event()
        self.holds = []

    async def __call__(self, scope, receive, send):
        self.holds.append(scope.get("state", {}).get("hold"))
        if scope["type"] == "websocket":
            await self._echo_messages(receive, send)
            return
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        if scope["path"] == "/slow":
            await self.go_on.wait()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"x-app", b"yes")]})
        if scope["path"] == "/stream":
            await send({"type": "http.response.body", "body": b"first ", "more_body": True})
            await self.go_on.wait()
        await send({"type": "http.response.body", "body": body})

    async def _echo_messages(self, receive, send):
        assert (await receive())["type"] == "websocket.connect"
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": message["text"]})


def parameter(scope, name, default=None):
    return parse_qs(scope["query_string"].decode()).get(name, [default])[0]


def tenant(scope):
    return parameter(scope, "tenant", "acme")


@contextlib.asynccontextmanager
async def raw_request(client, request):
    """Send these bytes, and hang up when the block ends."""
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    try:
        writer.write(request)
        yield reader, writer
    finally:
        writer.close()
        await writer.wait_closed()


async def until_waiting(primitive, count):
    async def is_so():
        return (await primitive.status("acme")).waiting == count

    await eventually(is_so)


class Connection:
    def __init__(self, kind="http"):
        self.scope = {"type": kind, "path": "/", "query_string": b"", "headers": []}
        self.inbox = asyncio.Queue()
        self.sent = []

    async def to(self, app):
        await app(self.scope, self.inbox.get, self._send)
        return self.sent

    def upload(self, body=b"", more=False):
        self.inbox.put_nowait({"type": "http.request", "body": body, "more_body": more})
        return self

    async def _send(self, message):
        self.sent.append(message)
