"""A member that the group may have dropped, as it was cut off from the broker or its loop stood still."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

from keyedlock import Semaphore
from keyedlock.kafka import KeyedConsumer
from keyedlock.kafka._committing import Committer
from tests.kafka.network import proxy_to
from tests.kafka.support import DeadLetters, Handler, impatient, on_aiokafka, on_every_protocol, taking_plain
from tests.support.clock import until_blocked
from tests.support.waiting import eventually

WARNING = "may have dropped this member"


async def take_over_and_leave(topic, records):
    handler = Handler()
    consumer = KeyedConsumer(topic.consumer(), [topic.name], taking_plain(handler))
    run = asyncio.create_task(consumer.run())
    await eventually(lambda: len(handler.finished) == records)
    await consumer.aclose()
    await run


async def check_that_a_dropped_member_starts_nothing(topic, **options):
    await topic.fill("aabab")
    await topic.set_session_timeout(2500)
    started = []

    async def handle(record):
        started.append(record.offset)
        if len(started) == 1:
            await topic.until_committed(0)
            with ThreadPoolExecutor() as thread:
                thread.submit(asyncio.run, take_over_and_leave(topic, 5)).result()

    topic.start(handle, impatient(topic, 2500), concurrency=1, **options)
    await topic.until_committed(5)
    await topic.send("a")
    await topic.until_committed(6)
    assert started == [0, 5]


@on_every_protocol
async def test_a_member_that_was_dropped_starts_no_record_and_does_not_undo_its_successors_commit(topic):
    await check_that_a_dropped_member_starts_nothing(topic)


@on_aiokafka
async def test_a_member_that_was_dropped_starts_no_record_that_waited_for_the_limiter(topic):
    await check_that_a_dropped_member_starts_nothing(topic, limiter=Semaphore(1))


@on_every_protocol
@pytest.mark.parametrize("stalls", [[3.1], [1.1] * 3], ids=["one", "several in a row"])
async def test_a_member_that_kept_its_place_asks_the_group_and_goes_on(topic, stalls, monkeypatch):
    await topic.fill("aab")
    steps, send_commit = [], Committer._send_commit

    async def noting_commit(committer, commits):
        await send_commit(committer, commits)
        steps.append("commit")
        return True

    async def handle(record):
        steps.append(record.offset)
        if record.offset == 0:
            await eventually(lambda: consumer.stats()[topic.name, 0].committed == 0)
            for seconds in stalls:
                time.sleep(seconds)
                await asyncio.sleep(0)
            steps.append("woke")

    monkeypatch.setattr(Committer, "_send_commit", noting_commit)
    inner = impatient(topic, 6000, heartbeat_interval_ms=2000)  # The lease is at most 3 s.
    consumer, _ = topic.start(handle, inner, concurrency=1, commit_interval=1000)
    await eventually(lambda: 2 in steps)
    assert steps[steps.index("woke") :][:2] == ["woke", "commit"]


@on_every_protocol
async def test_a_member_that_is_cut_off_starts_no_record_beside_its_successor_and_comes_back(topic):
    await topic.fill("aaaaa")
    await topic.set_session_timeout(2500)
    handler = Handler(held="a")
    async with proxy_to(topic.bootstrap) as (proxy, address):
        consumer, _ = topic.start(handler, impatient(topic, 2500, bootstrap_servers=address))
        await topic.until_committed(0)
        await eventually(lambda: handler.started)
        proxy.swallow()
        await take_over_and_leave(topic, 5)
        handler.release("a")
        await until_blocked()
        assert handler.started == [0]

        proxy.heal()
        await topic.send("a")
        await topic.until_committed(6)
        await consumer.aclose()
    assert handler.started == [0, 5]


@on_every_protocol
async def test_a_member_that_is_back_before_the_group_drops_it_goes_on_and_repeats_nothing(topic, caplog):
    await topic.fill("a" * 5)
    handler = Handler(held="a")
    async with proxy_to(topic.bootstrap) as (proxy, address):
        inner = impatient(topic, 6000, heartbeat_interval_ms=2000, bootstrap_servers=address)
        consumer, _ = topic.start(handler, inner)
        await topic.until_committed(0)
        await eventually(lambda: handler.started)
        proxy.hold()
        await eventually(lambda: not consumer._member._lease.is_valid())
        handler.release("a")
        await eventually(lambda: WARNING in caplog.text)
        assert handler.started == [0]

        proxy.heal()
        await topic.until_committed(5)
        await consumer.aclose()
    assert handler.started == [0, 1, 2, 3, 4]


@on_aiokafka
async def test_a_member_that_was_dropped_does_not_park_a_record_that_its_successor_has_handled(topic):
    await topic.fill("a")
    parked = DeadLetters()

    async def handle(record):
        if record.offset == 0:
            await topic.until_committed(0)
            with ThreadPoolExecutor() as thread:
                thread.submit(asyncio.run, take_over_and_leave(topic, 1)).result()
            raise TimeoutError  # As the handler's own timeout would, after a stall.

    topic.start(handle, impatient(topic, 1500), dead_letter=parked)
    await topic.until_committed(1)
    await topic.send("a")
    await topic.until_committed(2)
    assert parked == []


@on_every_protocol
async def test_an_idle_member_renews_its_lease_with_one_partition_so_the_next_record_does_not_wait(
    topic, monkeypatch
):
    await topic.fill("a", "b", "c")
    renewals, send_commit = [], Committer._send_commit

    async def noting_commit(committer, commits):
        renewals.append((len(commits), committer._lease.is_valid()))
        return await send_commit(committer, commits)

    inner = impatient(topic, 10_000, heartbeat_interval_ms=5000)  # The lease is 4 s.
    consumer, _ = topic.start(Handler(), inner, commit_interval=1000)
    await eventually(lambda: [each.committed for each in consumer.stats().values()] == [1, 1, 1])
    monkeypatch.setattr(Committer, "_send_commit", noting_commit)
    await eventually(lambda: len(renewals) >= 2)
    assert set(renewals) == {(1, True)}


@pytest.mark.parametrize("client", ["cooperative"])
async def test_commits_do_not_renew_the_lease_of_a_member_that_has_stopped_polling(topic, monkeypatch):
    await topic.fill("a")
    consumer, _ = topic.start(Handler(), impatient(topic, 6000, heartbeat_interval_ms=2000))
    await topic.until_committed(1)
    member, fetch, polling = consumer._member, consumer._member._client.fetch, asyncio.Event()

    async def fetch_later(*arguments):
        await polling.wait()
        return await fetch(*arguments)

    monkeypatch.setattr(member._client, "fetch", fetch_later)
    await eventually(lambda: not member._lease.is_valid())
    # The group still accepts this.
    await member._client.commit(
        {name: each.commit_state.committed for name, each in member._assignment.items()}
    )
    polling.set()
    await eventually(member._lease.is_valid)


def report(consumer, monkeypatch, *codes):
    """Have librdkafka's next poll bring these errors."""
    client = consumer._member._client
    poll = client._poll

    def poll_and_report(*arguments):
        monkeypatch.setattr(client, "_poll", poll)
        messages, ends = poll(*arguments)
        return [
            *messages,
            *(SimpleNamespace(error=lambda code=code: KafkaError(code)) for code in codes),
        ], ends

    monkeypatch.setattr(client, "_poll", poll_and_report)


@pytest.mark.parametrize("client", ["new-protocol"])
async def test_a_client_that_dies_as_it_rejoins_is_replaced_and_other_fatal_errors_end_the_run(
    topic, monkeypatch
):
    await topic.fill("a")
    handler = Handler()
    consumer, run = topic.start(handler)
    await topic.until_committed(1)
    before = consumer._member._client._member
    report(consumer, monkeypatch, KafkaError._MAX_POLL_EXCEEDED, KafkaError._FATAL)
    await eventually(lambda: run.done() or consumer._member._client._member is not before)
    assert not run.done()
    await topic.send("a")
    await topic.until_committed(2)
    assert handler.started == [0, 1]

    report(consumer, monkeypatch, KafkaError._FATAL)
    with pytest.raises(KafkaException):
        await run
