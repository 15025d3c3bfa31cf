"""Pub/sub hints that a queue has new work or that a command has ended, and which replica acts on them."""

import asyncio
import json
import random
import secrets
from collections.abc import Callable, Collection

from keyedlock._api.events import logger
from keyedlock._loop.timers import Alarm
from keyedlock._remote.client.link import Link
from keyedlock.commands._store import Watcher
from keyedlock.redis._commands.layout import unescape

# Seconds that a follower waits for the leader. The minimum covers a round trip, and the random spread lets
# the first follower's `take` be heard by the others.
_TAKEOVER_DELAY = (0.05, 0.3)

_random = random.SystemRandom()  # Forked workers share the usual generator's state.

_LONGEST_TICK = 0.5


class WakeupElection:
    """Decides which idle replica acts on a hint, or all of them would ask Redis for the same command.

    For each type, the *leader* is the replica that last asked for work and still had room. It acts at once.
    The followers wait a moment, and take over unless they hear by then that nothing is left.

    This is one store's view of the leaders. `announce` passes a hint on to that store's replicas.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, announce: Callable[[str | None, float], None]
    ) -> None:
        self.id = secrets.token_urlsafe(6)
        self._loop = loop
        self._announce = announce
        self._leaders: dict[str | None, str] = {}
        self._takeover_at: dict[str | None, float] = {}
        self._alarm = Alarm(loop, self._take_over)

    def lacks_leader(self, types: Collection[str]) -> bool:
        return any(each not in self._leaders for each in types)

    def on_ready(self, command_type: str | None, delay: float) -> None:
        if self._leaders.get(command_type, self.id) == self.id:
            self._announce(command_type, delay)
        else:
            self._schedule_takeover(command_type, delay)

    def on_taken(self, command_type: str | None, due_in: float | None, leader: str) -> None:
        """Note any replica's `take`: when more is due, and the new `leader`, or "" if there is none."""
        self._takeover_at.pop(command_type, None)
        if leader:
            self._leaders[command_type] = leader
        else:
            self._leaders.pop(command_type, None)
        if due_in == 0:
            self._announce(command_type, 0)
        elif not leader:
            # There is no leader, so the first replica to ask becomes it.
            self._schedule_takeover(command_type, 0)
        elif due_in is not None:
            self.on_ready(command_type, due_in)

    def forget(self) -> None:
        self._leaders.clear()
        self._takeover_at.clear()
        self._alarm.cancel()

    def _schedule_takeover(self, command_type: str | None, delay: float) -> None:
        when = self._loop.time() + delay + _random.uniform(*_TAKEOVER_DELAY)
        self._takeover_at[command_type] = when = min(when, self._takeover_at.get(command_type, when))
        self._alarm.ring_by(when)

    def _take_over(self) -> None:
        now = self._loop.time()
        for command_type, when in list(self._takeover_at.items()):
            if when > now:
                self._alarm.ring_by(when)
            else:
                # The leader did not act. Forget it, so that our `take` publishes its result and elects a new
                # one.
                del self._takeover_at[command_type]
                self._leaders.pop(command_type, None)
                self._announce(command_type, 0)


class CommandNotifications:
    """A subscription to one queue's hints. It outlasts its watchers a little, so the next finds it open.

    Pub/sub can lose a message, so watchers are also told to poll, three times a lease.
    """

    def __init__(self, link: Link, channel: str) -> None:
        self.link = link
        self.election = WakeupElection(link.connection_state.loop, self._announce)
        self._channel = channel
        self._watchers: dict[Watcher, None] = {}
        self._alarm = Alarm(link.connection_state.loop, self._tick)
        self._alert_at: float | None = None

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        connection_state = self.link.connection_state
        self._watchers[watcher] = None
        connection_state.transport.subscribe(self._channel, self._on_message, self._alert_all)
        if self._alert_at is None:
            self._alert_at = connection_state.loop.time() + connection_state.timing.renew_after
            self._alarm.ring_by(min(self._alert_at, connection_state.loop.time() + _LONGEST_TICK))
        return lambda: self._watchers.pop(watcher, None)

    def end_if_unwatched(self) -> None:
        if not self._watchers:
            self._end()

    def _end(self) -> None:
        self._alert_at = None
        self._alarm.cancel()
        self.election.forget()
        self.link.connection_state.transport.unsubscribe(self._channel, self._on_message)

    def _tick(self) -> None:
        connection_state, now = self.link.connection_state, self.link.connection_state.loop.time()
        if self._alert_at is None or not self._watchers or self.link.is_closed:
            self._end()
            self._alert_all()
            return
        if now >= self._alert_at - 0.001:
            self._alert_at = now + connection_state.timing.renew_after
            self._alert_all()
        self._alarm.ring_by(min(self._alert_at, now + _LONGEST_TICK))

    def _alert_all(self) -> None:
        for watcher in list(self._watchers):
            watcher.on_ready(None, 0)
            watcher.on_ended(None)

    def _announce(self, command_type: str | None, delay: float) -> None:
        for watcher in list(self._watchers):
            watcher.on_ready(command_type, delay)

    def _on_message(self, message: str) -> None:
        try:
            hints = json.loads(message)
            ready = [(unescape(kind), int(delay) / 1000) for kind, delay in hints.get("ready", {}).items()]
            ended = [unescape(command_id) for command_id in hints.get("ended", ())]
            left = [
                (unescape(kind), None if due is False else int(due) / 1000, str(leader))
                for kind, (due, leader) in hints.get("left", {}).items()
            ]
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            logger.warning("Ignored a message on %s that keyedlock did not send.", self._channel)
            return
        for command_type, due, leader in left:
            self.election.on_taken(command_type, due, leader)
        for command_type, delay in ready:
            self.election.on_ready(command_type, delay)
        for watcher in list(self._watchers):
            for command_id in ended:
                watcher.on_ended(command_id)
