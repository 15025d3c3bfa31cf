"""What a `Window` remembers about one key: a log of what was drawn when, with one entry per instant."""

import bisect
import itertools
import math
import operator
from typing import Any, NamedTuple, Protocol, TypeAlias

from keyedlock._api.rates import Window
from keyedlock._api.usage import Allowance

_BLOCK_SIZE = 1024


LogPage: TypeAlias = list[tuple[float, int]]

# Every decision rewrites about a page from each end of the log. Any length can be read.
PAGE_LENGTH = 16
_MOST_PAGES_AT_ONCE = 512
_time_of = operator.itemgetter(0)


class Carried(NamedTuple):
    """What a meter still counts for the rate that took its place, when that next falls, and when it ends."""

    amount: int
    falls_at: float
    ends_at: float


class WindowMeter:
    """The log is kept in blocks, each with its total, so that no question has to walk all of it."""

    __slots__ = ("_costs", "_times", "_totals", "_used", "rate")

    def __init__(self, rate: Window) -> None:
        self.rate = rate
        self._times: list[list[float]] = []
        self._costs: list[list[int]] = []
        self._totals: list[int] = []
        self._used = 0

    def ready_at(self, cost: int, now: float) -> float:
        per = self.rate.per
        if self._times and self._times[0][0] + per <= now:
            self._forget_expired(now)
        excess = self._used + cost - self.rate.n
        if excess <= 0:
            return -math.inf
        if cost > self.rate.n:
            return math.inf  # Live limits have shrunk, and the waiter has yet to be turned away.
        if excess <= self._costs[0][0]:
            return self._times[0][0] + per
        before = [0, *itertools.accumulate(self._totals)]
        block = bisect.bisect_left(before, excess) - 1
        index = bisect.bisect_left(list(itertools.accumulate(self._costs[block])), excess - before[block])
        return self._times[block][index] + per

    def draw(self, cost: int, now: float, due: float) -> None:
        if not cost:
            return
        if self._times and self._times[-1][-1] == now:
            self._costs[-1][-1] += cost
        elif self._times and len(self._times[-1]) < _BLOCK_SIZE:
            self._times[-1].append(now)
            self._costs[-1].append(cost)
        else:
            self._times.append([now])
            self._costs.append([cost])
            self._totals.append(0)
        self._totals[-1] += cost
        self._used += cost

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        block = bisect.bisect_left(self._times, drawn_at, key=lambda times: times[-1])
        if block == len(self._times):
            return
        index = bisect.bisect_left(self._times[block], drawn_at)
        if self._times[block][index] == drawn_at:
            amount = min(amount, self._costs[block][index])  # After a reset, the entry is another draw's.
            self._costs[block][index] -= amount
            self._totals[block] -= amount
            self._used -= amount
            if not self._costs[block][index]:
                self._remove(block, index, index + 1)

    def allowance(self, now: float) -> Allowance:
        self._forget_expired(now)
        return Allowance(self.rate.n - self._used, self.forgettable_at() - now if self._times else None)

    def forgettable_at(self) -> float:
        return self._times[-1][-1] + self.rate.per if self._times else -math.inf

    def carried(self, heir: Window, now: float) -> Carried | None:
        """Each draw counts for its own period, and all stop counting one of `heir`'s after the last."""
        _, whole_in = self.allowance(now)
        ends_at = now + whole_in - max(0, self.rate.per - heir.per) if whole_in else now
        if ends_at <= now:
            return None
        falls_at = self.ready_at(self.rate.n - self._used + 1, now)
        return Carried(self._used, min(falls_at, ends_at), ends_at)

    def _forget_expired(self, now: float) -> None:
        per = self.rate.per
        while self._times and self._times[0][0] + per <= now:
            times, count = self._times[0], 1
            if times[-1] + per <= now:
                count = len(times)
            else:
                while times[count] + per <= now:
                    count += 1
            expired = self._totals[0] if count == len(times) else sum(self._costs[0][:count])
            self._totals[0] -= expired
            self._used -= expired
            self._remove(0, 0, count)

    def _remove(self, block: int, first: int, end: int) -> None:
        del self._times[block][first:end], self._costs[block][first:end]
        if not self._times[block]:
            del self._times[block], self._costs[block], self._totals[block]


class LogPages(Protocol):
    """The middle of one window's log. A page is filed under the last time that it had when it was made."""

    def read(self, after: float, count: int) -> list[tuple[float, LogPage]]:
        """Return the first `count` stored pages that are filed under later times, as they are now."""

    def write(self, filed_under: float, page: LogPage | None) -> None:
        """Add or replace a page, or with `None` remove it."""


class PagedWindowMeter(WindowMeter):
    """A window in a database, so that a decision reads only the part of the log that it needs.

    It has the two ends of its log at hand, and counts all of it as used. The entries after `_gap_from`, up to
    and including `_gap_to`, are in `pages`.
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
