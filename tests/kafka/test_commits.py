"""Order, commits and backpressure, with one member in the group."""

import asyncio
import contextlib
import contextvars
import re

import pytest
from aiokafka import AIOKafkaConsumer, ConsumerRecord
from aiokafka.errors import RecordTooLargeError
from confluent_kafka import KafkaException, Message

from keyedlock import KeyedLock
from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import (
    Arrivals,
    Handler,
    Topic,
    first,
    on_aiokafka,
    on_confluent,
    paused_for,
    taking_plain,
)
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
        consumer = KeyedConsumer(topic.consumer(), [topic.name, other.name], taking_plain(handler))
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


async def test_finished_records_behind_a_stuck_one_do_not_count_toward_max_pending(topic):
    await topic.fill(["stuck", *map(str, range(99))])
    handler = Handler(held=["stuck"])
    topic.start(handler, max_pending=10)
    await topic.until_recorded(range(1, 100))
    handler.release("stuck")
    await topic.until_committed(100)
    assert (await topic.commit()).metadata == ""


async def test_a_full_partition_is_paused_while_the_member_stays_in_its_group(topic):
    await topic.fill("a" * 100)
    handler, arrivals = Handler(held="a"), Arrivals()
    inner = topic.consumer(max_poll_interval_ms=3000, session_timeout_ms=3000)
    consumer, _ = topic.start(handler, inner, max_pending=10, on_event=arrivals)
    await eventually(lambda: paused_for(consumer, "max_pending"))
    await asyncio.sleep(3.6)  # Long enough to be put out of the group, had the polling stopped.
    assert len(arrivals) == 10
    handler.release("a")
    await topic.until_committed(100)
    assert (len(arrivals), handler.started) == (100, list(range(100)))


async def test_a_hot_key_that_fills_its_partition_is_named_and_does_not_hold_up_the_others(topic, caplog):
    await topic.fill(["hot"] * 100, [])
    consumer, _ = topic.start(Handler(held=["hot"]), max_pending=20)
    await eventually(lambda: paused_for(consumer, "max_pending"))
    assert (first(consumer).busiest_key, first(consumer).busiest_key_records) == (b"hot", 15)
    await topic.send(map(str, range(200)), partition=1)
    await topic.until_committed(0, 200)
    await eventually(lambda: "has 15 of its 15 unfinished records" in caplog.text)
    assert f"key b'hot': topic '{topic.name}', partition 0 is paused" in caplog.text


@on_aiokafka
@pytest.mark.parametrize(
    ("options", "advice"),
    [({"max_pending": 20}, "Set batch"), ({"max_pending_bytes": 100, "batch": 2}, "Raise batch")],
)
async def test_the_warning_of_a_hot_key_advises_what_would_help(topic, caplog, options, advice):
    await topic.fill(["hot"] * 100)
    topic.start(lambda _: asyncio.sleep(1000), **options)
    await eventually(lambda: "unfinished records" in caplog.text)
    assert advice in caplog.text
    assert re.search(r"what to skip is (the record at|one of .* from) offset 0", caplog.text)
    assert "raise max_pending" not in caplog.text


@pytest.mark.slow
async def test_nothing_is_lost_or_repeated_when_a_client_drops_what_it_fetched_for_a_full_partition(topic):
    await topic.create(2)
    await topic.send("a" * 1200, 0, value=lambda _: bytes(10_000))
    handler = Handler(held="a")
    consumer, _ = topic.start(handler, max_pending=20)
    await eventually(lambda: paused_for(consumer, "max_pending"))
    await topic.send("b", 1)
    await topic.until_committed(0, 1)
    handler.release("a")
    await topic.until_committed(1200, 1)
    assert handler.started == [0, *range(1200)]


async def test_the_oldest_record_starts_first(topic):
    await topic.fill("aaabacd")
    handler = Handler()
    topic.start(handler, concurrency=1)
    await topic.until_committed(7)
    assert handler.started == list(range(7))


async def test_a_partition_with_one_record_does_not_wait_for_the_backlog_of_another(topic):
    await topic.fill(["first", *map(str, range(500))], [])
    handler, arrivals, order = Handler(held=["first"]), Arrivals(), []

    async def handle(record):
        order.append(record.partition)
        await handler(record)

    topic.start(handle, concurrency=1, on_event=arrivals)
    await eventually(lambda: len(arrivals) == 501)
    await topic.send("x", partition=1)
    await eventually(lambda: len(arrivals) == 502)
    handler.release("first")
    await topic.until_committed(501, 1)
    assert order.index(1) <= 2


