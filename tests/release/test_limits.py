"""Live limits, quotas and booked grants, on a key that both versions use.

Whoever gives a slot back admits the next waiter, so each version judges the other's requests.
"""

import asyncio
import time
from urllib.parse import urlsplit

import pytest

from tests.release.conftest import only_on_redis
from tests.release.programs import OneKey
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow

QUOTA = "Quota(10, 'month')"
PERIODIC = ["Window(10, per={})", "Bucket(1, per={}, burst=10)", "Reservoir(10, every={})"]


async def test_fixed_limits_holds_and_places_are_kept_while_live_limits_change(sides):
    fixed, live = sides[0].puppet(OneKey, 1), sides[1].puppet(OneKey, 1, ["Window(100, per=600)"], True)
    await fixed.queue()
    await live.queue(label="é\n")
    await fixed.queue()
    await live.queue(label="last")

    await live.change(3, ["Window(100, per=600)"])
    # There is a third slot by the live limits, and none by those of the waiter that is now the head.
    status = await fixed.status()
    assert (status["labels"], status["waiting"]) == ([None, "é\n"], 2)

    tokens = [await each.release() for each in (fixed, live, fixed, live)]
    assert tokens == sorted(tokens)
    assert await live.left() == 98


async def test_new_limits_admit_and_refuse_the_others_waiters(sides):
    waiter, changer = (side.puppet(OneKey, 1, [QUOTA], True) for side in sides)
    await changer.queue()
    await waiter.queue(cost=8)
    await waiter.queue(cost=3)
    await changer.change(2, ["Quota(5, 'month')"])
    assert await waiter.release() == "never fits"
    assert await waiter.release() > await changer.release()
    assert await changer.left() == 1


async def test_a_waiter_with_live_limits_takes_the_others_grant_as_it_is(sides):
    holder, waiter = (side.puppet(OneKey, 1, [], True) for side in sides)
    await holder.queue()
    await waiter.queue()
    waiter.child.suspend()
    await holder.release()
    [granted] = (await holder.status())["tokens"]
    waiter.child.resume()
    assert await waiter.release() == granted


async def test_a_quota_is_counted_once_and_holds_back_either(sides):
    first, second = (side.puppet(OneKey, 1, [QUOTA]) for side in sides)
    await first.queue(cost=4)
    await second.queue(cost=4)
    await first.queue(cost=3)
    assert await first.release() < await second.release()
    assert await second.status() == {"tokens": [], "labels": [], "waiting": 1}
    assert [await first.left(), await second.left()] == [2, 2]


@pytest.mark.parametrize("rate", PERIODIC)
async def test_the_release_shares_each_period_that_our_live_rate_has_had(versions, rate):
    ours = versions["ours"].puppet(OneKey, None, [rate.format(600)], True)
    old, new = (versions["release"].puppet(OneKey, None, [rate.format(per)], True) for per in (600, 900))
    await ours.queue(cost=4)
    await ours.change(None, [rate.format(900)])
    await ours.queue(cost=1)
    assert await ours.left() == 5
    assert [await old.left(), await new.left()] == [6, 9 if "Window" in rate else 5]
    await new.queue(cost=3)
    assert await ours.left() == 2
    assert (await versions["release"].inspect("ls"))["damaged"] == []
    [key] = (await versions["ours"].inspect("ls"))["keys"]
    assert [each["period"] for each in key["rates"]] == [600, 900]


async def test_the_release_shares_a_first_fill_that_has_moved_to_a_new_period(versions):
    rate = "Reservoir(10, refill=1, every={})"
    ours = versions["ours"].puppet(OneKey, None, [rate.format(600)], True)
    old, new = (versions["release"].puppet(OneKey, None, [rate.format(per)], True) for per in (600, 900))
    await old.queue(cost=1)
    await ours.queue(cost=2)
    await old.queue(cost=1)
    await ours.change(None, [rate.format(900)])
    await ours.queue(cost=1)
    await new.queue(cost=3)
    await ours.change(None, [rate.format(1200)])
    await ours.queue(cost=1)
    assert await ours.left() == 1
    for version in "ours", "release":
        listing = await versions[version].inspect("ls")
        assert listing["damaged"] == []
        [key] = listing["keys"]
        assert [each["period"] for each in key["rates"]] == [1200]


