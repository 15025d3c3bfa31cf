"""What a commit remembers of the records after it, and when that must not be believed."""

import asyncio
import json
import random
import time

import pytest

from keyedlock.kafka import KeyedConsumer, _fetching, _metadata
from tests.kafka.support import (
    Arrivals,
    Handler,
    Topic,
    first,
    on_aiokafka,
    paused_for,
    source,
    taking_plain,
)
from tests.support import children
from tests.support.waiting import eventually

KEYS = ["hung", "a", "b", "hung", "c", "d"]
TIME = time.time_ns() // 1_000_000


async def leave_a_commit(topic, keys=KEYS, consumer=None, **options):
    """Finish every record but those of "hung", stop, and return the commit."""
    await topic.create(1)
    await topic.send(keys, **options)
    handler = Handler(held=["hung"])
    _, run = topic.start(handler, consumer)
    await eventually(lambda: len(handler.finished) == len(keys) - keys.count("hung"))
    run.cancel()
    await asyncio.wait([run])
    return await topic.commit()


async def handled_by_a_successor(topic, end, consumer=None):
    handler = Handler()
    successor, _ = topic.start(handler, consumer)
    await topic.until_committed(end)
    await successor.aclose()
    return sorted(handler.finished)


async def hang_at_the_first_record(client, bootstrap, name):
    inner = source(client, bootstrap, name, group_instance_id="only")
    await KeyedConsumer(inner, [name], taking_plain(Handler(held=["hung"])), commit_interval=0.1).run()


@pytest.mark.slow
async def test_30_000_records_pass_a_hung_one_and_none_runs_again_after_a_kill(topic):
    await topic.fill(["hung", *(str(offset % 1000) for offset in range(30_000))])
    with children.Child(hang_at_the_first_record, topic.client, topic.bootstrap, topic.name):
        await topic.until_recorded(range(1, 30_001))
    await topic.send("x")
    same_instance = topic.consumer(group_instance_id="only")  # So that the group need not wait for the dead.
    assert await handled_by_a_successor(topic, 30_002, same_instance) == [0, 30_001]


async def test_a_stop_that_times_out_repeats_only_what_it_cancelled(topic):
    await topic.fill(KEYS)
    handler = Handler(held=["hung"])
    consumer, _ = topic.start(handler, commit_interval=1000)
    await eventually(lambda: len(handler.finished) == 4)
    with pytest.raises(TimeoutError):
        await consumer.aclose(0.01)
    assert await handled_by_a_successor(topic, 6) == [0, 3]


async def test_an_owner_that_has_read_little_passes_on_all_that_it_inherited(topic):
    await leave_a_commit(topic, ["hung", "a", "hung", "b", "hung", "c", "hung", "d"])
    handler = Handler(held=["hung"])

    async def finish_only_the_first(record):
        await (handler(record) if record.offset else asyncio.sleep(0))

    consumer, run = topic.start(finish_only_the_first, max_pending=1)
    await topic.until_committed(2)
    assert first(consumer).lag == 3
    run.cancel()
    await asyncio.wait([run])
    assert await handled_by_a_successor(topic, 8) == [2, 4, 6]


@pytest.mark.parametrize(("key", "value"), [(None, b""), (b"", None)])
async def test_either_client_believes_the_other(topic, key, value):
    await leave_a_commit(topic, [*KEYS, key], value=lambda _: value)
    topic.client = {"aiokafka": "confluent", "confluent": "aiokafka"}[topic.client]
    assert await handled_by_a_successor(topic, 7) == [0, 3]


@on_aiokafka
async def test_a_deserializer_does_not_change_how_a_record_is_recognised(topic):
    inner = topic.consumer(value_deserializer=json.loads)
    await leave_a_commit(topic, consumer=inner, value=lambda number: b'{"n": %d}' % number)
    topic.client = "confluent"
    assert await handled_by_a_successor(topic, 6) == [0, 3]


@on_aiokafka
async def test_a_deserializer_that_returns_none_does_not_change_how_another_record_is_recognised(topic):
    inner = topic.consumer(value_deserializer=json.loads)
    await leave_a_commit(topic, ["hung", "a", None], inner, value=[b"0", b"null", b"2"].__getitem__)
    topic.client = "confluent"
    assert await handled_by_a_successor(topic, 3) == [0]


