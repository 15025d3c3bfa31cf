"""A member that is dropped in the middle of a backlog, after ten seconds of silence."""

import asyncio
import os
import signal
from collections import defaultdict

import pytest

from keyedlock.kafka import KeyedConsumer
from tests.kafka.network import proxy_to
from tests.kafka.support import on_every_protocol, plain, source
from tests.support import children
from tests.support.waiting import eventually

KEYS, RECORDS, FAULT_AT = 20, 4000, 200


def journalling(path, name, seconds, stop_at=None):
    async def handle(record):
        record = plain(record)
        # Appends are atomic, so the journal has the order of starts across both processes.
        journal = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.write(journal, b"%s %s %d\n" % (name.encode(), record.key, record.offset))
        os.close(journal)
        if record.offset == stop_at:
            signal.raise_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)

    return handle


async def old_member(client, address, topic, path, stop_at):
    inner = source(client, address, topic, session_timeout_ms=10_000, heartbeat_interval_ms=3000)
    await KeyedConsumer(inner, [topic], journalling(path, "old", 0.2, stop_at)).run()


@on_every_protocol
@pytest.mark.parametrize("fault", ["packets dropped", "connections refused", "process stopped"])
async def test_no_key_goes_back_to_an_old_record(topic, tmp_path, fault):
    (path := tmp_path / "journal").touch()
    await topic.fill([f"k{number % KEYS}" for number in range(RECORDS)])

    def starts():
        return [line.split() for line in path.read_text().splitlines()]

    stop_at = FAULT_AT if fault == "process stopped" else None
    async with proxy_to(topic.bootstrap) as (proxy, address):
        with children.Child(old_member, topic.client, address, topic.name, str(path), stop_at) as old:
            await eventually(lambda: ["old", "k0", str(FAULT_AT)] in starts())
            if fault == "packets dropped":
                proxy.swallow()
            elif fault == "connections refused":
                proxy.refuse()
                proxy.cut()
            successor, _ = topic.start(journalling(path, "new", 0))
            await topic.until_committed(RECORDS)
            await successor.aclose()
            proxy.heal()
            old.resume()
            await topic.send(["k0"])
            await eventually(lambda: starts()[-1] == ["old", "k0", str(RECORDS)], timeout=60)

    names = [name for name, _, _ in starts()]
    since_takeover = defaultdict(list)
    for _, key, offset in starts()[names.index("new") :]:
        since_takeover[key].append(int(offset))
    assert names[names.index("new") :].count("old") == 1
    assert all(offsets == sorted(offsets) for offsets in since_takeover.values())
