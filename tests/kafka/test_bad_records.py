"""Only the bad record is parked, and a mistake in the wiring parks nothing."""

import asyncio
import contextvars
import functools
import json

import pytest

from keyedlock import Deadlock, Retry, Semaphore
from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import DeadLetters, Handler, on_aiokafka, on_confluent, source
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


class BatchHandler:
    """Fails each batch that has one of the `bad` offsets."""

    def __init__(self, *bad):
        self.calls, self.finished = [], []
        self._bad = set(bad)

    async def __call__(self, records):
        self.calls.append(offsets := [record.offset for record in records])
        if self._bad.intersection(offsets):
            raise ValueError
        self.finished += offsets


@pytest.mark.parametrize("bad", [[0], [137], [3, 4, 249]], ids=str)
async def test_only_the_bad_records_of_a_batch_are_parked(topic, bad):
    await topic.fill("a" * 250)
    handler, parked = BatchHandler(*bad), DeadLetters()
    topic.start(handler, batch=250, dead_letter=parked, limiter=Semaphore(1))
    await topic.until_committed(250)
    assert parked == [(offset, ValueError) for offset in bad]
    assert handler.finished == [offset for offset in range(250) if offset not in bad]
    assert len(handler.calls) <= 20 * len(bad)


async def test_without_a_dead_letter_the_run_ends_at_the_bad_record_of_a_batch(topic):
    await topic.fill("a" * 10)
    handler = BatchHandler(6)
    _, run = topic.start(handler, batch=10)
    with pytest.raises(ValueError, match="offset 6 is not committed"):
        await run
    assert (await topic.commit(), handler.finished) == ((6, ""), list(range(6)))


async def test_an_outage_while_a_batch_is_split_parks_no_good_record(topic):
    await topic.fill("a" * 8)
    handler, parked, refusals = BatchHandler(5), DeadLetters(), []

    async def handle(records):
        if handler.calls and len(refusals) < 20:
            refusals.append(records)
            raise ConnectionError
        await handler(records)

    topic.start(handle, batch=8, retry=Retry(None, on=ConnectionError, delay=0), dead_letter=parked)
    await topic.until_committed(8)
    assert (parked, handler.finished) == ([(5, ValueError)], [0, 1, 2, 3, 4, 6, 7])


async def test_a_batch_that_fails_during_a_stop_is_left_for_the_next_consumer(topic):
    await topic.fill("aa")
    handler, parked, closes = BatchHandler(1), DeadLetters(), []

    async def handle(records):
        closes.append(asyncio.create_task(consumer.aclose()))
        await asyncio.sleep(0)
        await handler(records)

    consumer, run = topic.start(handle, batch=2, dead_letter=parked)
    await run
    await asyncio.gather(*closes)
    assert (handler.calls, parked, await topic.commit()) == ([[0, 1]], [], (0, ""))


async def test_the_parts_of_a_batch_do_not_inherit_the_context_variables_that_it_set(topic):
    await topic.fill("aa")
    variable, seen = contextvars.ContextVar("variable"), []

    async def handle(records):
        seen.append(variable.get())
        variable.set("inner")
        await BatchHandler(1)(records)

    variable.set("outer")
    topic.start(handle, batch=2, dead_letter=DeadLetters())
    await topic.until_committed(2)
    assert seen == ["outer"] * 3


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


@on_confluent
@pytest.mark.parametrize("option", ["key", "limiter_key"])
@pytest.mark.parametrize(
    "fn", [lambda m: m.key, lambda m: (m.topic(), (m.key,))], ids=["alone", "in a tuple"]
)
async def test_a_method_that_was_not_called_is_no_key_and_parks_nothing(topic, option, fn, start):
    await topic.fill("aab")
    handled, parked = DeadLetters(), DeadLetters()
    options = {option: fn, "limiter": Semaphore(1), "dead_letter": parked}
    run = start(KeyedConsumer(topic.consumer(), [topic.name], lambda m: handled(m, None), **options).run())
    await eventually(lambda: handled or parked or run.done())
    assert (handled, parked) == ([], [])
    with pytest.raises(TypeError, match=r"Call it: key\(\)"):
        await run


@on_aiokafka
async def test_a_handler_that_closes_its_consumer_parks_nothing(topic):
    await topic.fill("a")
    parked = DeadLetters()
    consumer, run = topic.start(lambda _: consumer.aclose(), dead_letter=parked, retry=Retry(2, delay=0))
    await eventually(lambda: parked or run.done())
    assert parked == []
    with pytest.raises(Deadlock):
        await run


@on_aiokafka
async def test_records_with_a_null_or_empty_limiter_key_are_handled(topic):
    await topic.fill(["a", "", None])
    handler, parked = Handler(), DeadLetters()
    topic.start(handler, limiter=Semaphore(1), limiter_key=lambda record: record.key, dead_letter=parked)
    await topic.until_committed(3)
    assert (sorted(handler.finished), parked) == ([0, 1, 2], [])


@on_aiokafka
async def test_the_log_does_not_repeat_a_large_record(topic, caplog):
    await topic.create(1)
    await topic.send("aa", value=lambda _: b"\xff" * 50_000)

    async def handle(records):
        records[0].value.decode()

    topic.start(handle, batch=2, retry=Retry(2, delay=0), dead_letter=DeadLetters())
    await topic.until_committed(2)
    assert 500 < max(map(len, caplog.messages)) < 1000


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
