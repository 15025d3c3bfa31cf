"""The user's Redis as a whole: how to reach each of its nodes, and what they say about themselves."""

import asyncio
import functools
import re
from collections.abc import Callable

from keyedlock._api.errors import BackendUnavailable, KeyedLockError
from keyedlock._api.events import logger
from keyedlock._remote.timing import Timing
from keyedlock.redis._connection import resp
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.dialer import Dialer
from keyedlock.redis._connection.errors import translate
from keyedlock.redis._connection.routes import Node, Routes
from keyedlock.redis._connection.scripts import Script
from keyedlock.redis._connection.sentinels import Sentinels
from keyedlock.redis._connection.settings import ServerSettings

# Unlike INFO, this needs no right.
_HELLO = resp.command("HELLO", "2")
_READ_MEMORY = resp.command("EVAL", Script(__package__, "memory").source("full"), "0")
_FIELD = re.compile(r"^(\w+):(\S*)", re.MULTILINE)


class Server:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: ServerSettings,
        timing: Timing,
        on_new_master: Callable[[], None],
        *,
        is_read_only: bool,
    ) -> None:
        self.name = settings.name
        self.routes = Routes(settings)
        self._evicts: bool | None = None
        self._has_warned_of_expiry = False
        self._greetings = [_HELLO] if is_read_only else [_HELLO, _READ_MEMORY]
        self._login = settings.login
        self._dialer = Dialer(loop, settings.login, timing)
        self._sentinels = (
            None if settings.sentinel is None else Sentinels(loop, settings.sentinel, timing, on_new_master)
        )

    @property
    def may_evict(self) -> bool:
        """Whether Redis may drop keys to free memory. It may, unless every node so far has said otherwise."""
        return self._evicts is not False

    async def connect(self, node: Node, timeout: float) -> Connection:
        address = await self._sentinels.find_master() if node is None and self._sentinels else node
        connection, [hello, *memory] = await self._dialer.dial(address, timeout, *self._greetings)
        try:
            self._read_hello(hello)
        except Exception as error:
            connection.abort(error)
            raise
        if memory:
            self._read_memory(memory[0])
        if self.routes.is_cluster:
            learn = functools.partial(self.routes.learn_nodes, own_host=self.host_of(node))
            connection.send(resp.command("CLUSTER", "SLOTS"), [learn])
        return connection

    def is_slow_to_connect(self, seconds: float) -> bool:
        """Say whether some connection has been kept waiting for that long."""
        return self._dialer.is_kept_waiting(seconds) or bool(
            self._sentinels and self._sentinels.is_kept_waiting(seconds)
        )

    def host_of(self, node: Node) -> str:
        return str(self._login.options.get("host", "localhost")) if node is None else node[0]

    def translate(self, error: Exception) -> KeyedLockError:
        return translate(self.name, error)

    def warn_of_expiry(self) -> None:
        if not self._has_warned_of_expiry:
            self._has_warned_of_expiry = True
            logger.warning(
                "%s may evict keys that have an expiry, and another process gave keyedlock's state one. This "
                "user may not run PERSIST to remove it, so a key can get a second holder. Give it +persist.",
                self.name,
            )

    async def aclose(self) -> None:
        if self._sentinels is not None:
            await self._sentinels.aclose()
        await self._dialer.aclose()

    def _read_hello(self, hello: object) -> None:
        if isinstance(hello, resp.ErrorReply) and (hello.code == "NOAUTH" or "max number of" in str(hello)):
            raise resp.ErrorReply("NOAUTH it needs a password") if hello.code == "NOAUTH" else hello
        mode = hello[hello.index(b"mode") + 1] if isinstance(hello, list) and b"mode" in hello[:-1] else None
        if mode == b"sentinel":
            raise resp.ErrorReply("it is a Sentinel. Give the URL of its master, or a Sentinel's client")
        self.routes.is_cluster |= mode == b"cluster"

    def _read_memory(self, reply: object) -> None:
        if isinstance(reply, resp.ErrorReply) and isinstance(self.translate(reply), BackendUnavailable):
            return  # The outage will have us connect, and so ask, again.
        fields = dict(_FIELD.findall(reply.decode(errors="replace") if isinstance(reply, bytes) else ""))
        policy = fields.get("maxmemory_policy")
        evicts = policy != "noeviction" and (policy is None or fields.get("maxmemory") != "0")
        if evicts and not self._evicts:
            _warn_of_eviction(self.name, policy)
        self._evicts = self._evicts or evicts


def _warn_of_eviction(server: str, policy: str | None) -> None:
    if policy is None:
        logger.warning(
            "%s does not tell its maxmemory-policy, so it is taken to evict, and keyedlock sets no expiry on "
            "live state. Under an allkeys policy, a key can still get a second holder. Give this user +info, "
            "or make sure that the policy is noeviction.",
            server,
        )
        return
    if policy.startswith("volatile"):
        risk = "keyedlock sets no expiry on live state there, but commands' results can be dropped early"
    else:
        risk = "a key can then get a second holder, and claims and commands can be lost"
    logger.warning(
        "%s has maxmemory-policy %s, so it drops keys when it is full: %s. Set maxmemory-policy noeviction.",
        server,
        policy,
        risk,
    )
