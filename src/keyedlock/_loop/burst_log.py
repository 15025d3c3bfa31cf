"""Warnings that can come by the thousand, as when a lease that covers many holds runs out."""

import asyncio
import logging
from collections import Counter
from contextvars import Context

from keyedlock._api.events import logger

_LINES_PER_BURST = 5
_BURST_SECONDS = 5.0


class BurstLog:
    """Logs the first few warnings of each topic, and a count of those that follow within a few seconds."""

    def __init__(self, label: str, loop: asyncio.AbstractEventLoop) -> None:
        self._label = label
        self._loop = loop
        self._counts: Counter[str] = Counter()

    def would_show(self, topic: str) -> bool:
        """Say whether the next warning is logged, and so worth the work of wording it."""
        return self._counts[topic] < _LINES_PER_BURST

    def warn(self, topic: str, message: str, *args: object, error: BaseException | None = None) -> None:
        """Log `message % args`, as an error if there is one. `topic` is a plural, such as "lost holds"."""
        self._counts[topic] += 1
        count = self._counts[topic]
        if count == 1:
            self._loop.call_later(_BURST_SECONDS, self._end_burst, topic, context=Context())
        if count <= _LINES_PER_BURST:
            logger.log(logging.WARNING if error is None else logging.ERROR, message, *args, exc_info=error)
        elif count == _LINES_PER_BURST + 1:
            logger.warning("%s: there are more %s, which will be counted and not logged.", self._label, topic)

    def _end_burst(self, topic: str) -> None:
        if (count := self._counts.pop(topic)) > _LINES_PER_BURST:
            logger.warning("%s: there were %d %s in %g seconds.", self._label, count, topic, _BURST_SECONDS)
