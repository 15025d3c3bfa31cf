"""Hearing that a queue has new work, or that one of its commands has ended."""

import json
from collections.abc import Callable

from keyedlock._api.events import logger
from keyedlock._loop.timers import Alarm
from keyedlock._remote.link import Link
from keyedlock.commands._store import Watcher
from keyedlock.redis._commands.layout import unescape
from keyedlock.redis._commands.rota import Rota

_LONGEST_TICK = 0.5


class News:
    """A subscription that lasts a little longer than its watchers, so that the next one finds it open.

    Pub/sub can lose a message, so watchers are also told to look for themselves three times a lease.
    """

    def __init__(self, link: Link, channel: str) -> None:
        self.link = link
        self.rota = Rota(link.road.loop, self._announce)
        self._channel = channel
        self._watchers: dict[Watcher, None] = {}
        self._alarm = Alarm(link.road.loop, self._tick)
        self._alert_at: float | None = None

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        road = self.link.road
        self._watchers[watcher] = None
        road.wire.subscribe(self._channel, self._on_message, self._alert_all)
        if self._alert_at is None:
            self._alert_at = road.loop.time() + road.timing.renew_after
            self._alarm.ring_by(min(self._alert_at, road.loop.time() + _LONGEST_TICK))
        return lambda: self._watchers.pop(watcher, None)

    def end_if_unwatched(self) -> None:
        if not self._watchers:
            self._end()

    def _end(self) -> None:
        self._alert_at = None
        self._alarm.cancel()
        self.rota.forget()
        self.link.road.wire.unsubscribe(self._channel, self._on_message)

    def _tick(self) -> None:
        road, now = self.link.road, self.link.road.loop.time()
        if self._alert_at is None or not self._watchers or self.link.is_closed:
            self._end()
            self._alert_all()
            return
        if now >= self._alert_at - 0.001:
            self._alert_at = now + road.timing.renew_after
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
            news = json.loads(message)
            ready = [(unescape(kind), int(delay) / 1000) for kind, delay in news.get("ready", {}).items()]
            ended = [unescape(command_id) for command_id in news.get("ended", ())]
            left = [
                (unescape(kind), None if due is False else int(due) / 1000, str(taker))
                for kind, (due, taker) in news.get("left", {}).items()
            ]
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            logger.warning("Ignored a message on %s that keyedlock did not send.", self._channel)
            return
        for command_type, due, taker in left:
            self.rota.on_taken(command_type, due, taker)
        for command_type, delay in ready:
            self.rota.on_ready(command_type, delay)
        for watcher in list(self._watchers):
            for command_id in ended:
                watcher.on_ended(command_id)
