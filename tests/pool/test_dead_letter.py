"""`process` with `dead_letter`."""

import asyncio

import pytest

from keyedlock import Closed, HoldLost, KeyedLock, KeyedPool, Limiter, MemoryBackend, Retry, Semaphore
from tests.pool.helpers import echo, end_holds
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


def first(item):
    return item[0]


class Work:
    """A handler for which an item with "!" is bad, and a dead letter. Each takes a second."""

    def __init__(self):
        self.started, self.done, self.parked = {}, [], {}

    async def handle(self, item):
        self.started.setdefault(item, now())
        await asyncio.sleep(100 if "slow" in item else 1)
        if "!" in item:
            raise ValueError(item)
        self.done.append(item)

    async def park(self, item, error):
        await asyncio.sleep(1)
        self.parked[item] = type(error)

    def process(self, pool, items, **changes):
        options = {"fn": self.handle, "key": first, "dead_letter": self.park}
        return pool.process(items, **options | changes)


@pytest.fixture
def work():
    return Work()


@pytest.mark.parametrize("holds", [{}, {"lock": KeyedLock()}, {"limiter": Semaphore(9)}])
async def test_a_bad_item_is_parked_before_its_key_goes_on(work, holds):
    events = []
    pool = KeyedPool(retry=Retry(2, delay=0), on_event=events.append, **holds)
    outcomes = await work.process(pool, ["a!", "a2", "b1"])
    assert [each.ok for each in outcomes] == [False, True, True]
    assert type(outcomes[0].error) is ValueError
    assert work.parked == {"a!": ValueError}
    assert work.started == {"a!": 0, "b1": 0, "a2": 3}
    assert [event.key for event in events if event.kind == "error"] == ["a"]


async def test_an_outage_is_waited_out_and_only_the_bad_item_is_parked(work):
    async def handle(item):
        if now() < 3600:
            raise ConnectionError
        await work.handle(item)

    pool = KeyedPool(retry=[Retry(None, on=ConnectionError), Retry(3)])
    await work.process(pool, ["a1", "a!", "a3"], fn=handle)
    assert (work.done, work.parked) == (["a1", "a3"], {"a!": ValueError})


async def test_an_item_whose_key_cannot_be_read_is_parked(work):
    await work.process(KeyedPool(), ["a1", "", "a2"])
    assert (work.done, work.parked) == (["a1", "a2"], {"": IndexError})


@pytest.mark.parametrize("holds", [{}, {"lock": KeyedLock()}])
async def test_a_dead_letter_that_fails_stops_the_batch(work, holds):
    async def park(item, error):
        raise OSError("full")

    async def handle(item):
        if item == "c1":
            raise ConnectionError
        await work.handle(item)

    pool = KeyedPool(retry=Retry(None, on=ConnectionError), **holds)
    with pytest.raises(OSError, match="item 0 of the batch is neither done nor parked") as caught:
        await work.process(pool, ["a!", "a2", "b slow", "b2", "c1"], fn=handle, dead_letter=park)
    assert type(caught.value.__context__) is ValueError
    assert (list(work.started), work.done, pool.pending) == (["a!", "b slow"], ["b slow"], 0)


async def no_arguments():
    raise AssertionError


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"fn": lambda item: None}, "must be async"),
        ({"fn": no_arguments}, r"fn must take \(item\)"),
        ({"key": lambda: "k"}, r"key must take \(item\)"),
        ({"dead_letter": lambda item, error: None}, "must be async"),
        ({"dead_letter": echo}, r"dead_letter must take \(item, error\)"),
        ({"dead_letter": "topic"}, "dead_letter must be a function"),
        ({"on_failure": "skip"}, "not both"),
    ],
)
async def test_a_mistake_in_the_wiring_parks_nothing(work, changes, text):
    with pytest.raises((TypeError, ValueError), match=text):
        await work.process(KeyedPool(retry=Retry(2)), ["a!", "b!"], **changes)
    assert not work.parked


@pytest.mark.parametrize(
    "options",
    [
        {"retry": Retry(2, on=lambda error: 1 / 0)},
        {"retry": Retry(2, delay=lambda attempt, error: 1 / 0)},
        {"limiter": Semaphore(1), "limiter_key": lambda key: 1 / 0},
    ],
)
async def test_an_error_in_a_function_of_the_pool_parks_nothing(work, options):
    with pytest.raises(ZeroDivisionError):
        await work.process(KeyedPool(**options), ["a!"])
    assert not work.parked


@pytest.mark.parametrize("option", ["lock", "limiter"])
async def test_a_closed_lock_or_limiter_parks_nothing(work, option):
    primitive = KeyedLock() if option == "lock" else Limiter(concurrency=1)
    await primitive.aclose()
    with pytest.raises(Closed):
        await work.process(KeyedPool(**{option: primitive}), ["a1", "b1"])
    assert not work.parked


@pytest.mark.parametrize("option", ["lock", "limiter"])
async def test_a_lost_hold_parks_nothing(work, option):
    backend = MemoryBackend()
    primitive = (
        KeyedLock(name="n", backend=backend) if option == "lock" else Semaphore(1, name="n", backend=backend)
    )
    asyncio.get_running_loop().call_later(5, end_holds, backend)
    with pytest.raises(HoldLost):
        await work.process(KeyedPool(**{option: primitive}), ["a slow"])
    assert not work.parked


@pytest.mark.parametrize("holds", [{"lock": KeyedLock(max_hold=5)}, {"limiter": Semaphore(1, max_hold=5)}])
async def test_an_item_that_outlasts_max_hold_is_parked(work, holds):
    await work.process(KeyedPool(**holds), ["a slow", "a2"])
    assert (work.done, work.parked) == (["a2"], {"a slow": HoldLost})


@pytest.mark.parametrize("during", ["fn", "dead_letter"])
async def test_what_a_closing_pool_cancels_does_not_count_as_parked(work, during):
    async def interrupted(*_):
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            if during == "fn":
                raise OSError from None

    pool = KeyedPool()
    batch = asyncio.create_task(work.process(pool, ["a!"], **{during: interrupted}))
    await asyncio.sleep(2)
    with pytest.raises(TimeoutError):
        await pool.aclose(0)
    with pytest.raises(Closed):
        await batch
    assert not work.parked


async def test_an_item_whose_handler_awaits_something_cancelled_is_retried_and_not_parked():
    work, answers = Work(), [asyncio.Future(), asyncio.Future()]
    answers[0].cancel()
    answers[1].set_result(None)
    [outcome] = await work.process(KeyedPool(retry=Retry(2)), ["a"], fn=lambda item: answers.pop(0))
    assert outcome.ok
    assert not work.parked
