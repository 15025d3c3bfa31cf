"""The rates that a `Limiter` enforces, which hold no state, and the calendar that a `Quota` counts in."""

import functools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Literal, TypeAlias

from keyedlock._api import checks
from keyedlock._api.checks import Duration

Period: TypeAlias = Literal["hour", "day", "week", "month"]

_HOUR = 3600
# No period is longer than this, whatever daylight saving does to it.
LONGEST: dict[Period, int] = {"hour": 2 * _HOUR, "day": 26 * _HOUR, "week": 170 * _HOUR, "month": 746 * _HOUR}


def _count_per_period(kind: str, n: int, per: object) -> int:
    if isinstance(n, float) and isinstance(per, int | float) and 0 < n < 1 and 0 < per < float("inf"):
        raise TypeError(f"{kind}: n must be an int, not float. Write {kind}(1, per={per / n:g}).")
    return checks.count(f"{kind}: n", n)


def _freeze(rate: object, *, per_call: bool, **fields: object) -> None:
    vars(rate).update(fields, per_call=checks.flag(f"{type(rate).__name__}: per_call", per_call))


@dataclass(frozen=True, init=False)
class Window:
    """Never more than `n` in any span of `per`.

    With `per_call=True` a request draws 1, whatever its `cost`.
    """

    n: int
    per: float
    per_call: bool

    def __init__(self, n: int, *, per: Duration, per_call: bool = False) -> None:
        _freeze(
            self,
            n=_count_per_period("Window", n, per),
            per=checks.seconds("Window: per", per),
            per_call=per_call,
        )


@dataclass(frozen=True, init=False)
class Bucket:
    """Evenly spaced at `n` per `per`, and up to `burst` at once after a rest.

    With `per_call=True` a request draws 1, whatever its `cost`.
    """

    n: int
    per: float
    burst: int
    per_call: bool

    def __init__(self, n: int, *, per: Duration, burst: int = 1, per_call: bool = False) -> None:
        _freeze(
            self,
            n=_count_per_period("Bucket", n, per),
            per=checks.seconds("Bucket: per", per),
            burst=checks.count("Bucket: burst", burst),
            per_call=per_call,
        )


@dataclass(frozen=True, init=False)
class Reservoir:
    """Starts with `n`, and is reset to `refill` (by default `n`) once per `every`, counted from first use.

    With no `every`, only `Limiter.add` refills it. With `per_call=True` a request draws 1, whatever its
    `cost`.
    """

    n: int
    refill: int | None
    every: float | None
    per_call: bool

    def __init__(
        self, n: int, *, refill: int | None = None, every: Duration | None = None, per_call: bool = False
    ) -> None:
        n = checks.count("Reservoir: n", n, minimum=0)
        if every is not None:
            every = checks.seconds("Reservoir: every", every)
            refill = checks.count("Reservoir: refill", n if refill is None else refill)
        elif refill is not None:
            raise ValueError("Reservoir: refill needs every=, which says how often to refill.")
        _freeze(self, n=n, refill=refill, every=every, per_call=per_call)


@dataclass(frozen=True, init=False)
class Quota:
    """At most `n` in each calendar `"hour"`, `"day"`, `"week"` or `"month"` of the time zone `tz`.

    A week starts on Monday. It counts what was spent, so a new `n` applies at once. With `per_call=True` a
    request draws 1, whatever its `cost`.
    """

    n: int
    per: Period
    tz: str
    per_call: bool

    def __init__(self, n: int, per: Period = "day", tz: str = "UTC", per_call: bool = False) -> None:
        if not isinstance(per, str) or per not in LONGEST:
            kind = ValueError if isinstance(per, str) else TypeError
            raise kind(f"Quota: per must be 'hour', 'day', 'week' or 'month', not {per!r}.")
        if not isinstance(tz, str):
            raise TypeError(f"Quota: tz must be a name such as 'Europe/Paris', not {tz!r}.")
        zone_named(tz)
        _freeze(self, n=checks.count("Quota: n", n), per=per, tz=tz, per_call=per_call)


Rate: TypeAlias = Window | Bucket | Reservoir | Quota
"""Any limit that a `Limiter` takes."""


def largest_cost(rate: Rate) -> int | None:
    """Return the largest cost that could ever fit, or `None` if any could."""
    if rate.per_call:
        return None
    if isinstance(rate, Reservoir):
        return None if rate.refill is None else max(rate.n, rate.refill)
    return rate.burst if isinstance(rate, Bucket) else rate.n


def is_prepaid(rate: Rate) -> bool:
    """Say whether the rate is credit, which only `add` refills."""
    return isinstance(rate, Reservoir) and rate.every is None


def by_state_id(rates: Iterable[Rate]) -> dict[str, Rate]:
    """Name the state that each rate keeps. The ids are stored in Redis, so they cannot change.

    An id leaves out the amounts, so that a deploy that changes one goes on from what was already spent.
    """
    named: dict[str, Rate] = {}
    for rate in rates:
        if isinstance(rate, Reservoir):
            state_id = f"r{rate.every or 0.0!r}"
        elif isinstance(rate, Quota):
            # Like a reservoir's id, with the time zone in its decimals.
            state_id = f"r{LONGEST[rate.per]}.{zlib.crc32(rate.tz.encode()):010d}"
        else:
            state_id = f"{'w' if isinstance(rate, Window) else 'b'}{rate.per!r}"
        state_id += "c" * rate.per_call
        while state_id in named:
            state_id += "+"
        named[state_id] = rate
    return named


@functools.cache
def zone_named(name: str) -> tzinfo:
    """Return the time zone, or raise `ValueError`."""
    if name == "UTC":  # This one needs no database, which a slim image may lack.
        return UTC
    import zoneinfo  # Slow to import.

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"Quota: there is no time zone {name!r}. Give an IANA name such as 'Europe/Paris', "
            "and install tzdata if the system has no such names."
        ) from None


def period_around(moment: float, per: Period, zone_name: str) -> tuple[int, int]:
    """Return the start and the end of the period that `moment` is in. All are seconds since 1970."""
    zone, second = zone_named(zone_name), int(moment)
    local = datetime.fromtimestamp(second, zone)
    if per == "hour":
        # An hour that the clocks repeat counts twice.
        start = second - 60 * local.minute - local.second
        return start, start + _HOUR
    first = local.date()
    if per == "week":
        first -= timedelta(days=first.weekday())
    elif per == "month":
        first = first.replace(day=1)
    # Clocks that go back across midnight show a date whose period has ended.
    while _midnight(following := _next(first, per), zone) <= second:
        first = following
    return _midnight(first, zone), _midnight(following, zone)


def _next(first: date, per: Period) -> date:
    if per == "month":
        return (first + timedelta(days=31)).replace(day=1)
    return first + timedelta(days=7 if per == "week" else 1)


def _midnight(day: date, zone: tzinfo) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())
