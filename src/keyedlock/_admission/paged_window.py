"""A window whose log is kept in a database, so that a decision reads only the part that it needs."""

import bisect
import itertools
import math
import operator
from typing import Any, Protocol, TypeAlias

from keyedlock._admission.window import WindowMeter
from keyedlock._api.rates import Window
from keyedlock._api.usage import Allowance

LogPage: TypeAlias = list[tuple[float, int]]

PAGE_LENGTH = 32
_MOST_PAGES_AT_ONCE = 256
_time_of = operator.itemgetter(0)


class LogPages(Protocol):
    """The middle of one window's log. A page is filed under the last time that it had when it was made."""

    def read(self, after: float, count: int) -> list[tuple[float, LogPage]]:
        """Return the first `count` stored pages that are filed under later times, as they are now."""

    def write(self, filed_under: float, page: LogPage | None) -> None:
        """Add or replace a page, or with `None` remove it."""


class PagedWindowMeter(WindowMeter):
    """It has the two ends of its log at hand, and counts all of it as used.

    The entries after `_gap_from`, up to and including `_gap_to`, are in `pages`.
    """

    __slots__ = ("_gap_from", "_gap_to", "_pages")

    def __init__(self, rate: Window, pages: LogPages, fields: dict[str, Any]) -> None:
        super().__init__(rate)
        self._pages = pages
        self._used = fields["used"]
        self._gap_from, self._gap_to = fields.get("gap", (0.0, 0.0))
        _fill(self, fields["log"])

    def ready_at(self, cost: int, now: float) -> float:
        self._read_enough(self.rate.n - cost, now)
        return super().ready_at(cost, now)

    def allowance(self, now: float) -> Allowance:
        self._read_enough(math.inf, now)
        return super().allowance(now)

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        if not self._gap_from < drawn_at <= self._gap_to:
            super().refund(amount, drawn_at, now)
            return
        for filed_under, page in self._pages.read(math.nextafter(drawn_at, -math.inf), 1):
            part = WindowMeter(self.rate)
            _fill(part, page)
            part.refund(amount, drawn_at, now)
            self._used += part._used  # From 0, so this is minus what was given back.
            self._pages.write(filed_under, _log_of(part))

    def forgettable_at(self) -> float:
        paged = self._gap_to + self.rate.per if self._gap_from < self._gap_to else -math.inf
        return max(paged, super().forgettable_at())

    def _read_enough(self, most_used: float, now: float) -> None:
        """Read on until all that has expired is before the gap, and at most `most_used` is not."""
        count = 1
        while self._gap_from < self._gap_to:
            front, back = _split(_log_of(self), self._gap_from)
            has_all_expired = front and front[-1][0] + self.rate.per > now
            if has_all_expired and self._used - sum(cost for _, cost in front) <= most_used:
                return
            pages = self._pages.read(self._gap_from, count)
            for filed_under, page in pages:
                front += page
                self._pages.write(filed_under, None)
            _fill(self, front + back)
            self._gap_from = pages[-1][0] if len(pages) == count else self._gap_to
            count = min(4 * count, _MOST_PAGES_AT_ONCE)


def dump_window(meter: WindowMeter, pages: LogPages) -> dict[str, Any]:
    """Return the fields for a `PagedWindowMeter`, having written all but the log's ends to `pages`."""
    log, gap_to = _log_of(meter), 0.0
    front, back = log[:PAGE_LENGTH], log[PAGE_LENGTH:]
    if isinstance(meter, PagedWindowMeter) and meter._gap_from < meter._gap_to:
        (front, back), gap_to = _split(log, meter._gap_from), meter._gap_to
    front_kept = PAGE_LENGTH if len(front) > 2 * PAGE_LENGTH else len(front)
    back_paged = max(0, len(back) - 1) // PAGE_LENGTH * PAGE_LENGTH
    for part in front[front_kept:], back[:back_paged]:
        for start in range(0, len(part), PAGE_LENGTH):
            page = part[start : start + PAGE_LENGTH]
            pages.write(page[-1][0], page)
            gap_to = max(page[-1][0], gap_to)
    fields = {"used": meter._used, "log": front[:front_kept] + back[back_paged:]}
    if gap_to:
        fields["gap"] = [front[front_kept - 1][0] if front else 0.0, gap_to]
    return fields


def _log_of(meter: WindowMeter) -> LogPage:
    return list(zip(itertools.chain(*meter._times), itertools.chain(*meter._costs), strict=True))


def _fill(meter: WindowMeter, log: LogPage) -> None:
    """Replace the entries at hand, and leave `_used` as it is."""
    meter._times = [[time for time, _ in log]] if log else []
    meter._costs = [[cost for _, cost in log]] if log else []
    meter._totals = list(map(sum, meter._costs))


def _split(log: LogPage, time: float) -> tuple[LogPage, LogPage]:
    index = bisect.bisect_right(log, time, key=_time_of)
    return log[:index], log[index:]
