"""Having redis-py open connections as the user's client would, and keeping them logged in."""

import asyncio
import base64
import contextlib
import contextvars
import json
import time
from typing import Any, TypeAlias

from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import (
    CredentialProvider,
    StreamingCredentialProvider,
    UsernamePasswordCredentialProvider,
)

from keyedlock._api.events import logger
from keyedlock._remote.client.sockets import call_in_thread, observe_connecting
from keyedlock.redis._connection.connection import Connection, OnMessage
from keyedlock.redis._connection.failures import (
    ErrorReply,
    check_logged_in,
    check_tls_settings,
    failure_to_connect,
)
from keyedlock.redis._connection.scripts import pack_command
from keyedlock.redis._connection.settings import Address, MakeConnection

# A password, or a user's name and a password.
Login: TypeAlias = tuple[Any, ...]

# What we change on each of redis-py's connections. No version has them all.
_OVERRIDES = {
    # Only we know what is safe to send again, and only our watchdog tells a silent server from a busy loop.
    "retry": Retry(NoBackoff(), 0),
    "health_check_interval": 0,
    "socket_timeout": None,
    "socket_connect_timeout": None,
    # Notices of maintenance would act on the user's pool.
    "maint_notifications_config": None,
    # Telling the library's name takes a round trip, and a right that we do not ask for.
    "driver_info": None,
    "lib_name": None,
    "lib_version": None,
}
# Seconds that a provider may take for a token that nobody is waiting for.
_REFRESH_TIMEOUT = 30.0
# A token is replaced when this part of its remaining life has passed, but not within a second.
_REFRESH_AT = 0.75
_LEAST_DELAY = 1.0


class Credentials:
    """One provider, and the last login from it that the server accepted.

    It is asked no more often than needed, and never so as to stall the loop.

    A streaming provider has room for one listener, which is the user's client. So we read a token's expiry
    from the token. If it tells none, we log in anew when the server ends the login.

    Attributes:
        refresh_at: The Unix time at which to replace the token, if that is known.
    """

    def __init__(self, provider: CredentialProvider) -> None:
        self.provider = provider
        self.has_worked = False
        self.refresh_at: float | None = None
        self._accepted: Login | None = None

    async def get(self, timeout: float) -> Login:
        """Return the login to send. If the provider fails or outlasts `timeout`, reuse the last one."""
        if self._accepted is not None and time.time() < (self.refresh_at or 0):
            return self._accepted
        try:
            async with asyncio.timeout(None if self._accepted is None else timeout):
                return tuple(await self._ask() or ())
        except Exception as error:
            failure = f"the credential provider raised {type(error).__name__}"
        # Raise outside the `except`, so as not to chain an error whose message could quote a secret.
        if self._accepted is None:
            raise ConnectionError(failure)
        logger.warning("Trying the last credentials that Redis accepted, as %s.", failure)
        return self._accepted

    def note_accepted(self, login: Login) -> None:
        if login != self._accepted:
            self._accepted, self.has_worked, self.refresh_at = login, True, None
        self.plan_refresh()

    def plan_refresh(self) -> None:
        """Set `refresh_at`, unless it is still ahead. A provider may well give the same token again."""
        now = time.time()
        if isinstance(self.provider, StreamingCredentialProvider) and now >= (self.refresh_at or 0):
            life = _expiry_of(self._accepted or ()) - now
            self.refresh_at = now + max(life * _REFRESH_AT, _LEAST_DELAY) if life > 0 else None

    def note_refused(self, login: Login) -> None:
        if login == self._accepted:
            self._accepted = None

    async def _ask(self) -> Any:
        provider = self.provider
        # redis-entraid blocks even in its async method. But its first call must be made on the loop, or the
        # stream that it starts would not reach the user's client.
        if isinstance(provider, StreamingCredentialProvider) and provider.is_streaming():
            with contextlib.suppress(NotImplementedError):  # It may have only the async method.
                if login := await call_in_thread(provider.get_credentials, "keyedlock-credentials"):
                    return login
        return await provider.get_credentials_async()


