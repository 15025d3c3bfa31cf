"""A topic that is deleted, made anew and refilled past the old position while the consumer does not read."""

import asyncio
import concurrent.futures

from keyedlock.kafka import _committing, _member
from tests.kafka.support import Handler, Topic, on_every_protocol, paused_for
from tests.support.waiting import eventually

OLD = ["hung", *"abcde"]
NEW = ["new"] * 9


class NewRecords(Handler):
    """Also notes the offsets of the new topic's records."""

    def __init__(self, held=()):
        super().__init__(held)
        self.new = []

    async def __call__(self, record):
        await super().__call__(record)
        if record.key == b"new":
            self.new.append(record.offset)


def replace_while_the_loop_stalls(topic, longer_by=0):
    async def replace():
        async with Topic(topic.bootstrap) as same:
            same.name, same.partitions = topic.name, topic.partitions
            await same.make_anew()
            await same.send(NEW)
            await asyncio.sleep(longer_by)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(asyncio.run, replace()).result()


@on_every_protocol
async def test_a_stalled_consumer_handles_the_new_topic_from_its_start_and_in_order(topic, caplog):
    await topic.fill(OLD)
    handler = NewRecords(held=["hung"])
    topic.start(handler, revoke_timeout=0)
    await topic.until_recorded(range(1, 6))
    replace_while_the_loop_stalls(topic, 0.4)
    await eventually(lambda: 8 in handler.new)
    assert handler.new[:9] == list(range(9))
    await topic.until_committed(9)
    assert "made anew" in caplog.text


async def test_a_paused_partition_starts_again(topic):
    await topic.create(1)
    # More than confluent-kafka's buffer takes, so that it stops fetching too.
    await topic.send(["hung"] * 7, value=lambda _: bytes(500_000))
    handler = NewRecords(held=["hung"])
    consumer, _ = topic.start(handler, max_pending=2, revoke_timeout=0)
    await eventually(lambda: paused_for(consumer, "max_pending"))
    await topic.until_committed(0)
    replace_while_the_loop_stalls(topic)
    handler.release("hung")
    await topic.until_committed(9)
    assert handler.new[-9:] == list(range(9))


async def test_the_last_commit_says_nothing_of_the_old_topic(topic, monkeypatch):
    monkeypatch.setattr(_member, "_MONITOR_SECONDS", 1000)
    await topic.fill(["a", "b", *OLD])
    handler = NewRecords(held=["hung"])
    _, run = topic.start(handler, commit_interval=1000)
    await eventually(lambda: len(handler.finished) == 7)
    await topic.send("f")
    await eventually(lambda: len(handler.finished) == 8)
    replace_while_the_loop_stalls(topic)
    run.cancel()
    await asyncio.wait([run])
    assert await topic.commit() in [(0, ""), (None, "")]


async def test_a_last_commit_that_reaches_the_new_topic_is_taken_back(topic, monkeypatch):
    monkeypatch.setattr(_member, "_MONITOR_SECONDS", 1000)
    send_commit = _committing.Committer._send_commit

    async def replace_and_send(committer, commits):
        monkeypatch.setattr(_committing.Committer, "_send_commit", send_commit)
        await topic.make_anew()
        await topic.send(NEW)
        return await send_commit(committer, commits)

    await topic.fill(["hung"] * 7)
    await topic.write_commit(1, "")
    handler = Handler()
    # A long session, so that no renewal of the lease commits first.
    consumer, _ = topic.start(handler, topic.consumer(session_timeout_ms=60_000), commit_interval=1000)
    await eventually(lambda: len(handler.finished) == 6)
    monkeypatch.setattr(_committing.Committer, "_send_commit", replace_and_send)
    await consumer.aclose()
    assert await topic.commit() in [(0, ""), (None, "")]
