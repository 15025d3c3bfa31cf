"""A hold of the consumer's limiter that is lost while the handler runs."""

import asyncio

import pytest

from keyedlock import HoldLost, KeyedLock, MemoryBackend, Retry, Semaphore
from keyedlock.redis import RedisBackend
from keyedlock.testing import override_backend
from tests.kafka.support import Handler, on_aiokafka
from tests.support.waiting import eventually

pytestmark = on_aiokafka  # The client plays no part.


class Parked(list):
    async def __call__(self, record, error):
        self.append((record.offset, type(error)))


def lose_holds(backend):
    with override_backend(backend, MemoryBackend()):
        pass


@pytest.mark.parametrize("disguises", [False, True], ids=["cancelled", "an error of its own"])
async def test_an_interrupted_batch_runs_again_in_order_and_spends_no_attempt(topic, disguises):
    await topic.fill("aaa")
    calls, parked, events, backend = [], Parked(), [], MemoryBackend()

    async def handle(records):
        calls.append([record.offset for record in records])
        if len(calls) <= 2:
            lose_holds(backend)
            try:
                await asyncio.Event().wait()
            finally:
                if disguises:
                    raise ConnectionError
        if len(calls) == 3:
            raise OSError

    options = {"retry": Retry(2, delay=0), "dead_letter": parked, "on_event": events.append}
    topic.start(handle, batch=2, limiter=Semaphore(1, name="calls", backend=backend), **options)
    await topic.until_committed(3)
    assert (calls, parked) == ([[0, 1]] * 4 + [[2]], [])
    kinds = [event.kind for event in events]
    assert (kinds.count("queued"), kinds.count("acquired"), kinds.count("retry")) == (9, 9, 1)


async def test_an_outage_under_a_running_handler_does_not_end_the_run(topic, own_redis):
    await topic.fill("aa")
    handler = Handler(held="a")
    async with RedisBackend(own_redis.url, lease=1) as backend:
        consumer, run = topic.start(handler, limiter=Semaphore(1, name="calls", backend=backend))
        await eventually(lambda: handler.started)
        own_redis.suspend()
        await eventually(lambda: handler.cancelled)
        own_redis.resume()
        handler.release("a")
        await eventually(lambda: run.done() or len(handler.finished) == 2)
        await consumer.aclose()
        await run
    assert handler.finished == [0, 1]


async def test_a_record_that_is_interrupted_during_a_stop_is_left_for_the_next_consumer(topic):
    await topic.fill("a")
    handler, parked, backend = Handler(held="a"), Parked(), MemoryBackend()

    async def handle(record):
        closing.append(asyncio.create_task(consumer.aclose()))
        await asyncio.sleep(0)
        lose_holds(backend)
        await handler(record)

    closing = []
    consumer, run = topic.start(
        handle, limiter=Semaphore(1, name="calls", backend=backend), dead_letter=parked
    )
    await run
    await closing[0]
    assert (handler.started, parked, await topic.committed()) == ([0], [], [0])


async def test_the_loss_of_a_lock_that_the_handler_takes_is_its_own_failure(topic):
    await topic.fill("a")
    lock, parked = KeyedLock(max_hold=0.01), Parked()
    topic.start(lambda _: lock.run("k", asyncio.Event().wait), limiter=Semaphore(1), dead_letter=parked)
    await topic.until_committed(1)
    assert parked == [(0, HoldLost)]


async def test_a_handler_that_outlasts_max_hold_is_retried_and_then_parked(topic):
    await topic.fill("ab")
    handler, parked, events = Handler(held="a"), Parked(), []
    options = {"retry": Retry(2, delay=0), "dead_letter": parked, "on_event": events.append}
    topic.start(handler, limiter=Semaphore(1, max_hold=0.3), **options)
    await topic.until_committed(2)
    assert (handler.finished, parked) == ([1], [(0, HoldLost)])
    assert [event.kind for event in events].count("retry") == 1


async def test_a_handler_that_outlasts_max_hold_ends_a_run_that_has_no_dead_letter(topic):
    await topic.fill("a")
    _, run = topic.start(Handler(held="a"), limiter=Semaphore(1, max_hold=0.3))
    await eventually(run.done)
    with pytest.raises(HoldLost, match="max_hold"):
        await run
    assert await topic.committed() == [0]


@pytest.mark.parametrize("fails", [False, True], ids=["handled", "parked"])
async def test_a_record_is_finished_though_the_limiter_does_not_confirm_its_release(topic, own_redis, fails):
    await topic.fill("a")
    parked = Parked()

    async def handle(record):
        own_redis.suspend()
        if fails:
            raise OSError

    async with RedisBackend(own_redis.url, lease=600, unavailable_after=600) as backend:
        limiter = Semaphore(1, name="calls", backend=backend)
        consumer, _ = topic.start(handle, limiter=limiter, dead_letter=parked)
        try:
            await topic.until_committed(1)
            await consumer.aclose(timeout=0)
        finally:
            own_redis.resume()
    assert parked == [(0, OSError)] * fails
