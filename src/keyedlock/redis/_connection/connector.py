"""Opening connections with the user's settings, and keeping them authenticated."""

import asyncio
import contextlib
import contextvars
import socket
from typing import Any

from redis.asyncio import connection as redis_py
from redis.asyncio import sentinel as redis_py_sentinel
from redis.credentials import StreamingCredentialProvider

from keyedlock._api.events import logger
from keyedlock._remote.client.sockets import open_socket, open_tcp
from keyedlock._remote.client.timing import Timing
from keyedlock.redis._connection import resp
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.settings import Address, ConnectionSpec

_STANDARD_CLASSES = (
    redis_py.Connection,
    redis_py.SSLConnection,
    redis_py.UnixDomainSocketConnection,
    redis_py_sentinel.SentinelManagedConnection,
    redis_py_sentinel.SentinelManagedSSLConnection,
)
_LONGEST_TOKEN_DELAY = 5.0


class Credentials:
    """`rotates` says whether a provider replaces its token by itself, so that asking it again is cheap."""

    def __init__(self, spec: ConnectionSpec) -> None:
        self._provider = spec.options.get("credential_provider")
        self.rotates = isinstance(self._provider, StreamingCredentialProvider)
        self._accepted: bytes | None = None

    async def auth_command(self, template: Any, timeout: float) -> bytes | None:
        """Return the AUTH to send, if any. If a provider fails or outlasts `timeout`, reuse the last one."""
        if self._provider is None:
            parts: Any = [template.username, template.password] if template.username else [template.password]
        else:
            try:
                async with asyncio.timeout(None if self._accepted is None else timeout):
                    parts = await self._provider.get_credentials_async()
            except Exception as error:
                parts = f"the credential provider raised {type(error).__name__}"
            # Raise outside the `except`, so as not to chain an error whose message could quote a secret.
            if isinstance(parts, str):
                return self._last_accepted(parts)
        if not any(parts):
            return None
        return resp.command("AUTH", *(bytes(template.encoder.encode(part or "")) for part in parts))

    def check(self, command: bytes, reply: Any) -> None:
        """Take note of the reply to an AUTH, and raise if it is a refusal."""
        if not isinstance(reply, Exception):
            self._accepted = command
        elif self._provider is not None and self._accepted is not None:
            # The server and the provider may rotate tokens at different moments, so treat this as an outage.
            raise ConnectionError("the provider's credentials were not accepted")
        else:
            raise reply

    def _last_accepted(self, failure: str) -> bytes:
        if self._accepted is None:
            raise ConnectionError(failure)
        logger.warning("Trying the last credentials that Redis accepted, as %s.", failure)
        return self._accepted


