"""Calendar periods, and what a quota counts in them."""

import asyncio
import itertools
import time
from datetime import datetime

import pytest

from keyedlock import Limiter, Quota
from keyedlock._api.rates import LONGEST, period_around
from tests.support.calls import echo
from tests.support.clock import VirtualLoop


def moment(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("per", "zone", "start", "end"),
    [
        ("day", "UTC", "2028-02-28T00:00Z", "2028-02-29T00:00Z"),
        ("day", "Europe/Paris", "2027-03-28T00:00+01:00", "2027-03-29T00:00+02:00"),
        ("day", "America/New_York", "2027-11-07T00:00-04:00", "2027-11-08T00:00-05:00"),
        ("day", "America/Santiago", "2024-09-08T01:00-03:00", "2024-09-09T00:00-03:00"),  # No midnight.
        ("day", "America/Havana", "2024-11-03T00:00-04:00", "2024-11-04T00:00-05:00"),  # Two midnights.
        ("hour", "America/New_York", "2027-11-07T01:00-04:00", "2027-11-07T01:00-05:00"),
        ("hour", "America/New_York", "2027-11-07T01:00-05:00", "2027-11-07T02:00-05:00"),
        ("hour", "Asia/Kathmandu", "2027-01-01T10:00+05:45", "2027-01-01T11:00+05:45"),
        ("week", "Europe/Paris", "2027-10-25T00:00+02:00", "2027-11-01T00:00+01:00"),
        ("month", "UTC", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("month", "Asia/Tokyo", "2027-12-01T00:00+09:00", "2028-01-01T00:00+09:00"),
    ],
)
def test_a_period_runs_from_its_first_moment_to_its_last(per, zone, start, end):
    start, end = moment(start), moment(end)
    for inside in start, (start + end) / 2, end - 0.001:
        assert period_around(inside, per, zone) == (start, end)


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/Santiago", "America/Havana", "Antarctica/Troll"])
@pytest.mark.parametrize("per", LONGEST)
def test_a_year_of_periods_has_no_gap_and_none_is_too_long(per, zone):
    periods = [period_around(moment("2027-01-01T00:00Z"), per, zone)]
    while periods[-1][1] < moment("2028-01-02T00:00Z"):
        periods.append(period_around(periods[-1][1], per, zone))
    assert all(earlier[1] == later[0] for earlier, later in itertools.pairwise(periods))
    assert all(0 < end - start <= LONGEST[per] for start, end in periods)


def test_a_backlog_starts_at_each_local_midnight_across_a_change_of_the_clocks(monkeypatch):
    began = moment("2027-03-26T12:00+01:00")
    monkeypatch.setattr(time, "time", lambda: began)

    async def main():
        loop, limiter = asyncio.get_running_loop(), Limiter(Quota(2, tz="Europe/Paris"))
        origin = loop.time()

        async def now():
            return round(began + loop.time() - origin)

        return await asyncio.gather(*(limiter.submit("k", now) for _ in range(8)))

    midnights = ["2027-03-27T00:00+01:00", "2027-03-28T00:00+01:00", "2027-03-29T00:00+02:00"]
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(main()) == [at for at in [began, *map(moment, midnights)] for _ in range(2)]


async def test_a_new_amount_applies_at_once_to_what_was_spent(connect):
    small, large = (Limiter(Quota(n, "month"), name="n", backend=connect()) for n in (5, 8))
    await small.run("k", echo, cost=5)
    assert await small.try_acquire("k") is None
    await large.run("k", echo, cost=3, timeout=0)
    assert await large.try_acquire("k") is None


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"n": 0}, ValueError),
        ({"per": "year"}, ValueError),
        ({"per": 86_400}, TypeError),
        ({"tz": "Mars/Olympus"}, ValueError),
        ({"tz": "../etc"}, ValueError),
        ({"tz": ""}, ValueError),
        ({"tz": 2}, TypeError),
        ({"per_call": 1}, TypeError),
    ],
)
def test_a_bad_argument_is_refused(arguments, error):
    with pytest.raises(error, match="Quota"):
        Quota(**{"n": 1} | arguments)
