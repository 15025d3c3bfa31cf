"""What a response says about the service's limits. A value that makes no sense counts as absent."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from keyedlock._api.checks import MAX_COUNT

# GitHub's window is this long. After a longer wait is cut to it, the next response says what is left of that.
_LONGEST_WAIT = 3600.0
# A reset that is further off than this makes no sense.
_ABSURD_RESET = 366 * 86400.0
# A reset of at least this is a time since the epoch. At a thousand times as much, it is in milliseconds.
_EARLIEST_DATE = 1e9
# A bucket refills at the same pace after it is full. Keep to that pace until the next response can be here.
_UNTIL_NEXT_RESPONSE = 10.0
# The part of a bucket that is left for calls we have not heard of yet. It costs no throughput, as the bucket
# refills no slower for it.
_RESERVE_ONE_IN = 4

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_SECONDS_IN = {"h": 3600.0, "ms": 1e-3, "m": 60.0, "s": 1.0, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_DURATION_PART = rf"({_NUMBER})({'|'.join(_SECONDS_IN)})"


class Allowance(NamedTuple):
    """What a service has left, for how many seconds that holds, and what it adds in each of them."""

    remaining: float
    resets_in: float
    refill: float


class LimitHeaders:
    """Reads one response's `headers`, which ignore case. `now` is this machine's time since the epoch."""

    def __init__(self, headers: Mapping[str, str], now: float) -> None:
        self._headers = headers
        # The service's dates are on its own clock. `Date` has its seconds, and ours adds the fraction.
        sent_at = _timestamp(self._text("date"))
        self._now = now if sent_at is None else min(max(now, sent_at), sent_at + 1)

    def is_refusal(self, status: int) -> bool:
        if status == 403:  # GitHub answers so both to too many calls and to a lack of rights.
            return self._number("x-ratelimit-remaining") == 0 or self.retry_after() is not None
        return status in (429, 503, 529)  # The last is Anthropic's "overloaded".

    def retry_after(self) -> float | None:
        seconds = (
            (self._number("retry-after-ms") or 0) / 1000
            or self._number("retry-after")
            or self._until(_timestamp(self._text("retry-after")))
        )
        return min(seconds, _LONGEST_WAIT) if seconds and seconds > 0 else None

    def calls_left(self) -> Allowance | None:
        return self._tightest([*self._windows(), *self._buckets("requests")])

    def tokens_left(self) -> Allowance | None:
        return self._tightest(self._buckets("tokens"))

    def _tightest(self, found: Iterable[Allowance | None]) -> Allowance | None:
        if self._number("age"):  # A cache has kept the response, so its counts are old.
            return None
        return min(filter(None, found), key=lambda each: (each.remaining, -each.resets_in), default=None)

    def _windows(self) -> Iterator[Allowance | None]:
        """Read GitHub's and the IETF's headers, whose allowance gets no more until it resets."""
        # This one counts only as a date. As a duration, some services mean seconds and some milliseconds.
        yield _allowance(self._number("x-ratelimit-remaining"), self._until(self._date("x-ratelimit-reset")))
        if self.retry_after() is not None:  # The IETF's draft has that override its own fields.
            return
        # The drafts up to 6 have a header for each figure, and draft 7 has them in one.
        resets_in = self._until(self._date("ratelimit-reset")) or self._number("ratelimit-reset")
        yield _allowance(self._number("ratelimit-remaining"), resets_in)
        figures = dict(re.findall(r"(\w+)=([^,]*)", self._text("ratelimit")))
        yield _allowance(_number(figures.get("remaining", "")), _number(figures.get("reset", "")))
        policies = _items(self._text("ratelimit-policy"))
        for name, state in _items(self._text("ratelimit")).items():
            if policies.get(name, {}).get("qu", "requests") in ("request", "requests"):
                yield _allowance(_number(state.get("r", "")), _number(state.get("t", "")))

    def _buckets(self, unit: str) -> Iterator[Allowance | None]:
        """Read OpenAI's and Anthropic's, whose allowance refills all the time, and resets when it is full."""
        yield _allowance(
            self._number(f"x-ratelimit-remaining-{unit}"),
            _duration(self._text(f"x-ratelimit-reset-{unit}")),
            depth=self._number(f"x-ratelimit-limit-{unit}"),
        )
        yield _allowance(
            self._number(f"anthropic-ratelimit-{unit}-remaining"),
            self._until(_timestamp(self._text(f"anthropic-ratelimit-{unit}-reset"))),
            depth=self._number(f"anthropic-ratelimit-{unit}-limit"),
        )

    def _text(self, name: str) -> str:
        return self._headers.get(name, "").strip()

    def _number(self, name: str) -> float | None:
        return _number(self._text(name))

    def _date(self, name: str) -> float | None:
        number = self._number(name)
        if number is None or number < _EARLIEST_DATE:
            return None
        return number if number < 1000 * _EARLIEST_DATE else number / 1000

    def _until(self, timestamp: float | None) -> float | None:
        return None if timestamp is None else timestamp - self._now


def _allowance(
    remaining: float | None, resets_in: float | None, depth: float | None = None
) -> Allowance | None:
    """Check and cap the figures of a window, or of a bucket that holds `depth`."""
    if remaining is None or remaining > MAX_COUNT or resets_in is None or not 0 < resets_in < _ABSURD_RESET:
        return None
    refill = 0.0
    if depth is not None:
        missing = max(1, depth - remaining - 0.5)  # `remaining` is rounded down, by a half on average.
        refill = min(missing / resets_in, MAX_COUNT)
        resets_in += _UNTIL_NEXT_RESPONSE
        remaining = max(0, remaining - min(depth, MAX_COUNT) // _RESERVE_ONE_IN)
    return Allowance(remaining, min(resets_in, _LONGEST_WAIT), refill)


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(_NUMBER, text) else None


def _duration(text: str) -> float | None:
    """Return the seconds in a duration as Go writes it, such as `6m0s` or `12ms`."""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return _number(text)
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(_DURATION_PART, text))


def _timestamp(text: str) -> float | None:
    """Return the seconds since the epoch of an HTTP date, or one of RFC 3339."""
    try:
        moment = datetime.fromisoformat(text) if text[:1].isdigit() else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _items(text: str) -> dict[str, dict[str, str]]:
    """Return the parameters of each item in a list such as `"hour";r=50;t=30, "day";r=900`."""
    items = {}
    for item in text.split(","):
        name, *parameters = (part.strip().replace('"', "") for part in item.split(";"))
        items[name] = dict(parameter.partition("=")[::2] for parameter in parameters)
    return items
