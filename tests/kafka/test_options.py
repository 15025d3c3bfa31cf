"""`batch`, `limiter`, `on_event` and `stats`."""

import asyncio
import random
from collections import Counter

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from keyedlock import Bucket, Closed, Limiter, Retry, Semaphore, otel
from keyedlock.redis import RedisBackend
from tests.kafka.support import Arrivals, DeadLetters, Handler, first, paused_for
from tests.support.waiting import eventually


def offsets(records):
    return [record.offset for record in records]


async def test_a_batch_has_one_keys_queued_records_in_order_and_is_never_waited_for(topic):
    await topic.fill([*"aaabaab", None, None])
    batches = []

    async def handle(records):
        batches.append(offsets(records))

    topic.start(handle, batch=3, concurrency=1)
    await topic.until_committed(9)
    assert batches == [[0, 1, 2], [3, 6], [4, 5], [7], [8]]


async def test_a_failed_batch_is_retried_whole_and_then_split_ahead_of_later_records(topic):
    await topic.fill("aaaa")
    batches, parked, arrivals = [], DeadLetters(), Arrivals()

    async def handle(records):
        batches.append(offsets(records))
        if len(batches) == 1:
            await topic.send("a")
            await eventually(lambda: len(arrivals) == 5)
        if 1 in offsets(records):
            records.clear()
            raise OSError

    topic.start(handle, batch=10, retry=Retry(2, delay=0), dead_letter=parked, on_event=arrivals)
    await topic.until_committed(5)
    assert batches == [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1], [0], [1], [1], [2, 3], [4]]
    assert parked == [(1, OSError)]


async def test_the_records_of_a_batch_that_were_parked_are_committed_when_parking_the_next_fails(topic):
    await topic.fill("aaa")

    async def handle(records):
        raise OSError

    async def park(record, error):
        if record.offset == 1:
            raise KeyError

    _, run = topic.start(handle, batch=10, dead_letter=park)
    with pytest.raises(KeyError, match="offset 1 is not committed"):
        await run
    assert await topic.commit() == (1, "")


async def test_no_record_of_a_cancelled_batch_is_committed(topic):
    await topic.fill("aaab")
    consumer, _ = topic.start(lambda records: asyncio.sleep(1000 * (records[0].key == b"a")), batch=10)
    await topic.until_recorded(range(3, 4))
    assert (first(consumer).running, first(consumer).queued) == (3, 0)
    with pytest.raises(TimeoutError):
        await consumer.aclose(0)
    assert await topic.committed() == [0]


async def test_a_batch_is_one_call_under_one_key_of_the_limiter(topic):
    await topic.fill("aaaaa")
    limiter, batches = Semaphore(1), []

    async def handle(records):
        batches.append((limiter.current_hold().key, offsets(records)))

    topic.start(handle, batch=10, limiter=limiter, limiter_key=lambda record: f"t{record.offset // 3}")
    await topic.until_committed(5)
    assert batches == [("t0", [0, 1, 2]), ("t1", [3, 4])]


async def test_under_a_limiter_the_oldest_go_first_so_a_hot_key_gets_its_share(topic):
    choose = random.Random(1)
    keys = ["hot" if choose.random() < 0.3 else str(choose.randrange(1000)) for _ in range(5000)]
    await topic.fill(keys)
    handler = Handler()
    consumer, _ = topic.start(handler, limiter=Limiter(Bucket(200, per=1)))
    await eventually(lambda: len(handler.finished) >= 300)
    await consumer.aclose()
    assert sum(keys[offset] == "hot" for offset in handler.finished[:300]) >= 60
    assert (await topic.committed())[0] >= 200


async def test_a_throttled_tenant_takes_no_worker_and_does_not_hold_up_a_stop(topic):
    await topic.fill([f"a{number}" for number in range(50)] + ["b1", "b2"])
    limiter, handler = Semaphore(1), Handler()
    async with limiter(b"a"):
        consumer, _ = topic.start(
            handler, concurrency=1, limiter=limiter, limiter_key=lambda each: each.key[:1]
        )
        await topic.until_recorded(range(50, 52))
        assert (first(consumer).running, first(consumer).queued) == (0, 50)
        await consumer.aclose(timeout=20)
    assert (handler.started, limiter.active_count) == ([50, 51], 0)


async def test_a_limiter_that_refuses_for_now_fails_no_record(topic, caplog):
    await topic.fill("ab")
    limiter, handler = Semaphore(1, max_waiters=0), Handler()
    async with limiter():
        topic.start(handler, limiter=limiter, dead_letter=lambda *_: asyncio.sleep(0))
        await eventually(lambda: "refused with QueueFull" in caplog.text)
    await topic.until_committed(2)
    assert handler.finished == [0, 1]


