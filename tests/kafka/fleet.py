"""20,000 records, and consumer processes that come and go."""

import asyncio
import contextlib
import os
import random
from collections import Counter, defaultdict

from keyedlock.kafka import KeyedConsumer, _metadata
from tests.kafka.support import plain, source
from tests.support import children
from tests.support.waiting import eventually

# Twice what the members finish while they come and go, even if a cold broker makes their joins slow.
RECORDS, KEYS, PARTITIONS = 40_000, 500, 8
STAGES = 5
CONCURRENCY = 48


async def member(client, bootstrap, topic, journal_path, name, session_ms):
    # Appends are atomic, so the journal has the order of events across all the processes.
    journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND)
    pace = random.Random(name)
    limit = 0.1

    async def handle(record):
        record = plain(record)
        line = b" %s %s %d %d\n" % (name.encode(), record.key, record.partition, record.offset)
        os.write(journal, b"start" + line)
        # A few records are slow, so that there are always finished ones past the commit.
        await asyncio.sleep(pace.uniform(0, limit) * (20 if pace.random() < 0.01 else 1))
        os.write(journal, b"end" + line)

    inner = source(client, bootstrap, topic, session_timeout_ms=session_ms)
    consumer = KeyedConsumer(
        inner, [topic], handle, concurrency=CONCURRENCY, max_pending=600, commit_interval=0.2
    )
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

    async def note_commits(self, topic):
        """Write down what the broker has on record as finished, so that later starts can be held to it."""
        lines = []
        for partition, (offset, text) in (await topic.commits()).items():
            progress = _metadata.decode(topic.name, partition, offset, text)
            for each in range(offset), *(progress.finished if progress else []):
                lines.append(f"recorded - {each.start} {partition} {each.stop}\n")
        with self.path.open("ab", buffering=0) as journal:
            journal.write("".join(lines).encode())

    def entries(self):
        lines = map(str.split, self.path.read_text().splitlines())
        return [
            (kind, name, key, int(partition), int(offset)) for kind, name, key, partition, offset in lines
        ]


async def come_and_go(topic, folder, clients, *, kills):
    """Run the fleet, with its members on `clients` in turn, and check its journal."""
    journal, choose = Journal(folder / "journal"), random.Random(4)
    names = [f"m{number}" for number in range(STAGES)]
    where, session_ms = (topic.bootstrap, topic.name, str(journal.path)), 2500 if kills else 30_000
    killed = []
    with contextlib.ExitStack() as stack:
        fleet = {
            name: stack.enter_context(children.Child(member, client, *where, name, session_ms))
            for name, client in zip(names, clients * STAGES, strict=False)
        }
        await topic.create(PARTITIONS)
        await topic.send(f"k{choose.randrange(KEYS)}" for _ in range(RECORDS))
        for child in fleet.values():
            await child.receive()

        # Each newcomer joins a working group, and then the oldest of three goes.
        for stage, name in enumerate(names):
            fleet[name].send("join")
            await eventually(lambda name=name: journal.handled_by(name) >= 300, interval=0.05)
            if stage >= 2:
                leaver = names[stage - 2]
                if kills and stage != 3:
                    fleet[leaver].kill()
                    killed.append(leaver)
                else:
                    fleet[leaver].send("leave")
                    await fleet[leaver].result()
            await journal.note_commits(topic)
        assert sum(map(journal.handled_by, names)) < RECORDS, "The changes came too late to prove anything."

        for name in names[-2:]:
            fleet[name].send("hurry")
        async with asyncio.timeout(60):
            while sum(offset or 0 for offset in await topic.committed()) < RECORDS:
                await journal.note_commits(topic)
                await asyncio.sleep(0.1)
        for name in names[-2:]:
            fleet[name].send("leave")
            await fleet[name].result()

    entries = journal.entries()
    assert len({(partition, offset) for kind, _, _, partition, offset in entries if kind == "end"}) == RECORDS
    assert_each_key_starts_a_new_record_only_after_the_one_before(entries)
    assert_no_key_goes_back_past_what_is_recorded(entries)
    repeats = count_repeats(entries)
    # Only a kill repeats a record, and each kill interrupts some.
    assert repeats.keys() == set(killed), f"{killed} were killed, and the repeats are {repeats}."
    # A member finishes about 160 records between two commits. The rest allows for a commit that is late.
    assert all(count <= CONCURRENCY + 3 * 160 for count in repeats.values()), repeats
    return repeats


def count_repeats(entries):
    """Count the records that were started again, by the member that had started them before."""
    started_by, repeats = {}, Counter()
    for kind, name, _, *record in entries:
        if kind == "start":
            if earlier := started_by.get(tuple(record)):
                repeats[earlier] += 1
            started_by[tuple(record)] = name
    return repeats


def assert_each_key_starts_a_new_record_only_after_the_one_before(entries):
    first_deliveries, ended = defaultdict(list), set()
    for kind, _, key, _, offset in entries:
        if kind == "end":
            ended.add((key, offset))
        elif kind == "start" and offset not in (seen := first_deliveries[key]):
            assert not seen or (seen[-1] < offset and (key, seen[-1]) in ended), (key, seen, offset)
            seen.append(offset)
    assert len(first_deliveries) == KEYS


def assert_no_key_goes_back_past_what_is_recorded(entries):
    unrecorded, newest_recorded, past_the_commit = defaultdict(dict), {}, 0
    for kind, _, key, partition, offset in entries:
        if kind == "start":
            assert offset > newest_recorded.get(key, -1), (key, partition, offset)
        elif kind == "end":
            unrecorded[partition][offset] = key
        else:
            recorded = range(int(key), offset)
            past_the_commit += recorded.start > 0
            for each in [each for each in unrecorded[partition] if each in recorded]:
                its_key = unrecorded[partition].pop(each)
                newest_recorded[its_key] = max(each, newest_recorded.get(its_key, -1))
    assert past_the_commit, "No commit recorded a later record, so this proves nothing."