class Connector:
    """Opens and tracks all the connections that share one `ConnectionSpec`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, spec: ConnectionSpec, timing: Timing) -> None:
        self._loop = loop
        self._spec = spec
        self._timing = timing
        self._credentials = Credentials(spec)
        # Each open connection, and the last AUTH that the server accepted on it.
        self._connections: dict[Connection, bytes | None] = {}
        self._refreshing: asyncio.Task[None] | None = None

    async def connect(
        self, address: Address | None, timeout: float, *also: bytes
    ) -> tuple[Connection, list[Any]]:
        """Return an authenticated connection, and the replies to `also`, which are pipelined with the login.

        An `address` of `None` means the one in the spec. `timeout` bounds each wait for the server, not the
        total.
        """
        connection = Connection(self._loop, timeout)
        self._connections[connection] = None
        connection.ended.add_done_callback(lambda _: self._connections.pop(connection))
        connection.watchdog.expect_reply()
        opening = self._loop.create_task(self._open(connection, address, also))
        connection.ended.add_done_callback(lambda _: opening.cancel())
        try:
            return connection, await opening
        except BaseException as error:
            failure, task = connection.failure, asyncio.current_task()
            connection.abort(ConnectionError("the connection could not be opened"))
            if isinstance(error, asyncio.CancelledError) and failure and task and not task.cancelling():
                raise failure from None
            raise

    def is_silent_for(self, seconds: float) -> bool:
        return any(connection.watchdog.is_silent_for(seconds) for connection in self._connections)

    async def aclose(self) -> None:
        pending: list[asyncio.Future[None]] = [connection.ended for connection in self._connections]
        for connection in list(self._connections):
            connection.abort(ConnectionError("the backend was closed"))
        if self._refreshing is not None:
            self._refreshing.cancel()
            pending.append(self._refreshing)
        if pending:
            await asyncio.wait(pending)

    async def _open(
        self, connection: Connection, address: Address | None, also: tuple[bytes, ...]
    ) -> list[Any]:
        spec = self._spec
        if spec.connection_class not in _STANDARD_CLASSES or spec.options.get("redis_connect_func"):
            await self._adopt(connection, address)
            return await connection.ask(*also) if also else []
        template = spec.template()
        auth = await self._credentials.auth_command(template, connection.watchdog.timeout / 3)
        await self._open_socket(connection, template, address)
        required = [auth] if auth else []
        if template.db:
            required.append(resp.command("SELECT", str(template.db)))
        if template.client_name:
            required.append(resp.command("CLIENT", "SETNAME", template.client_name))
        connection.watchdog.note_activity(expects_more=False)
        replies = await connection.ask(*required, *also) if required or also else []
        if auth:
            self._credentials.check(auth, replies[0])
            self._note_login(connection, auth)
        for reply in replies[: len(required)]:
            if isinstance(reply, Exception):
                raise reply
        return replies[len(required) :]

    async def _open_socket(self, connection: Connection, template: Any, address: Address | None) -> None:
        def on_progress() -> None:
            connection.watchdog.note_activity(expects_more=True)

        on_progress()
        tls: dict[str, Any] = {}
        if address is None and isinstance(template, redis_py.UnixDomainSocketConnection):
            try:
                opened = await open_socket(socket.AF_UNIX, template.path)
            except OSError as error:
                raise OSError(error.errno, error.strerror, template.path) from None
        else:
            host, port = address or (template.host, template.port)
            if isinstance(template, redis_py.SSLConnection):
                tls = {"ssl": template.ssl_context.get(), "server_hostname": host}
            opened = await open_tcp(host, port, on_progress)
            if getattr(template, "socket_keepalive", False):
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in template.socket_keepalive_options.items():
                    opened.setsockopt(socket.IPPROTO_TCP, option, value)
        on_progress()
        try:
            await self._loop.create_connection(lambda: connection, sock=opened, **tls)
        except asyncio.CancelledError:
            # uvloop closes the transport without calling `connection_lost`, even after `connection_made`.
            connection.connection_lost(ConnectionError("the connection could not be opened"))
            raise

    async def _adopt(self, connection: Connection, address: Address | None) -> None:
        """Have the user's own connection class or `redis_connect_func` connect, and take the transport."""
        theirs = self._spec.template(
            socket_timeout=None,
            retry=None,
            retry_on_timeout=False,
            retry_on_error=[],
            health_check_interval=0,
        )
        try:
            if address is not None and hasattr(theirs, "connect_to"):
                await theirs.connect_to(address)
            else:
                if address is not None:
                    theirs.host, theirs.port = address
                await theirs.connect()
        except BaseException:
            await theirs.disconnect(nowait=True)
            raise
        # Their stream would close the transport if it were collected.
        connection.keep_alive, writer = (theirs._reader, theirs._writer), theirs._writer
        theirs._reader = theirs._writer = None
        writer.transport.set_protocol(connection)
        connection.connection_made(writer.transport)
        connection.watchdog.note_activity(expects_more=False)

    def _note_login(self, connection: Connection, auth: bytes) -> None:
        if connection in self._connections:
            self._connections[connection] = auth
        if self._credentials.rotates and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = self._loop.create_task(self._refresh(), context=contextvars.Context())

    async def _refresh(self) -> None:
        """Send each new token, as a server cuts off the connections whose token has expired."""
        while self._connections:
            await asyncio.sleep(min(self._timing.renew_after, _LONGEST_TOKEN_DELAY))
            auth = await self._credentials.auth_command(self._spec.template(), self._timing.attempt_timeout)
            for connection, accepted in list(self._connections.items()):
                if auth is None or accepted in (None, auth):
                    continue
                if connection.on_message is not None:
                    connection.abort(ConnectionError("a subscription cannot log in again"))
                    continue
                with contextlib.suppress(OSError, resp.ErrorReply):
                    self._credentials.check(auth, *await connection.ask(auth))
                    self._note_login(connection, auth)
