"""Keys are data, whatever is in them."""

import asyncio
import enum
import uuid

import pytest

from keyedlock import Limiter, Reservoir
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import LEASE, soon
from tests.support.waiting import eventually

pytestmark = on_servers

ODD_KEYS = [
    *("}", "{", "{}", "{0}", ":", "a:b", "a", "a\0", "\0", "\0\0", " ", "\r\n", "*", "~", "\x7f", "%s"),
    *(
        "'",
        '"',
        "\\",
        "\\x00",
        "',1)",
        '"]]',
        "😀",
        "\ud83d",
        "\ude00",
        "\ud83d\ude00",
        "\\ud83d",
        "é",
        "e\u0301",
    ),
    *("1", "shard", "GLOBAL", "('a','b')", b"a", b"\xff", b"\0", 1, -1, 0, 2**64, 2**64 + 1),
    *(("a",), ("a", "b"), (("a", "b"),), ("a,b",), uuid.UUID(int=1), str(uuid.UUID(int=1))),
]


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Disguised(str):
    __slots__ = ()

    def __repr__(self):
        return "'other'"

    __str__ = __repr__


async def test_odd_keys_stay_apart(new_lock):
    lock, other = new_lock(), new_lock()
    holds = [await lock.acquire(key, timeout=0) for key in ODD_KEYS]
    for hold in holds:
        assert [each.fencing_token for each in (await other.status(hold.key)).holders] == [hold.fencing_token]
        await hold.release()
        await other.run(hold.key, echo, timeout=0)


async def test_odd_keys_come_back_whole_when_they_are_reaped(new_lock, proxy):
    events = []
    doomed, heir = new_lock(proxy.url, lease=2 * LEASE), new_lock(on_event=events.append)
    await asyncio.gather(*map(doomed.acquire, ODD_KEYS))
    proxy.swallow()
    await soon(asyncio.gather(*(heir.run(key, echo) for key in ODD_KEYS)))
    await eventually(lambda: {event.key for event in events if event.kind == "reaped"} == {*ODD_KEYS})


async def test_odd_keys_keep_their_own_reservoirs_and_job_ids(connect):
    limiter = Limiter(Reservoir(1), name="n", backend=connect())
    await asyncio.gather(*(limiter.run(key, echo, timeout=0, job_id=key) for key in ODD_KEYS))
    assert await asyncio.gather(*map(limiter.try_acquire, ODD_KEYS)) == [None] * len(ODD_KEYS)


@pytest.mark.parametrize(("key", "equal"), [(Colour.RED, "red"), (Level.LOW, 1), (Disguised("a"), "a")])
async def test_an_instance_of_a_subclass_is_the_key_that_it_equals(new_lock, key, equal):
    other = new_lock()
    async with new_lock()(key):
        assert await other.try_acquire(equal) is None
        await other.run("other", echo, timeout=0)


async def test_many_of_the_longest_keys_at_once(new_lock):
    lock = new_lock()
    keys = [f"{number:04094}" for number in range(500)]
    assert await asyncio.gather(*(lock.run(key, echo, key, timeout=0) for key in keys)) == keys