async def test_a_closed_limiter_ends_the_run_and_parks_nothing(topic, caplog):
    await topic.fill("ab")
    limiter = Semaphore(1)
    await limiter.aclose()
    _, run = topic.start(Handler(), limiter=limiter, dead_letter=lambda *_: asyncio.sleep(0))
    with pytest.raises(Closed):
        await run
    assert await topic.commit() == (0, "")
    assert "after it was cancelled" not in caplog.text  # The second record's handler never started.


async def test_a_record_with_no_key_for_the_limiter_is_parked_in_its_turn(topic):
    await topic.fill("aaa")
    seen = []

    async def handle(records):
        seen.append(offsets(records))

    async def park(record, error):
        seen.append(type(error))

    tenant_of = {0: "t", 2: "t"}
    topic.start(
        handle, batch=5, limiter=Semaphore(1), limiter_key=lambda r: tenant_of[r.offset], dead_letter=park
    )
    await topic.until_committed(3)
    assert seen == [[0], KeyError, [2]]


@pytest.mark.parametrize("batch", [None, 10])
async def test_events_account_for_every_record_and_feed_the_metrics(topic, batch):
    await topic.fill(["a", "a", "bad", "hung", "hung"])
    events, reader = [], InMemoryMetricReader()
    hooks = [events.append, otel.metrics(meter_provider=MeterProvider([reader], shutdown_on_exit=False))]

    async def handle(record):
        key = (record[0] if batch else record).key
        await asyncio.sleep(1000 * (key == b"hung"))
        if key == b"bad":
            raise OSError

    options = {"retry": Retry(2, delay=0), "dead_letter": lambda *_: asyncio.sleep(0)}
    _, run = topic.start(handle, batch=batch, on_event=hooks, **options)
    await topic.until_committed(3)
    run.cancel()
    await asyncio.wait([run])

    attempt = ["queued", "acquired", "released"]
    assert [each.kind for each in events if each.key == b"bad"] == [*attempt, "retry", *attempt, "error"]
    assert Counter(each.kind for each in events if each.key == b"a") == Counter(attempt * 2)
    assert {each.name for each in events} == {topic.name}
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    sums = {each.name: each.data.data_points[0] for each in metrics}
    assert sums["keyedlock.hold.active"].value == sums["keyedlock.request.waiting"].value == 0
    assert sums["keyedlock.job.retries"].value == 1


async def test_stats_show_each_partition_and_its_lag_grows_while_it_is_paused(topic):
    await topic.fill(["a", "slow", "b", *["slow"] * 20], [])
    handler = Handler(held=["slow"])
    consumer, _ = topic.start(handler, max_pending=8)
    assert consumer.stats() == {}
    await eventually(lambda: paused_for(consumer, "max_pending") and first(consumer).committed == 1)
    await eventually(lambda: (first(consumer).lag, first(consumer).queued) == (21, 5))
    await eventually(lambda: consumer.stats()[topic.name, 1].lag == 0)
    full, idle = consumer.stats()[topic.name, 0], consumer.stats()[topic.name, 1]
    assert (full.running, full.paused, full.busiest_key, full.busiest_key_records) == (1, True, b"slow", 6)
    assert (idle.lag, idle.running, idle.queued, idle.oldest_age, idle.paused) == (0, 0, 0, None, False)

    await topic.send(["slow"] * 600, partition=0, value=lambda _: bytes(10_000))
    await eventually(lambda: first(consumer).lag == 621)
    await topic.send(["slow"] * 5, partition=0)
    await eventually(lambda: first(consumer).lag == 626)
    assert first(consumer).oldest_age > full.oldest_age > 0

    handler.release("slow")
    await eventually(lambda: (first(consumer).committed, first(consumer).lag) == (628, 0))
    await consumer.aclose()
    assert consumer.stats() == {}


async def test_records_wait_out_an_outage_of_the_limiters_backend(topic, own_redis, caplog):
    await topic.fill("ab")
    handler = Handler()
    async with RedisBackend(own_redis.url, unavailable_after=0.2) as backend:
        limiter = Semaphore(1, name="calls", backend=backend)
        own_redis.suspend()
        topic.start(handler, limiter=limiter, dead_letter=lambda *_: asyncio.sleep(0))
        await eventually(lambda: "refused with BackendUnavailable" in caplog.text)
        own_redis.resume()
        await topic.until_committed(2)
    assert handler.finished == [0, 1]