async def test_a_handler_gets_its_own_clients_record(topic):
    await topic.fill("a")
    kinds = asyncio.Queue()
    consumer = KeyedConsumer(topic.consumer(), [topic.name], lambda record: kinds.put(type(record)))
    run = asyncio.create_task(consumer.run())
    assert await kinds.get() is {"aiokafka": ConsumerRecord, "confluent": Message}[topic.client]
    await consumer.aclose()
    await run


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


@on_aiokafka
@pytest.mark.parametrize("closing", [False, True], ids=["which ends the run", "while closing"])
async def test_a_record_that_is_too_large_to_fetch_is_never_committed(topic, closing):
    await topic.fill("abc")
    handler, inner, cut, closes = Handler(held="abc"), topic.consumer(), [], []
    send = inner._client.send

    async def send_and_cut_short(node, request, **options):
        """Answer as a broker does that cannot fit a record in the fetch."""
        response = await send(node, request, **options)
        if type(response).__name__.startswith("FetchResponse") and handler.started:
            for partitions in [each for _, each in response.topics if each[0][-1]]:
                if closing:  # Nobody sees the error of a partition that is paused.
                    closes.append(asyncio.create_task(consumer.aclose()))
                    await eventually(inner.paused)
                partitions[0] = (*partitions[0][:-1], partitions[0][-1][:20])
                cut.append(partitions)
        return response

    inner._client.send = send_and_cut_short
    consumer, run = topic.start(handler, inner)
    await eventually(lambda: len(handler.started) == 3)
    await topic.send("d")
    await eventually(lambda: cut)
    for key in "abc":
        handler.release(key)
    with contextlib.nullcontext() if closing else pytest.raises(RecordTooLargeError):
        await asyncio.gather(run, *closes)
    assert await topic.committed() == [3]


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
        ({"max_pending_bytes": 0}, ValueError),
        ({"retry": 5}, TypeError),
        ({"batch": 0}, ValueError),
        ({"batch": True}, TypeError),
        ({"limiter": KeyedLock()}, TypeError),
        ({"limiter_key": str}, ValueError),
        ({"on_event": [print, "log"]}, TypeError),
        ({"commit_interval": 0}, ValueError),
        ({"revoke_timeout": -1}, ValueError),
    ],
)
async def test_bad_arguments_are_refused_by_name(options, kind):
    inner = AIOKafkaConsumer(group_id="g", enable_auto_commit=False)
    with pytest.raises(kind, match=next(iter(options))):
        KeyedConsumer(**{"consumer": inner, "topics": ["orders"], "handler": Handler(), **options})
    await inner.stop()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "group.id"),
        ({"group.id": "g", "enable.auto.commit": True}, "enable.auto.commit"),
        ({"group.id": "g", "enable.auto.commit": "true"}, "enable.auto.commit"),
    ],
)
def test_settings_that_could_not_commit_safely_are_refused(settings, reason):
    with pytest.raises(ValueError, match=reason):
        KeyedConsumer(settings, ["orders"], Handler())


def test_a_consumer_on_settings_can_be_made_before_its_loop_and_raises_what_librdkafka_refuses():
    consumer = KeyedConsumer({"group.id": "g", "no.such.setting": 1}, ["orders"], Handler())
    assert consumer.stats() == {}
    with pytest.raises(KafkaException, match=r"no\.such\.setting"):
        asyncio.run(consumer.run())


@on_confluent
async def test_a_group_without_an_offset_ends_the_run_if_it_may_not_reset(topic):
    await topic.fill("a")
    _, run = topic.start(Handler(), topic.consumer(auto_offset_reset="error"))
    with pytest.raises(KafkaException):
        await run
    assert await topic.committed() == [None]


@on_aiokafka
async def test_a_started_consumer_is_refused(topic):
    await topic.create(1)
    inner = topic.consumer()
    inner.subscribe([topic.name])
    async with inner:
        with pytest.raises(ValueError, match="never been started"):
            KeyedConsumer(inner, [topic.name], Handler())