def _expiry_of(login: Login) -> float:
    """Return the Unix time at which a JSON Web Token expires, or 0 for any other password."""
    try:
        _, claims, _ = login[-1].split(".")
        return float(json.loads(base64.urlsafe_b64decode(claims + "=="))["exp"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0


class Connector:
    """Opens and tracks all the connections that one of the user's pools makes for us."""

    def __init__(self, loop: asyncio.AbstractEventLoop, make_connection: MakeConnection) -> None:
        self._loop = loop
        self._make_connection = make_connection
        self._credentials: Credentials | None = None
        # Each connection that is not yet closed, and the provider's login that the server accepted on it.
        self._connections: dict[Connection, Login | None] = {}
        self._refreshing: asyncio.Task[None] | None = None

    async def connect(
        self, address: Address | None, timeout: float, *handshake: bytes, on_message: OnMessage | None = None
    ) -> tuple[Connection, list[Any]]:
        """Return a connection that is logged in, and the replies to `handshake`.

        An `address` of `None` means the pool's own. `timeout` bounds each wait for the server, not the total.
        """
        wire = self._make_connection(address)
        for name, value in _OVERRIDES.items():
            setattr(wire, name, value)
        connection = Connection(self._loop, wire, timeout, on_message)
        self._connections[connection] = None
        connection.closed.add_done_callback(lambda _: self._connections.pop(connection))
        return connection, await connection.open(self._open(connection, wire, address, handshake))

    def is_silent_for(self, seconds: float) -> bool:
        return any(
            connection.failure is None and connection.watchdog.is_silent_for(seconds)
            for connection in self._connections
        )

    async def aclose(self) -> None:
        pending: list[asyncio.Future[None]] = [connection.closed for connection in self._connections]
        for connection in list(self._connections):
            connection.abort(ConnectionError("the backend was closed"))
        if self._refreshing is not None:
            self._refreshing.cancel()
            pending.append(self._refreshing)
        if pending:
            await asyncio.wait(pending)

    async def _open(
        self, connection: Connection, wire: Any, address: Address | None, handshake: tuple[bytes, ...]
    ) -> list[Any]:
        if wire.credential_provider is None or wire.redis_connect_func:
            await _connect(connection, wire, address)
        else:
            await self._connect_with_provider(connection, wire, address)
        replies = await connection.ask(*handshake) if handshake else []
        for reply in replies:
            check_logged_in(reply)
        return replies

    async def _connect_with_provider(
        self, connection: Connection, wire: Any, address: Address | None
    ) -> None:
        if self._credentials is None or self._credentials.provider is not wire.credential_provider:
            self._credentials = Credentials(wire.credential_provider)
        credentials = self._credentials
        login = await credentials.get(connection.watchdog.timeout / 3)
        user, password = (None, None, *login)[-2:]
        wire.credential_provider = UsernamePasswordCredentialProvider(user, password) if any(login) else None
        try:
            await _connect(connection, wire, address)
        except ErrorReply as reply:
            if reply.code != "WRONGPASS" or not credentials.has_worked:
                raise
            # The server and the provider may rotate tokens at different moments.
            credentials.note_refused(login)
            raise ConnectionError("the provider's credentials were not accepted") from None
        credentials.note_accepted(login)
        self._connections[connection] = login
        if credentials.refresh_at is not None and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = self._loop.create_task(self._refresh(), context=contextvars.Context())

    async def _refresh(self) -> None:
        """Replace a token that is about to expire, as the server would then cut off its connections."""
        while self._connections and (credentials := self._credentials) and credentials.refresh_at is not None:
            await asyncio.sleep(credentials.refresh_at - time.time())
            with contextlib.suppress(OSError):
                await self._log_in_again(credentials, await credentials.get(_REFRESH_TIMEOUT))
            credentials.plan_refresh()

    async def _log_in_again(self, credentials: Credentials, login: Login) -> None:
        for connection, accepted in list(self._connections.items()):
            if accepted in (None, login) or connection.failure is not None:
                continue
            if connection.on_message is not None:
                connection.abort(ConnectionError("a subscription cannot log in again"))
                continue
            with contextlib.suppress(OSError, ErrorReply):
                if await connection.ask(pack_command("AUTH", *filter(None, login))) == [b"OK"]:
                    credentials.note_accepted(login)
                    if connection in self._connections:
                        self._connections[connection] = login


async def _connect(connection: Connection, wire: Any, address: Address | None) -> None:
    check_tls_settings(wire)
    try:
        # A Sentinel's connection would otherwise look for the master itself, through the user's pools.
        connecting = wire.connect_to(address) if hasattr(wire, "connect_to") else wire.connect()
        await observe_connecting(connecting, connection)
    except Exception as error:
        failure = failure_to_connect(wire, error)
    else:
        connection.start()
        return
    raise failure  # Outside the `except`, so as not to chain a reply that repeats a password.
