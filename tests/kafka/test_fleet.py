"""20,000 records, and consumer processes that come and go."""

import asyncio
import contextlib
import os
import random
from collections import Counter, defaultdict

import pytest
from aiokafka import AIOKafkaConsumer

from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import QUICK
from tests.support import children
from tests.support.waiting import eventually

RECORDS, KEYS, PARTITIONS = 20_000, 500, 8
STAGES = 5


async def member(bootstrap, topic, journal_path, name, session_ms):
    # Appends are atomic, so the journal has the order of events across all the processes.
    journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND)
    pace = random.Random(name)
    limit = 0.1

    async def handle(record):
        line = b" %s %s %s\n" % (name.encode(), record.key, record.value)
        os.write(journal, b"start" + line)
        await asyncio.sleep(pace.uniform(0, limit))
        os.write(journal, b"end" + line)

    inner = AIOKafkaConsumer(
        bootstrap_servers=bootstrap, group_id=topic, session_timeout_ms=session_ms, **QUICK
    )
    consumer = KeyedConsumer(inner, [topic], handle, concurrency=48, max_pending=600, commit_interval=0.2)
    children.send("loaded")
    await children.receive()
    run = asyncio.create_task(consumer.run())
    while await children.receive() == "hurry":
        limit = 0.002
    await consumer.aclose()
    await run


class Journal:
    def __init__(self, path):
        self.path = path
        path.touch()

    def handled_by(self, name):
        return self.path.read_bytes().count(b"end %s " % name.encode())

    def entries(self):
        lines = map(str.split, self.path.read_text().splitlines())
        return [(kind, name, key, int(number)) for kind, name, key, number in lines]


@pytest.mark.parametrize("kills", [False, True], ids=["graceful", "with kills"])
async def test_every_record_is_handled_in_order_while_members_come_and_go(topic, tmp_path, kills):
    journal, choose = Journal(tmp_path / "journal"), random.Random(4)
    names = [f"m{number}" for number in range(STAGES)]
    session_ms = 2500 if kills else 30_000
    with contextlib.ExitStack() as stack:
        fleet = {
            name: stack.enter_context(
                children.Child(member, topic.bootstrap, topic.name, str(journal.path), name, session_ms)
            )
            for name in names
        }
        await topic.create(PARTITIONS)
        await topic.send(f"k{choose.randrange(KEYS)}" for _ in range(RECORDS))
        for child in fleet.values():
            await child.receive()

        # Each newcomer joins a working group, and then the oldest of three goes.
        for stage, name in enumerate(names):
            fleet[name].send("join")
            await eventually(lambda name=name: journal.handled_by(name) >= 100, interval=0.05)
            if stage >= 2:
                leaver = fleet[names[stage - 2]]
                if kills and stage != 3:
                    leaver.kill()
                else:
                    leaver.send("leave")
                    await leaver.result()
        assert sum(map(journal.handled_by, names)) < RECORDS, "The changes came too late to prove anything."

        for name in names[-2:]:
            fleet[name].send("hurry")
        async with asyncio.timeout(60):
            while sum(offset or 0 for offset in await topic.committed()) < RECORDS:
                await asyncio.sleep(0.1)
        for name in names[-2:]:
            fleet[name].send("leave")
            await fleet[name].result()

    entries = journal.entries()
    handled = Counter(number for kind, _, _, number in entries if kind == "end")
    assert sorted(handled) == list(range(RECORDS))
    assert_each_key_starts_a_new_record_only_after_the_one_before(entries)
    if kills:
        assert len(entries) > 2 * RECORDS, "The kills interrupted nothing."
    else:
        assert len(entries) == 2 * RECORDS


def assert_each_key_starts_a_new_record_only_after_the_one_before(entries):
    first_deliveries, ended = defaultdict(list), set()
    for kind, _, key, number in entries:
        seen = first_deliveries[key]
        if kind == "end":
            ended.add(number)
        elif number not in seen:
            assert not seen or (seen[-1] < number and seen[-1] in ended), (key, seen, number)
            seen.append(number)
    assert len(first_deliveries) == KEYS
