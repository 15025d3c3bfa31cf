"""A second member joins while handlers run."""

import asyncio
import contextlib

import pytest
from aiokafka.errors import GroupAuthorizationFailedError

from tests.kafka.support import Handler, StubbornHandler, Topic, WatchedConsumer
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def rebalance(topic):
    """Join the group for another topic, so that the partitions are revoked and handed straight back."""
    async with Topic(topic.bootstrap) as other:
        await other.create(1)
        other.start(Handler(), topic.consumer())
        yield


async def test_a_rebalance_waits_for_running_handlers_and_repeats_nothing(topic):
    await topic.fill("aabaa")
    handler, inner = Handler(held="a"), topic.consumer(WatchedConsumer)
    topic.start(handler, inner, commit_interval=1000)
    await eventually(lambda: handler.finished == [2])
    async with rebalance(topic):
        await eventually(lambda: inner.revoking)
        handler.release("a")
        await eventually(lambda: len(handler.finished) >= 5)
    assert handler.started == [0, 2, 1, 3, 4]
    assert inner.delivered == 7


async def test_a_key_handed_straight_back_waits_for_its_old_handler(topic, caplog):
    await topic.fill("aab")
    handler, inner = StubbornHandler(held="a"), topic.consumer(WatchedConsumer)
    topic.start(handler, inner, revoke_timeout=0.05)
    await eventually(lambda: handler.finished == [2])
    async with rebalance(topic):
        await eventually(lambda: handler.finished == [2, 2])
        assert (handler.started, handler.cancelled) == ([0, 2, 2], [0])
        assert await topic.committed() == [0]
        handler.release("a")
        await topic.until_committed(3)
    assert handler.finished == [2, 2, 0, 0, 1]
    assert not handler.overlaps
    assert "cancelling 2 records still unfinished" in caplog.text


async def test_handlers_are_cancelled_before_the_group_would_give_their_partitions_away(topic):
    await topic.fill("a")
    handler, inner = Handler(held="a"), topic.consumer(WatchedConsumer, rebalance_timeout_ms=1500)
    topic.start(handler, inner, revoke_timeout=1000)
    await eventually(lambda: handler.started)
    async with rebalance(topic):
        await eventually(lambda: handler.started == [0, 0])
        assert handler.cancelled == [0]


async def test_a_member_that_the_group_has_dropped_starts_nothing_more_and_lives_on(topic, caplog):
    await topic.fill("aab")
    handler, inner = Handler(held="a"), topic.consumer(WatchedConsumer, session_timeout_ms=2500)
    _, run = topic.start(handler, inner, commit_interval=1000)
    await eventually(lambda: handler.finished == [2])
    await topic.until_committed(0)
    inner._coordinator.member_id = "forgotten"  # The broker now refuses us, as after a long stall.
    await eventually(lambda: "a commit failed with CommitFailedError" in caplog.text)
    assert inner.revoking
    handler.release("a")
    await topic.send("c")
    await eventually(lambda: 3 in handler.finished)
    assert handler.started[:4] == [0, 2, 0, 2]
    assert sorted(set(handler.finished)) == [0, 1, 2, 3]
    assert not run.done()


async def test_a_commit_that_can_never_work_ends_the_run(topic):
    class Forbidden(WatchedConsumer):
        async def commit(self, offsets):
            raise GroupAuthorizationFailedError

    await topic.fill("a")
    _, run = topic.start(Handler(), topic.consumer(Forbidden))
    with pytest.raises(GroupAuthorizationFailedError):
        await run


async def test_a_full_partition_is_paused_again_after_a_rebalance(topic):
    await topic.fill("a" * 50)
    handler, inner = Handler(held="a"), topic.consumer(WatchedConsumer)
    topic.start(handler, inner, max_pending=5, revoke_timeout=0)
    await eventually(inner.paused)
    async with rebalance(topic):
        await eventually(lambda: handler.started == [0, 0] and inner.paused())
        assert inner.delivered == 10
        handler.release("a")
        await topic.until_committed(50)


async def test_closing_in_the_middle_of_a_rebalance_commits_everything(topic):
    await topic.fill("ab")
    handler, inner = Handler(held="a"), topic.consumer(WatchedConsumer)
    consumer, run = topic.start(handler, inner, commit_interval=1000)
    await eventually(lambda: handler.finished)
    async with rebalance(topic):
        await eventually(lambda: inner.revoking)
        asyncio.get_running_loop().call_later(0.05, handler.release, "a")
        await consumer.aclose()
        await run
    assert (handler.finished, await topic.committed()) == ([1, 0], [2])
