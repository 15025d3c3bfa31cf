"""Order, commits and backpressure, with one member in the group."""

import asyncio
import contextvars
import json

import pytest
from aiokafka import AIOKafkaConsumer

from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import Handler, Topic, WatchedConsumer
from tests.support.loops import REAL_LOOPS
from tests.support.waiting import eventually


# aiokafka cannot join a group under an eager task factory.
@pytest.mark.parametrize("anyio_backend", [loop for loop in REAL_LOOPS if loop.id != "eager"])
async def test_the_commit_waits_at_a_running_record_while_later_ones_finish(topic):
    await topic.fill([*"abcde", "slow", "f", "g", "slow"])
    handler = Handler(held=["slow"])
    consumer, run = topic.start(handler)
    await eventually(lambda: 7 in handler.finished)
    await topic.until_committed(5)
    assert 8 not in handler.started
    handler.release("slow")
    await topic.until_committed(9)
    await consumer.aclose()
    assert await run is None
    assert sorted(handler.finished) == list(range(9))


@pytest.mark.parametrize(
    ("isolation", "offsets"), [("read_committed", [0, 1, 6, 7]), ("read_uncommitted", [0, 1, 3, 4, 6, 7])]
)
async def test_the_commit_moves_past_transaction_markers_and_aborted_records(topic, isolation, offsets):
    await topic.create(1)
    async with topic.producer(transactional_id=topic.name) as producer:
        for end in producer.commit_transaction, producer.abort_transaction, producer.commit_transaction:
            await producer.begin_transaction()
            for _ in range(2):
                await producer.send_and_wait(topic.name, b"", b"k")
            await end()
    handler = Handler()
    topic.start(handler, topic.consumer(isolation_level=isolation))
    await topic.until_committed(9)
    assert handler.finished == offsets


async def test_null_keys_are_unordered_and_empty_keys_and_tombstones_are_ordinary(topic):
    await topic.create(1)
    await topic.send([None, None, b"", b"", b"k"], value=lambda number: b"" if number < 2 else None)
    started, go = [], asyncio.Event()

    async def handler(record):
        started.append((record.offset, record.key, record.value))
        await go.wait()

    topic.start(handler)
    await eventually(lambda: len(started) >= 4)
    assert started == [(0, None, b""), (1, None, b""), (2, b"", None), (4, b"k", None)]
    go.set()
    await topic.until_committed(5)


async def test_one_key_in_two_partitions_or_topics_is_not_ordered(topic):
    async with Topic(topic.bootstrap) as other:
        await topic.fill("k", "k")
        await other.fill("k")
        handler = Handler(held="k")
        consumer = KeyedConsumer(topic.consumer(), [topic.name, other.name], handler)
        run = asyncio.create_task(consumer.run())
        await eventually(lambda: len(handler.started) == 3)
        handler.release("k")
        await consumer.aclose()
        await run


async def test_key_overrides_the_records_key_and_concurrency_bounds_the_handlers(topic):
    await topic.fill("kkkkkk")
    handler = Handler(held="k")
    topic.start(handler, key=lambda record: record.offset // 2, concurrency=2)
    await topic.until_committed(0)
    assert handler.started == [0, 2]
    handler.release("k")
    await topic.until_committed(6)


async def test_handlers_get_the_context_of_run(topic):
    await topic.fill("aa")
    variable, seen = contextvars.ContextVar("variable"), []

    async def handler(record):
        seen.append(variable.get())
        variable.set("leaked")

    variable.set("outer")
    topic.start(handler)
    await topic.until_committed(2)
    assert seen == ["outer", "outer"]


async def test_finished_records_behind_a_stuck_one_count_toward_max_pending(topic):
    await topic.fill(["stuck", *map(str, range(99))])
    handler = Handler(held=["stuck"])
    inner = topic.consumer(WatchedConsumer, max_poll_interval_ms=1000)
    topic.start(handler, inner, max_pending=10)
    await eventually(lambda: inner.paused() and len(handler.finished) == 9)
    await asyncio.sleep(1.3)  # Long enough to be put out of the group, had the polling stopped.
    assert inner.delivered == 10
    handler.release("stuck")
    await topic.until_committed(100)
    assert (inner.assignments, inner.delivered) == (1, 100)


async def test_a_hot_key_that_fills_its_partition_does_not_hold_up_the_others(topic):
    await topic.fill(["hot"] * 100, [])
    handler, inner = Handler(held=["hot"]), topic.consumer(WatchedConsumer)
    topic.start(handler, inner, max_pending=20)
    await eventually(inner.paused)
    assert inner.delivered == 15
    await topic.send(map(str, range(200)), partition=1)
    await topic.until_committed(0, 200)


async def test_max_pending_below_the_number_of_partitions_still_serves_them_all(topic):
    await topic.fill("ab", "ab", "ab")
    topic.start(Handler(), max_pending=1)
    await topic.until_committed(2, 2, 2)


async def test_a_new_group_that_starts_at_the_end_loses_nothing_to_a_restart(topic):
    await topic.fill("old")
    consumer, _ = topic.start(Handler(), topic.consumer(auto_offset_reset="latest"))
    await topic.until_committed(3)
    await consumer.aclose()
    await topic.send("new")
    handler = Handler()
    topic.start(handler, topic.consumer(auto_offset_reset="latest"))
    await topic.until_committed(6)
    assert handler.finished == [3, 4, 5]


async def test_records_lost_to_a_failing_deserializer_are_not_committed(topic):
    await topic.create(2)
    await topic.send("ab", partition=0)
    await topic.send("ab", partition=1)
    calls = []

    def third_is_bad(value):
        calls.append(value)
        return json.loads(b"{" if len(calls) == 3 else value)

    handler = Handler()
    _, run = topic.start(handler, topic.consumer(value_deserializer=third_is_bad))
    with pytest.raises(json.JSONDecodeError):
        await run
    assert sum(offset or 0 for offset in await topic.committed()) == len(handler.finished)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"group_id": "g"}, "enable_auto_commit=False"), ({"enable_auto_commit": False}, "group_id")],
)
async def test_a_consumer_that_could_not_commit_safely_is_refused(settings, reason):
    inner = AIOKafkaConsumer(**settings)
    with pytest.raises(ValueError, match=reason):
        KeyedConsumer(inner, ["orders"], Handler())
    await inner.stop()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"consumer": "localhost:9092"}, TypeError),
        ({"topics": "orders"}, TypeError),
        ({"topics": []}, ValueError),
        ({"topics": ["orders,payments"]}, ValueError),
        ({"topics": ["orders.*"]}, ValueError),
        ({"handler": None}, TypeError),
        ({"key": "user_id"}, TypeError),
        ({"dead_letter": "parked"}, TypeError),
        ({"concurrency": 0}, ValueError),
        ({"max_pending": 0}, ValueError),
        ({"retry": 5}, TypeError),
        ({"commit_interval": 0}, ValueError),
        ({"revoke_timeout": -1}, ValueError),
    ],
)
async def test_bad_arguments_are_refused_by_name(options, kind):
    inner = AIOKafkaConsumer(group_id="g", enable_auto_commit=False)
    with pytest.raises(kind, match=next(iter(options))):
        KeyedConsumer(**{"consumer": inner, "topics": ["orders"], "handler": Handler(), **options})
    await inner.stop()


async def test_a_started_consumer_is_refused(topic):
    await topic.create(1)
    inner = topic.consumer()
    inner.subscribe([topic.name])
    async with inner:
        with pytest.raises(ValueError, match="never been started"):
            KeyedConsumer(inner, [topic.name], Handler())