@pytest.mark.parametrize(
    "rate", ["Window({0}, per=600)", "Quota({0}, 'month')", "Bucket(1, per=600, burst={0})", "Reservoir({0})"]
)
async def test_rates_of_one_period_are_shared_in_the_order_of_their_list(sides, versions, rate):
    first, second = (side.puppet(OneKey, None, [rate.format(100), rate.format(10)]) for side in sides)
    await first.queue(cost=4)
    await second.queue(cost=3)
    assert await versions["ours"].puppet(OneKey, None, [rate.format(10)]).left() == 3
    for each in first, second:
        await each.queue(cost=4)
    assert (await first.status())["waiting"] == 2


async def test_a_grant_that_is_never_used_is_refunded_to_its_quota(sides, tmp_path):
    holder, waiter = (side.puppet(OneKey, 1, [QUOTA]) for side in sides)
    await holder.queue(cost=1)
    await waiter.queue(cost=3)
    await waiter.cancel_unaware(str(tmp_path / "granted"))
    await holder.release()
    assert await holder.left() == 6
    (tmp_path / "granted").touch()
    await waiter.child.receive()
    assert await holder.left() == 9


@only_on_redis
@pytest.mark.parametrize("rate", ["Bucket(50, per=1)", "Window(2, per=0.04)"], ids=["bucket", "window"])
async def test_a_rate_is_shared_with_grants_booked_across_a_slow_link(sides, proxy, rate):
    proxy.delay(0.05)
    far, near = sides[0].puppet(OneKey, None, [rate], url=proxy.url), sides[1].puppet(OneKey, None, [rate])
    await asyncio.gather(far.status(), near.status())
    began = time.time()
    far_jobs, near_jobs = await asyncio.gather(far.work(45), near.work(20))
    starts = sorted(start for start, _ in far_jobs + near_jobs)
    assert all(at - began >= (number - 1) * 0.02 - 0.01 for number, at in enumerate(starts))
    # A token is the time of the decision. Without booking, work starts one way of the link after it.
    assert max(start - token / 1e6 for start, token in far_jobs) > 0.1


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize("rate", ["Bucket(50, per=1)", "Window(3, per=0.06)"], ids=["bucket", "window"])
async def test_the_release_starts_nothing_early_on_a_key_that_we_book_on_postgres(versions, url, rate):
    port = urlsplit(url).port
    with Proxy(port) as proxy:
        far = versions["ours"].puppet(OneKey, None, [rate], url=url.replace(f":{port}", f":{proxy.port}"))
        near = versions["release"].puppet(OneKey, None, [rate])
        await asyncio.gather(far.status(), near.status())
        proxy.delay(0.03)
        began = time.time()
        booking = asyncio.ensure_future(far.work(46))
        near_jobs = [job for _ in range(10) for job in await near.work(2)]
        far_jobs = await booking
    starts = sorted(start for start, _ in far_jobs + near_jobs)
    assert all(at - began >= (number - 2) * 0.02 - 0.01 for number, at in enumerate(starts))
    assert max(start - token / 1e6 for start, token in far_jobs) > 0.15


async def test_the_inspector_reads_such_a_key(sides):
    writer = sides[0].puppet(OneKey, 1, ["Window(10, per=600)", QUOTA], True)
    await writer.queue(cost=3, label="request 7")
    await writer.queue(label="request 8")
    listing = await sides[1].inspect("ls")
    assert listing["damaged"] == []
    [key] = listing["keys"]
    assert [each["label"] for each in key["holders"] + key["waiters"]] == ["request 7", "request 8"]
    rates = {rate["kind"]: rate for rate in key["rates"]}
    assert (rates["window"]["used"], rates["quota"]["remaining"]) == (3, 7)


async def test_the_release_passes_over_what_a_key_has_learnt_and_keeps_its_pause(versions):
    ours, release = (
        versions[name].puppet(OneKey, 3, ["Window(10, per=600)"]) for name in ("ours", "release")
    )
    await release.queue()
    await ours.queue()
    await ours.tell("observe", 0, 600)
    await release.queue()
    assert await release.release() < await release.release()
    await ours.tell("back_off", 600)
    await release.queue()
    assert (await release.status())["waiting"] == 1
    assert (await versions["release"].inspect("ls"))["damaged"] == []
    await ours.reset()
    assert await ours.release() < await release.release()
    assert await release.left() == 9


async def test_a_reset_finds_a_first_fill_that_the_release_stored(versions):
    rates = ["Reservoir(10, refill=1, every=600)"]
    ours, release = (versions[name].puppet(OneKey, None, rates) for name in ("ours", "release"))
    await release.queue(cost=4)
    await ours.reset()
    await release.queue(cost=3)
    assert await release.left() == 7
    assert (await versions["ours"].inspect("reset", "n", "k"))["reset"]
    assert await release.left() == 10
