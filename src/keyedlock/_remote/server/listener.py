"""Hearing what other processes publish for us, and polling while that does not work."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from keyedlock._api.events import logger
from keyedlock._loop.threads import start_thread
from keyedlock._loop.timers import Alarm
from keyedlock._remote.client.link import Shard
from keyedlock._remote.client.timing import Timing
from keyedlock._remote.client.transport import Watchdog
from keyedlock._remote.server.store import RECHECK, ConnectionOptions, Store
from keyedlock._remote.server.thread import call_on

ECHO = "echo"
POLL_EVERY = 0.1


class Listener:
    """Listens on one channel, on a connection and a thread of its own.

    It counts as live once it has received its own echo, which is published in the same way as other
    processes' notices. While it is not live, it makes the shards with waiters poll.

    Args:
        send_echo: Publishes `ECHO` on the channel, and calls back once that is committed.
        waiting: Returns the shards on which anybody waits.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        store: Store,
        options: ConnectionOptions,
        timing: Timing,
        *,
        on_message: Callable[[str], None],
        on_live: Callable[[], None],
        send_echo: Callable[[Callable[[], None]], None],
        waiting: Callable[[], list[Shard]],
    ) -> None:
        self._loop = loop
        self._store = store
        self._channel = options.channel
        self._timing = timing
        self._on_message, self._on_live = on_message, on_live
        self._send_echo, self._waiting = send_echo, waiting
        self._connection = store.connection(options)
        self._ended: asyncio.Future[None] | None = None
        self._has_thread = self._is_listening = self._is_live = self._has_warned = self._is_closed = False
        self._heard = self._failures = 0
        self._connect_at = self._echo_at = 0.0
        self._alarm = Alarm(loop, self._on_alarm)
        self._watchdog = Watchdog(loop, timing.attempt_timeout, self._on_silence)

    def maintain(self) -> None:
        """Connect or send an echo, if either is due. A timer repeats this for as long as anybody waits."""
        if self._is_closed:
            return
        now = self._loop.time()
        if not self._has_thread and now >= self._connect_at:
            self._connect()
        if self._is_listening and now >= self._echo_at:
            self._echo_at, heard = now + self._timing.renew_after, self._heard
            self._send_echo(lambda: self._watchdog.expect_reply() if self._heard == heard else None)
        self._alarm.ring_by(self._echo_at if self._is_live else now + POLL_EVERY)

    def stop(self) -> asyncio.Future[None] | None:
        """Disconnect, and return a future of the thread's end if there is a thread."""
        self._is_closed = True
        self._alarm.cancel()
        self._watchdog.stop()
        if self._has_thread:
            self._connection.abort()
        return self._ended

    def _on_alarm(self) -> None:
        if waiting := self._waiting():
            self.maintain()
            for shard in () if self._is_live else waiting:
                shard.send()

    def _connect(self) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can be started. The timer tries again.
            start_thread(self._listen, "keyedlock-store-listener")
            self._has_thread, self._ended = True, self._loop.create_future()
            self._watchdog.expect_reply()

    def _listen(self) -> None:
        """Run on the thread, until the connection fails or is aborted."""
        failure: Exception | None = None
        try:
            with contextlib.closing(self._connection):
                for count, message in enumerate(self._connection.listen(self._channel)):
                    if self._is_closed or self._loop.is_closed():  # A loop may be closed by hand.
                        break
                    if not count:
                        call_on(self._loop, self._on_listening)
                    if message is not None:
                        call_on(self._loop, self._on_notification, message)
        except Exception as error:
            failure = self._store.translate(error)
        call_on(self._loop, self._on_end, failure)

    def _on_listening(self) -> None:
        self._is_listening, self._echo_at = True, 0.0
        self._watchdog.note_activity(expects_more=False)
        self.maintain()

    def _on_notification(self, message: str) -> None:
        if self._is_closed:
            return
        if message == RECHECK:
            for shard in self._waiting():
                shard.send()
            return
        self._heard += 1
        self._watchdog.note_activity(expects_more=False)
        if message != ECHO:
            self._on_message(message)
        if not self._is_live:
            self._is_live, self._failures, self._has_warned = True, 0, False
            self._on_live()

    def _on_silence(self) -> None:
        self._watchdog.note_activity(expects_more=False)
        if self._has_thread:
            if not self._is_listening:
                self._watchdog.expect_reply()  # It cannot be aborted until it has connected.
            elif not self._is_live:
                self._warn(f"{self._store} passes on no notifications. Does it listen through a pooler?")
            self._connection.abort()
            self._is_live = False  # Not every store can be aborted.
            self._on_alarm()

    def _on_end(self, failure: Exception | None) -> None:
        assert self._ended is not None
        self._ended.set_result(None)
        self._has_thread = self._is_listening = self._is_live = False
        self._watchdog.note_activity(expects_more=False)
        if self._is_closed:
            return
        self._failures += 1
        self._connect_at = self._loop.time() + self._timing.backoff(self._failures)
        if failure is None:
            self._connect_at = math.inf  # This store cannot listen.
        elif self._failures > 10:
            self._warn(f"Cannot listen for notifications: {failure}.")
        self._on_alarm()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s Meanwhile, waiters ask every %s seconds.", problem, POLL_EVERY)
