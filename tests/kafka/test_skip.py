"""Giving up on a stuck record."""

import asyncio

import pytest

from keyedlock import ExecutionCancelled, Retry
from tests.kafka.support import DeadLetters, Handler, StubbornHandler, first, on_every_protocol
from tests.support.waiting import eventually


@on_every_protocol
async def test_a_skipped_record_is_cancelled_parked_and_committed_and_nothing_is_repeated(topic):
    await topic.fill(["stuck", *map(str, range(2000)), "hung"])
    handler, parked = Handler(held=["stuck", "hung"]), DeadLetters()
    consumer, _ = topic.start(handler, dead_letter=parked, commit_interval=1000)
    await eventually(lambda: len(handler.finished) == 2000)
    await consumer.skip(topic.name, 0, 0)
    assert (handler.cancelled, parked) == ([0], [(0, ExecutionCancelled)])
    assert (await topic.committed(), len(handler.started)) == ([2001], 2002)
    await consumer.skip(topic.name, 0, 0)
    assert len(parked) == 1


async def test_a_record_that_is_retried_for_ever_is_parked_with_its_error_before_its_key_goes_on(topic):
    await topic.fill("aa")
    steps = []

    async def handle(record):
        steps.append(record.offset)
        if record.offset == 0:
            raise ConnectionError

    async def park(record, error):
        await asyncio.sleep(0)
        steps.append(type(error.__cause__))

    consumer, _ = topic.start(handle, retry=Retry(None, delay=1000), dead_letter=park)
    await eventually(lambda: steps)
    await consumer.skip(topic.name, 0, 0)
    await topic.until_committed(2)
    assert steps == [0, ConnectionError, 1]


async def test_a_queued_record_is_skipped_at_once_with_no_dead_letter(topic):
    await topic.fill("aaa")
    handler = Handler(held="a")
    consumer, _ = topic.start(handler)
    await eventually(lambda: handler.started)
    await consumer.skip(topic.name, 0, 1)
    await topic.until_recorded(range(1, 2))
    handler.release("a")
    await topic.until_committed(3)
    assert handler.started == [0, 2]


@pytest.mark.parametrize("stuck", [0, 1])
async def test_the_rest_of_a_batch_runs_again_ahead_of_later_records(topic, stuck):
    await topic.fill("aaaaa")
    batches = []

    async def handle(records):
        batches.append([record.offset for record in records])
        await asyncio.sleep(1000 * (stuck in batches[-1]))

    consumer, _ = topic.start(handle, batch=3)
    await eventually(lambda: batches)
    await consumer.skip(topic.name, 0, stuck)
    await topic.until_committed(5)
    assert batches == [[0, 1, 2], [1 - stuck, 2, 3], [4]]


async def test_a_handler_that_will_not_be_cancelled_keeps_its_key_but_not_the_commit(topic, caplog):
    await topic.fill("aa")
    handler = StubbornHandler(held="a")
    consumer, _ = topic.start(handler)
    await eventually(lambda: handler.started)
    await consumer.skip(topic.name, 0, 0)
    assert (await topic.committed(), handler.started) == ([1], [0])
    assert "offset 0 is still running after it was cancelled" in caplog.text
    handler.release("a")
    await topic.until_committed(2)


async def test_nothing_is_skipped_if_the_dead_letter_fails(topic):
    await topic.fill("a")
    handler = Handler(held="a")

    async def park(record, error):
        raise KeyError

    consumer, _ = topic.start(handler, dead_letter=park)
    await eventually(lambda: handler.started)
    with pytest.raises(KeyError):
        await consumer.skip(topic.name, 0, 0)
    assert (first(consumer).running, handler.cancelled) == (1, [])


async def test_a_record_that_this_member_does_not_have_is_refused(topic):
    await topic.fill("aa")
    handler = Handler(held="a")
    consumer, _ = topic.start(handler, max_pending=1)
    with pytest.raises(ValueError, match="partition 0 is not assigned"):
        await consumer.skip(topic.name, 0, 0)
    await eventually(lambda: handler.started)
    with pytest.raises(ValueError, match="offset 1 has not been fetched"):
        await consumer.skip(topic.name, 0, 1)
    with pytest.raises(TypeError, match="offset"):
        await consumer.skip(topic.name, 0, "0")
    with pytest.raises(ValueError, match="offset"):
        await consumer.skip(topic.name, 0, -1)


async def test_a_skip_that_a_stop_overtakes_says_so(topic):
    await topic.fill("a")
    handler = Handler(held="a")

    async def park(record, error):
        run.cancel()
        await asyncio.wait([run])

    consumer, run = topic.start(handler, dead_letter=park)
    await eventually(lambda: handler.started)
    with pytest.raises(ValueError, match="is not assigned"):
        await consumer.skip(topic.name, 0, 0)
    assert await topic.committed() == [0]
