"""A broker of these tests' own, which takes little metadata, and which they may freeze."""

import asyncio
import contextlib
import gc
import random

import pytest
from aiokafka.errors import KafkaError

from keyedlock.kafka import _committing, _member
from tests.kafka.conftest import running_broker
from tests.kafka.support import Handler
from tests.support.clock import until_blocked
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def broker():
    with running_broker("offset.metadata.max.bytes=100") as broker:
        yield broker


@pytest.fixture
def bootstrap(broker):
    return broker.bootstrap


@contextlib.contextmanager
def frozen(broker):
    broker.process.suspend()
    try:
        yield
    finally:
        broker.process.resume()


@pytest.mark.slow
async def test_a_broker_that_takes_less_metadata_gets_what_fits(topic, caplog):
    keys = random.Random(1).choices(["stuck", "a"], k=900)
    await topic.fill(["stuck", *keys])
    handler = Handler(held=["stuck"])
    _, run = topic.start(handler)
    await eventually(
        lambda: "Some may be repeated" in caplog.text and len(handler.finished) == keys.count("a")
    )
    assert "the broker refuses" in caplog.text
    run.cancel()
    await asyncio.wait([run])
    assert 0 < len((await topic.commit()).metadata) <= 100
    successor = Handler()
    topic.start(successor)
    await topic.until_committed(901)
    assert {*handler.finished, *successor.finished} == set(range(901))
    assert len(successor.finished) < 901


async def test_a_frozen_broker_cannot_hold_up_closing(topic, broker, caplog, monkeypatch):
    monkeypatch.setattr(_committing, "COMMIT_SECONDS", 0.3)
    monkeypatch.setattr(_member, "_LEAVE_SECONDS", 0.3)
    await topic.fill("ab")
    handler = Handler(held="b")
    consumer, run = topic.start(handler)
    await topic.until_committed(1)
    # aiokafka shields a commit's request, so asyncio reports the failure of one that we gave up on.
    reports = []
    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
    with frozen(broker):
        handler.release("b")
        await asyncio.wait_for(consumer.aclose(), 20)
        await run
    await until_blocked()
    gc.collect()
    assert all(isinstance(report.get("exception"), KafkaError) for report in reports)
    assert "the broker does not answer" in caplog.text


async def test_a_frozen_broker_costs_a_commit_and_nothing_else(topic, broker, caplog, monkeypatch):
    monkeypatch.setattr(_committing, "COMMIT_SECONDS", 0.3)
    await topic.fill("ab")
    handler = Handler(held="b")
    _, run = topic.start(handler)
    await topic.until_committed(1)
    with frozen(broker):
        caplog.clear()
        handler.release("b")
        await eventually(lambda: "a commit failed with TimeoutError" in caplog.text)
    await topic.send("c")
    await topic.until_committed(3)
    assert handler.finished == [0, 1, 2]
    assert not run.done()
