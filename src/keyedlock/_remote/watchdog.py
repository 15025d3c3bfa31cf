"""Noticing that a server has gone silent, without blaming it for our own loop's delays."""

import asyncio
from collections.abc import Callable

from keyedlock._loop.timers import Alarm

# Each look is a turn of the loop, in which whatever had arrived was read. No step of a connection needs more.
_LEAST_LOOKS = 8
_LONGEST_GAP = 0.03


class Watchdog:
    """Calls `on_silence` once nothing was heard for `timeout` seconds, and for several turns of the loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, timeout: float, on_silence: Callable[[], None]
    ) -> None:
        self.timeout = timeout
        self._loop = loop
        self._on_silence = on_silence
        self._alarm = Alarm(loop, self._look)
        self._is_expecting = self._is_armed = False
        self._looks = 0
        self._quiet_since = 0.0

    def expect(self) -> None:
        """Start to wait for the server, unless that wait has begun."""
        self._is_expecting = True
        if not self._is_armed:
            self._arm()

    def hear(self, *, expects_more: bool) -> None:
        self._looks, self._is_expecting = 0, expects_more

    def stop(self) -> None:
        self._alarm.cancel()
        self._is_expecting = self._is_armed = False

    def is_silent_for(self, seconds: float) -> bool:
        return self._looks >= _LEAST_LOOKS and self._loop.time() - self._quiet_since >= seconds

    def _arm(self) -> None:
        self._is_armed = True
        self._alarm.ring_by(self._loop.time() + min(self.timeout / _LEAST_LOOKS, _LONGEST_GAP))

    def _look(self) -> None:
        self._is_armed = False
        if not self._is_expecting:
            return
        if not self._looks:
            self._quiet_since = self._loop.time()
        self._looks += 1
        if self.is_silent_for(self.timeout):
            self._on_silence()
        else:
            self._arm()
