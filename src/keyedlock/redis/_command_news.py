"""Hearing that a queue has new work, or that one of its commands has ended."""

import asyncio
import contextvars
import json
from collections.abc import Callable

from keyedlock._core.command_store import Watcher
from keyedlock._core.events import logger
from keyedlock.redis._command_layout import unescape
from keyedlock.redis._link import Link
from keyedlock.redis._listener import Listener

_LONGEST_TICK = 0.5


class News:
    """A subscription that lasts a little longer than its watchers, so that the next one finds it open.

    Pub/sub can lose a message, so watchers are also told to look for themselves three times a lease.
    """

    def __init__(self, link: Link, channel: str) -> None:
        self._link = link
        self._channel = channel
        self._watchers: dict[Watcher, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        self._watchers[watcher] = None
        if self._task is None or self._task.done():
            self._task = asyncio.Task(
                self._run(), name="keyedlock-redis-command-news", context=contextvars.Context()
            )
        return lambda: self._watchers.pop(watcher, None)

    async def aclose(self) -> None:
        if self._task is not None and not self._watchers:
            self._hurry.set()
            await asyncio.wait([self._task], timeout=_LONGEST_TICK)

    async def _run(self) -> None:
        link = self._link
        while self._watchers and not link.is_closed:
            listener = Listener(link.server, link.timing, self._channel, self._on_message, self._alert_all)
            listener.start()
            try:
                await self._keep_watch()
            finally:
                await listener.aclose()
        self._alert_all()

    async def _keep_watch(self) -> None:
        link = self._link
        alert_at = link.loop.time() + link.timing.renew_after
        while self._watchers and not link.is_closed:
            self._hurry.clear()
            tick = link.loop.call_later(min(_LONGEST_TICK, link.timing.renew_after), self._hurry.set)
            await self._hurry.wait()
            tick.cancel()
            if link.loop.time() >= alert_at - 0.001:
                alert_at = link.loop.time() + link.timing.renew_after
                self._alert_all()

    def _alert_all(self) -> None:
        for watcher in list(self._watchers):
            watcher.on_ready(None, 0)
            watcher.on_ended(None)

    def _on_message(self, message: str) -> None:
        try:
            news = json.loads(message)
            ready = [(unescape(kind), int(delay) / 1000) for kind, delay in news.get("ready", {}).items()]
            ended = [unescape(command_id) for command_id in news.get("ended", ())]
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            logger.warning("Ignored a message on %s that keyedlock did not send.", self._channel)
            return
        for watcher in list(self._watchers):
            for command_type, delay in ready:
                watcher.on_ready(command_type, delay)
            for command_id in ended:
                watcher.on_ended(command_id)
