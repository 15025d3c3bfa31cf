"""Only the bad record is parked, and a mistake in the wiring parks nothing."""

import asyncio
import functools
import json

import pytest

from keyedlock import Semaphore
from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import DeadLetters, Handler, on_aiokafka, source
from tests.support.waiting import eventually


def tombstone_at(offset):
    return lambda number: None if number == offset else b'{"n": %d}' % number


@on_aiokafka
@pytest.mark.parametrize("batch", [None, 10])
async def test_a_record_that_a_deserializer_refuses_is_parked_as_bytes_in_its_turn(topic, batch):
    await topic.create(1)
    await topic.send("aaa", value=tombstone_at(1))
    seen = []

    async def handle(records):
        await asyncio.sleep(0)
        seen.extend((each.key, each.value) for each in (records if batch else [records]))

    async def park(record, error):
        seen.append((record.key, record.value, type(error)))

    inner = topic.consumer(key_deserializer=bytes.decode, value_deserializer=json.loads)
    topic.start(handle, inner, batch=batch, dead_letter=park)
    await topic.until_committed(3)
    assert seen == [("a", {"n": 0}), (b"a", None, TypeError), ("a", {"n": 2})]


@on_aiokafka
async def test_without_a_dead_letter_the_records_before_an_unreadable_one_are_handled_and_it_is_named(topic):
    await topic.create(1)
    await topic.send([*"a" * 50, "b", "b", "c"], value=tombstone_at(50))
    handler = Handler(held="a")
    _, run = topic.start(handler, topic.consumer(value_deserializer=json.loads), concurrency=2)
    await eventually(lambda: handler.finished == [52] or run.done())
    handler.release("a")
    with pytest.raises(TypeError, match="offset 50 is not committed"):
        await run
    assert (await topic.committed(), handler.finished) == ([50], [52, *range(50)])


class Opaque:
    """Equal only to itself."""

    def __init__(self, data):
        pass


@on_aiokafka
@pytest.mark.parametrize("deserializer", [json.loads, Opaque])
async def test_records_whose_keys_are_deserialized_to_objects_are_ordered_by_the_bytes(topic, deserializer):
    await topic.fill(['{"id": 1}', '{"id": 1}', '{"id": 2}'])
    parked, started = DeadLetters(), []

    async def handle(record):
        started.append(record.offset)
        await asyncio.sleep(1000 * (record.offset == 0))

    topic.start(handle, topic.consumer(key_deserializer=deserializer), dead_letter=parked)
    await topic.until_recorded(range(2, 3))
    assert (started, parked) == ([0, 2], [])


async def check_that_the_run_ends_with_nothing_parked(topic, handler, reason, **options):
    await topic.fill("aab")
    parked = DeadLetters()
    _, run = topic.start(handler, dead_letter=parked, **options)
    await eventually(lambda: parked or run.done())
    assert parked == []
    with pytest.raises(TypeError, match=reason):
        await run
    assert await topic.commit() == (0, "")


@pytest.mark.parametrize("batch", [None, 10])
async def test_a_handler_that_is_not_async_parks_nothing(topic, batch):
    await check_that_the_run_ends_with_nothing_parked(topic, lambda _: None, "must be async", batch=batch)


@pytest.mark.parametrize("option", ["key", "limiter_key"])
async def test_a_function_that_never_gives_a_usable_key_parks_nothing(topic, option):
    options = {option: lambda record: {"id": record.key}, "limiter": Semaphore(1)}
    await check_that_the_run_ends_with_nothing_parked(topic, Handler(), "must be hashable", **options)


async def takes_two(record, more):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"handler": takes_two},
        {"key": lambda: None},
        {"limiter_key": lambda: None, "limiter": Semaphore(1)},
        {"dead_letter": Handler()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_function_that_cannot_take_its_arguments_is_refused(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must take"):
        KeyedConsumer({"group.id": "g"}, ["orders"], **{"handler": Handler(), **options})


@pytest.mark.parametrize("deserializer", [lambda data, context: data, asyncio.sleep], ids=["two", "async"])
async def test_a_deserializer_that_could_never_work_is_refused(deserializer):
    inner = source("aiokafka", "127.0.0.1:1", "g", value_deserializer=deserializer)
    with pytest.raises(TypeError, match="value_deserializer"):
        KeyedConsumer(inner, ["orders"], Handler())
    await inner.stop()


def test_a_decorator_may_supply_arguments():
    @functools.wraps(takes_two)
    def handler(record):
        return takes_two(record, "more")

    assert KeyedConsumer({"group.id": "g"}, ["orders"], handler, key=str).stats() == {}
