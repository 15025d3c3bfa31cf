"""The calendar periods that a `Quota` counts in. Times are seconds since 1970."""

import functools
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Literal, TypeAlias

Period: TypeAlias = Literal["hour", "day", "week", "month"]

_HOUR = 3600
# No period is longer than this, whatever daylight saving does to it.
LONGEST: dict[Period, int] = {"hour": 2 * _HOUR, "day": 26 * _HOUR, "week": 170 * _HOUR, "month": 746 * _HOUR}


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
    """Return the start and the end of the period that `moment` is in. A week starts on Monday."""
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
