"""What a backend implements to submit requests, and the watchdog with which it notices a silent server.

The rest of this package decides what to send and when.
"""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from keyedlock._api.errors import KeyedLockError
from keyedlock._loop.timers import Alarm

# Each look is a turn of the loop, in which whatever had arrived was read. No step of a connection needs more.
_MIN_CHECKS = 8
_MAX_CHECK_INTERVAL = 0.03


class Sender(Protocol):
    """A sender, as its transport sees it. Requests and replies are in the backend's own terms.

    Attributes:
        shard: Whose server the requests go to.
        renews_a_lease: Whether they must never wait behind those of a sender that does not.
    """

    shard: int
    renews_a_lease: bool

    def take_request(self, now: float) -> Any:
        """Return what to send at `now`. With `None`, the transport is done with this sender."""

    def on_reply(self, reply: Any, sent_at: float, now: float) -> None: ...

    def on_failure(self, error: KeyedLockError) -> None:
        """Say that there will be no reply, though the request may have been applied, or may be yet.

        `error` is a `BackendUnavailable` if waiting may help, and otherwise a `BackendError`.
        """


class Transport(Protocol):
    """A bounded number of connections, which nothing else in the application can use or hold up."""

    def submit(self, sender: Sender) -> None:
        """Take the sender's request when it can go out, and then bring it a reply or a failure.

        None of that happens before this returns, and all of it within a bounded time.
        """

    def send_now(self) -> None:
        """Take the requests that can go out now, as the next turn of the loop may be a long time coming."""

    def probe(self, shard: int) -> Any:
        """Return a request that changes nothing, and succeeds only where a write would."""

    def server_of(self, shard: int) -> Hashable:
        """Return something that is equal for the shards that share an outage."""

    def describe_silence(self, sender: Sender, seconds: float) -> str | None:
        """Say so in words, if the sender's server has left a request unanswered for that long."""

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        """Listen to `channel`, calling `on_live` whenever messages may have been missed until now.

        It may be called again with the same arguments. Messages can be lost, so they must only save time.
        """

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None: ...

    async def aclose(self) -> None:
        """Disconnect. Senders hear nothing more."""


class Watchdog:
    """Calls `on_silence` once nothing was heard for `timeout` seconds, and for several turns of the loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, timeout: float, on_silence: Callable[[], None]
    ) -> None:
        self.timeout = timeout
        self._loop = loop
        self._on_silence = on_silence
        self._alarm = Alarm(loop, self._check)
        self._is_expecting = self._is_armed = False
        self._silent_checks = 0
        self._quiet_since = 0.0

    def expect_reply(self) -> None:
        """Start to wait for the server, unless that wait has begun."""
        self._is_expecting = True
        if not self._is_armed:
            self._arm()

    def note_activity(self, *, expects_more: bool) -> None:
        self._silent_checks, self._is_expecting = 0, expects_more

    def stop(self) -> None:
        self._alarm.cancel()
        self._is_expecting = self._is_armed = False

    def is_silent_for(self, seconds: float) -> bool:
        return self._silent_checks >= _MIN_CHECKS and self._loop.time() - self._quiet_since >= seconds

    def _arm(self) -> None:
        self._is_armed = True
        self._alarm.ring_by(self._loop.time() + min(self.timeout / _MIN_CHECKS, _MAX_CHECK_INTERVAL))

    def _check(self) -> None:
        self._is_armed = False
        if not self._is_expecting:
            return
        if not self._silent_checks:
            self._quiet_since = self._loop.time()
        self._silent_checks += 1
        if self.is_silent_for(self.timeout):
            self._on_silence()
        else:
            self._arm()
