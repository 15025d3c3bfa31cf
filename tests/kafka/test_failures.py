"""Records that fail."""

import asyncio

import pytest

from keyedlock import ExecutionCancelled, Retry
from keyedlock.kafka import _lease, _member
from tests.kafka.support import DeadLetters, Handler
from tests.support.waiting import eventually


def failing_at(offset, handler, attempts=None):
    async def handle(record):
        if record.offset == offset:
            if attempts is not None:
                attempts.append(offset)
            raise OSError("poison")
        await handler(record)

    return handle


async def test_a_record_is_retried_aloud_and_then_parked_before_its_key_goes_on(topic, caplog):
    await topic.fill("aab")
    handler, attempts, parked, go = Handler(), [], [], asyncio.Event()

    async def park(record, error):
        parked.append((record.offset, str(error)))
        await go.wait()

    topic.start(failing_at(0, handler, attempts), retry=Retry(3, delay=0.01), dead_letter=park)
    await eventually(lambda: parked)
    await topic.until_committed(0)
    assert (attempts, parked, handler.started) == ([0, 0, 0], [(0, "poison")], [2])
    go.set()
    await topic.until_committed(3)
    assert "attempt 2 failed with OSError('poison')" in caplog.text
    assert "offset 0 failed with OSError('poison'), and goes to dead_letter" in caplog.text


async def test_an_outage_is_retried_until_it_ends_and_only_the_bad_record_is_parked(topic):
    await topic.fill("aab")
    handler, attempts, refusals, parked = Handler(), [], [], DeadLetters()

    async def handle(record):
        if len(refusals) < 50:
            refusals.append(record.offset)
            raise ConnectionError
        await failing_at(0, handler, attempts)(record)

    retry = [Retry(None, on=ConnectionError, delay=0), Retry(3, delay=0)]
    topic.start(handle, retry=retry, dead_letter=parked)
    retry.clear()
    await topic.until_committed(3)
    assert (attempts, parked, sorted(handler.finished)) == ([0, 0, 0], [(0, OSError)], [1, 2])


async def test_without_a_dead_letter_run_commits_what_is_finished_and_raises(topic):
    await topic.fill(["slow", "slow", "a", "a", "b"])
    handler, attempts = Handler(held=["slow"]), []
    _, run = topic.start(failing_at(2, handler, attempts), commit_interval=1000)
    await eventually(lambda: attempts)
    handler.release("slow")
    with pytest.raises(OSError, match="partition 0, offset 2 is not committed"):
        await run
    assert await topic.committed() == [1]
    assert not {1, 3} & set(handler.started)


@pytest.mark.parametrize("parks", [False, True], ids=["no dead letter", "dead letter"])
async def test_a_key_that_keeps_failing_waits_in_order_while_the_others_go_on(topic, parks):
    keys = ["bad" if offset % 100 == 0 else str(offset % 37) for offset in range(3000)]
    await topic.fill(keys)
    handler, attempts = Handler(), []
    options = {"dead_letter": lambda *_: asyncio.sleep(0)} if parks else {}
    failing = failing_at(0, handler, attempts)
    consumer, run = topic.start(failing, max_pending=100, retry=Retry(5, delay=1000), **options)
    await eventually(lambda: len(handler.finished) == 2970)
    await consumer.aclose(timeout=20)  # It does not wait for the retry.
    await run
    assert attempts == [0]
    successor = Handler()
    topic.start(successor)
    await topic.until_committed(3000)
    assert successor.started == list(range(0, 3000, 100))


async def test_a_handler_that_fails_during_a_stop_is_left_for_the_next_consumer(topic):
    await topic.fill("a")
    handler, parked = Handler(held="a"), []

    async def handle(record):
        await handler(record)
        raise OSError

    async def park(record, error):
        parked.append(record)

    consumer, run = topic.start(handle, retry=Retry(2, delay=0), dead_letter=park)
    await eventually(lambda: handler.started)
    asyncio.get_running_loop().call_soon(handler.release, "a")
    await consumer.aclose()
    await run
    assert (handler.started, parked, await topic.committed()) == ([0], [], [0])


async def test_a_failing_dead_letter_stops_the_run_with_both_errors(topic):
    await topic.fill("aaa")

    async def park(record, error):
        raise KeyError("nowhere to park")

    handler = Handler()
    _, run = topic.start(failing_at(1, handler), dead_letter=park)
    with pytest.raises(KeyError) as caught:
        await run
    assert isinstance(caught.value.__context__, OSError)
    assert (await topic.committed(), handler.started) == ([1], [0])


async def test_a_hung_handler_does_not_hide_a_failure(topic):
    await topic.fill(["hung", "a"])
    handler = Handler(held=["hung"])
    _, run = topic.start(failing_at(1, handler), revoke_timeout=0.1)
    with pytest.raises(OSError, match="poison"):
        await run
    assert (await topic.committed(), handler.cancelled) == ([0], [0])


async def test_a_record_whose_key_cannot_be_found_is_parked(topic):
    await topic.fill("abc")
    handler, parked = Handler(), []

    async def park(record, error):
        parked.append((record.offset, type(error)))

    topic.start(handler, key=lambda record: {b"a": "fine", b"b": []}[record.key], dead_letter=park)
    await topic.until_committed(3)
    assert (handler.finished, parked) == ([0], [(1, TypeError), (2, KeyError)])


@pytest.mark.parametrize("cancels_itself", [False, True])
async def test_a_stray_cancellation_in_a_handler_is_a_failure(topic, cancels_itself):
    await topic.fill("a")

    async def handler(record):
        future = asyncio.Future()
        (asyncio.current_task() if cancels_itself else future).cancel()
        await future

    _, run = topic.start(handler)
    with pytest.raises(ExecutionCancelled):
        await run
    assert await topic.committed() == [0]


async def test_a_record_that_holds_back_the_commit_is_reported(topic, caplog, monkeypatch):
    monkeypatch.setattr(_lease, "_REMINDER_SECONDS", 0.1)
    await topic.fill(["a", "hung", "b"])
    topic.start(Handler(held=["hung"]))
    await eventually(lambda: "has waited another 0.1 s for the record at offset 1" in caplog.text)
    assert "key b'hung'" in caplog.text


@pytest.mark.parametrize("client", ["aiokafka"])
async def test_a_stuck_batch_is_logged_with_its_range(topic, caplog, monkeypatch):
    monkeypatch.setattr(_lease, "_REMINDER_SECONDS", 0.1)
    monkeypatch.setattr(_member, "_MONITOR_SECONDS", 0.05)
    await topic.fill("aaa")
    topic.start(lambda _: asyncio.Event().wait(), batch=10)
    await eventually(lambda: "has waited another" in caplog.text)
    assert "one of the 3 records in the batch from offset 0 to 2" in caplog.text