@pytest.mark.parametrize("change", ["foreign", "damaged", "a later version", "a reset offset"])
async def test_metadata_that_is_not_sound_skips_nothing(topic, change, caplog):
    offset, text = await leave_a_commit(topic, ["first", *KEYS])
    offset, text = {
        "foreign": (offset, "bgAFAAAA, by another tool: é"),
        "damaged": (offset, text[:25] + text[25:].swapcase()),
        "a later version": (offset, text.replace(":1:", ":2:")),
        "a reset offset": (0, text),
    }[change]
    await topic.write_commit(offset, text)
    assert await handled_by_a_successor(topic, 7) == list(range(offset, 7))
    assert "Every record from the commit on will be handled" in caplog.text


async def test_metadata_that_was_copied_to_another_topic_skips_nothing(topic):
    commit = await leave_a_commit(topic, timestamp_ms=TIME)
    async with Topic(topic.bootstrap, topic.client) as copy:
        await copy.create(1)
        await copy.send(KEYS, timestamp_ms=TIME)
        await copy.write_commit(*commit)
        assert await handled_by_a_successor(copy, 6) == list(range(6))


@pytest.mark.parametrize(
    ("same", "length"), [(0, 6), (4, 9), (4, 4)], ids=["made anew", "cut and regrown", "cut"]
)
async def test_metadata_about_another_log_skips_nothing(topic, same, length):
    commit = await leave_a_commit(topic, timestamp_ms=TIME)
    await topic.make_anew()
    # Only the values tell the new records from the old ones: not their times, keys or sizes.
    await topic.send((KEYS * 2)[:length], value=lambda n: b"%d" % n if n < same else b"x", timestamp_ms=TIME)
    await topic.write_commit(*commit)
    inner = topic.consumer(auto_offset_reset="latest")
    assert await handled_by_a_successor(topic, length, inner) == list(range(length))


async def test_an_anchor_that_never_arrives_is_given_up(topic, monkeypatch):
    monkeypatch.setattr(_fetching, "_VERIFY_SECONDS", 0.3)
    await topic.fill("abc")
    async with topic.producer(transactional_id=topic.name) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(topic.name, b"", b"aborted")
        await producer.abort_transaction()
    claim = _metadata.Progress(0, [range(1, 4)], _metadata.Anchor(3, bytes(8)))
    await topic.write_commit(0, _metadata.encode(topic.name, 0, claim)[0])
    inner = topic.consumer(isolation_level="read_committed")
    assert await handled_by_a_successor(topic, 5, inner) == [0, 1, 2]


async def test_what_is_finished_stays_so_when_retention_has_taken_the_committed_record(topic):
    await leave_a_commit(topic)
    await topic.delete_before(2)
    assert await handled_by_a_successor(topic, 6) == [3]


async def test_a_log_that_goes_back_under_a_running_consumer_is_handled_from_there(topic):
    await topic.fill(KEYS)
    handler = Handler(held=["hung"])
    topic.start(handler, topic.consumer(metadata_max_age_ms=300), revoke_timeout=0)
    await topic.until_recorded(range(1, 3), range(4, 6))
    await topic.make_anew()
    await topic.send("xy")
    await topic.until_committed(2)
    assert handler.finished[4:] == [0, 1]


async def test_a_partition_whose_metadata_is_full_pauses_says_why_and_repeats_nothing(topic, caplog):
    keys = random.Random(1).choices(["hung", "a", "b"], k=26_000)
    await topic.fill(keys)
    handler, arrivals = Handler(held=["hung"]), Arrivals()
    consumer, run = topic.start(handler, max_pending=20_000, commit_interval=0.2, on_event=arrivals)
    await eventually(lambda: "has no room for more records" in caplog.text)

    def only_the_hung_key_is_left():
        stats = first(consumer)
        return stats.pause_reason == "metadata" and stats.busiest_key_records == stats.running + stats.queued

    await eventually(only_the_hung_key_is_left, interval=0.2)
    assert 10_000 < len(arrivals) < len(keys)
    run.cancel()
    await asyncio.wait([run])
    rest = await handled_by_a_successor(topic, len(keys))
    assert sorted([*handler.finished, *rest]) == list(range(len(keys)))


async def test_a_partition_whose_metadata_was_full_goes_on_when_old_records_finish(topic):
    await topic.fill(random.Random(1).choices(["hung", "a", "b"], k=26_000))
    handler = Handler(held=["hung"])
    consumer, _ = topic.start(handler, max_pending=20_000, commit_interval=0.2)
    await eventually(lambda: paused_for(consumer, "metadata"), interval=0.1)
    handler.release("hung")
    await topic.until_committed(26_000)
