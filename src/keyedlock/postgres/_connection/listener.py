"""Hearing at once what other processes have decided for this one."""

import asyncio
import contextlib
import math
from collections.abc import Callable

import psycopg

from keyedlock._api.events import logger
from keyedlock._loop.threads import start_thread
from keyedlock._loop.timers import Alarm
from keyedlock._remote.shard import Shard
from keyedlock._remote.timing import Timing
from keyedlock._remote.watchdog import Watchdog
from keyedlock.postgres._connection.connection import BlockingConnection
from keyedlock.postgres._connection.errors import translate
from keyedlock.postgres._connection.pipe import call_on
from keyedlock.postgres._connection.settings import Address
from keyedlock.postgres._schema import quoted

ECHO = "echo"

_POLL_EVERY = 0.1
_POOLED = (
    "is behind a pooler such as PgBouncer, through which LISTEN may not work. Give PostgresBackend a "
    "listen_url that reaches the server directly"
)


class Listener:
    """Listens on one channel, on a connection and a thread of its own.

    It counts as live once it has heard an echo that was sent the way that other processes send. Whenever
    it is not, it has the waiters ask for themselves.

    Args:
        send_echo: Publishes `ECHO` on the channel, and calls back once that is committed.
        waiting: Returns the shards on which anybody waits.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        address: Address,
        channel: str,
        timing: Timing,
        *,
        may_be_pooled: bool,
        on_message: Callable[[str], None],
        on_live: Callable[[], None],
        send_echo: Callable[[Callable[[], None]], None],
        waiting: Callable[[], list[Shard]],
    ) -> None:
        self._loop = loop
        self._address = address
        self._channel = channel
        self._timing = timing
        self._may_be_pooled = may_be_pooled
        self._on_message, self._on_live = on_message, on_live
        self._send_echo, self._waiting = send_echo, waiting
        self._connection: BlockingConnection | None = None
        self._ended: asyncio.Future[None] | None = None
        self._is_listening = self._is_live = self._has_warned = self._is_closed = False
        self._heard = self._failures = 0
        self._connect_at = self._echo_at = 0.0
        self._alarm = Alarm(loop, self._on_alarm)
        self._watchdog = Watchdog(loop, timing.attempt_timeout, self._on_silence)

    def tend(self) -> None:
        """Do what is due. It goes on by itself for as long as anybody waits."""
        if self._is_closed:
            return
        now = self._loop.time()
        if self._connection is None and now >= self._connect_at:
            self._connect()
        if self._is_listening and now >= self._echo_at:
            self._echo_at, heard = now + self._timing.renew_after, self._heard
            self._send_echo(lambda: self._watchdog.expect() if self._heard == heard else None)
        self._alarm.ring_by(self._echo_at if self._is_live else now + _POLL_EVERY)

    def stop(self) -> asyncio.Future[None] | None:
        """Disconnect, and return a future of the thread's end if there is a thread."""
        self._is_closed = True
        self._alarm.cancel()
        self._watchdog.stop()
        if self._connection is not None:
            self._connection.cut()
        return self._ended

    def _on_alarm(self) -> None:
        if waiting := self._waiting():
            self.tend()
            for shard in () if self._is_live else waiting:
                shard.send()

    def _connect(self) -> None:
        connection = BlockingConnection(self._address)
        with contextlib.suppress(RuntimeError):  # The system has no thread to give.
            start_thread(lambda: self._listen(connection), "keyedlock-postgres-listener")
            self._connection, self._ended = connection, self._loop.create_future()
            self._watchdog.expect()

    def _listen(self, connection: BlockingConnection) -> None:
        """Run on the thread, until the connection fails or is cut."""
        failure: Exception | None = None
        try:
            connection.open()
            # A pooled connection would go on listening for the pool's other clients.
            if not self._is_closed and not (self._may_be_pooled and connection.is_pooled()):
                connection.run(f"LISTEN {quoted(self._channel)}")
                call_on(self._loop, self._on_listening)
                while not self._loop.is_closed():  # A loop that is closed by hand gives no notice of it.
                    for message in connection.messages(1):
                        call_on(self._loop, self._hear, message)
        except (psycopg.Error, OSError) as error:
            failure = translate(self._address.name, error)
        finally:
            connection.close()
            call_on(self._loop, self._on_end, failure)

    def _on_listening(self) -> None:
        self._is_listening, self._echo_at = True, 0.0
        self._watchdog.hear(expects_more=False)
        self.tend()

    def _hear(self, message: str) -> None:
        if self._is_closed:
            return
        self._heard += 1
        self._watchdog.hear(expects_more=False)
        if message != ECHO:
            self._on_message(message)
        if not self._is_live:
            self._is_live, self._failures, self._has_warned = True, 0, False
            self._on_live()

    def _on_silence(self) -> None:
        self._watchdog.hear(expects_more=False)
        if self._connection is not None:
            if not self._is_listening:
                self._watchdog.expect()  # It cannot be cut until it has connected.
            elif not self._is_live:
                self._warn(
                    f"{self._address.name} passes on no notifications. Is listen_url a direct address?"
                )
            self._connection.cut()

    def _on_end(self, failure: Exception | None) -> None:
        assert self._ended is not None
        self._ended.set_result(None)
        self._connection, self._is_listening, self._is_live = None, False, False
        self._watchdog.hear(expects_more=False)
        if self._is_closed:
            return
        self._failures += 1
        self._connect_at = self._loop.time() + self._timing.backoff(self._failures)
        if failure is None:
            self._connect_at = math.inf
            self._warn(f"{self._address.name} {_POOLED}.")
        elif self._failures > 10:
            self._warn(f"Cannot listen for notifications: {failure}.")
        self._on_alarm()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s Meanwhile, waiters ask every %s seconds.", problem, _POLL_EVERY)
