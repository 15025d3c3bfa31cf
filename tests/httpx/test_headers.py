"""What is read from each provider's headers, and that no value in them raises."""

import math
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyedlock import Limiter, Window
from keyedlock.httpx._headers import LimitHeaders

NOW = 1_800_000_000  # 2027-01-15T08:00:00Z


def date(seconds):
    return formatdate(NOW + seconds, usegmt=True)


def github(remaining, reset):
    return {"x-ratelimit-remaining": str(remaining), "x-ratelimit-reset": str(reset)}


def openai(limit, remaining, reset, unit="requests"):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{name}-{unit}": str(value) for name, value in values.items()}


def anthropic(limit, remaining, reset, unit="requests"):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"anthropic-ratelimit-{unit}-{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "0.5"}, 0.5),
        ({"retry-after": "1", "retry-after-ms": "20"}, 0.02),
        ({"retry-after": "1", "retry-after-ms": "soon"}, 1),
        ({"retry-after": date(90)}, 90),
        ({"retry-after": "Friday, 15-Jan-27 08:01:30 GMT"}, 90),
        ({"retry-after": "Fri Jan 15 08:01:30 2027"}, 90),
        ({"retry-after": date(590), "date": date(500)}, 90),
        ({"retry-after": date(-410), "date": date(-500)}, 89),
        ({"retry-after": date(90), "date": "today"}, 90),
        ({"retry-after": "9" * 400}, 3600),
        *(({"retry-after": text}, None) for text in ["", "0", "-1", "nan", "inf", "1, 2", "٣", date(-1)]),
    ],
)
def test_retry_after(headers, seconds):
    assert LimitHeaders(headers, NOW).retry_after() == seconds


@pytest.mark.parametrize(
    ("status", "headers", "is_refusal"),
    [
        *((status, {}, True) for status in (429, 503, 529)),
        *((status, {"retry-after": "5"}, False) for status in (202, 301, 500)),
        (403, github(0, NOW + 9), True),
        (403, {"retry-after": "60"}, True),
        (403, github(4999, NOW + 9), False),
        (200, github(0, NOW + 9), False),
    ],
)
def test_what_counts_as_a_refusal(status, headers, is_refusal):
    assert LimitHeaders(headers, NOW).is_refusal(status) == is_refusal


@pytest.mark.parametrize(
    ("headers", "left"),
    [
        ({}, None),
        (github(12, NOW + 40), (12, 40, 0)),
        (github(12, NOW + 540) | {"date": date(500)}, (12, 40, 0)),
        (github(0, NOW + 86400), (0, 3600, 0)),
        (github(0, NOW - 1), None),
        (github(0, NOW * 1000), None),
        (github(12, NOW + 40) | {"age": "30"}, None),
        ({"ratelimit": '"default";r=50;t=30'}, (50, 30, 0)),
        ({"ratelimit": '"day";r=900;t=3000, "minute"; r=5; t=9;pk=:YQ==:'}, (5, 9, 0)),
        ({"ratelimit": '"minute";r=0;t=9, "day";r=0;t=3000'}, (0, 3000, 0)),
        ({"ratelimit": '"default";r=50'}, None),
        ({"ratelimit": '"a";r=0;t=30', "ratelimit-policy": '"a";q=9;qu="content-bytes"'}, None),
        ({"ratelimit": '"default";r=0;t=30', "retry-after": "2"}, None),
        ({"ratelimit-remaining": "4", "ratelimit-reset": "8"}, (4, 8, 0)),
        ({"ratelimit": "limit=10, remaining=4, reset=8"}, (4, 8, 0)),
        ({"ratelimit-remaining": "4", "ratelimit-reset": str(NOW + 8)}, (4, 8, 0)),
        ({"ratelimit-remaining": "4", "ratelimit-reset": str(NOW - 8)}, None),
        (github(12, (NOW + 40) * 1000), (12, 40, 0)),
        (github(0, 900), None),  # Some services mean seconds, and some milliseconds.
        (openai(5000, 4999, "12ms"), (3749, 10.012, 1 / 0.012)),
        (openai(60, 0, "59.5s"), (0, 69.5, 1)),
        (openai(10_000, 0, "23h59m55.68s"), (0, 3600, 10_000 / 86400)),
        (openai("", 3, "6m0s"), (3, 360, 0)),
        (openai(-1, -1, 0), None),  # As Azure sends.
        (anthropic(50, 20, "2027-01-15T08:00:36Z"), (8, 46, 29.5 / 36)),
        (anthropic(50, 20, "2027-01-15T07:00:00Z"), None),
    ],
)
def test_calls_left(headers, left):
    assert LimitHeaders(headers, NOW).calls_left() == pytest.approx(left)


@pytest.mark.parametrize(
    "headers", [openai(9000, 3000, "40s", "tokens"), anthropic(9000, 3000, "2027-01-15T08:00:40Z", "tokens")]
)
def test_tokens_are_kept_apart_from_calls(headers):
    assert LimitHeaders(headers, NOW).tokens_left() == pytest.approx((750, 50, 150), rel=0.001)
    assert LimitHeaders(headers, NOW).calls_left() is None


async def test_our_own_headers_are_read():
    limiter = Limiter(Window(5, per=60))
    async with limiter():
        headers = {name.lower(): value for name, value in (await limiter.usage()).headers().items()}
    assert LimitHeaders(headers, NOW).calls_left() == (4, 60, 0)


NAMES = ["date", "retry-after", "retry-after-ms", "ratelimit", "ratelimit-policy"]
NAMES += [*github(0, 0), *openai(0, 0, 0), *anthropic(0, 0, 0)]
EXTREMES = ["0", "1", "9" * 400, f"0.{'0' * 320}1s", f"{'9' * 400}h", str(NOW + 5), "a;r=1;t=;=", date(5)]
EXTREMES += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59Z", f"Fri, 15 Jan {'9' * 30} 08:00:00 GMT"]


@settings(max_examples=40)
@given(st.fixed_dictionaries(dict.fromkeys(NAMES, st.sampled_from(EXTREMES) | st.text(max_size=8))))
def test_any_values_give_figures_that_a_hold_accepts(headers):
    read = LimitHeaders(headers, NOW)
    assert 0 < (read.retry_after() or 1) <= 3600
    if left := read.calls_left():
        assert all(math.isfinite(figure) and figure >= 0 for figure in left)
        assert left.resets_in <= 3600
