"""What a script cannot understand, because it is damaged or of a later version, stops nothing else."""

import asyncio
import contextlib
import re
import zlib

import pytest

from keyedlock import BackendError, BackendUnavailable, Bucket, Limiter
from keyedlock._primitives.primitive import factory_of
from tests.support import programs
from tests.support.calls import echo
from tests.support.redis_servers import HOST
from tests.support.remote import LEASE, NO_RENEWAL, hand_over, soon, until_waiting
from tests.support.serving import serving
from tests.support.waiting import eventually

SHARD = zlib.crc32(b"('n','k')") % 16
NEIGHBOUR = next(key for key in range(1000) if zlib.crc32(f"('n',{key})".encode()) % 16 == SHARD)


@pytest.fixture
def stored(redis_server, prefix):
    with redis_server.client() as client:
        yield client, lambda part: f"{prefix}:v1:{{{SHARD}}}:{part}"


async def test_a_waiter_with_an_unknown_kind_of_rate_is_left_to_its_own_process(connect, new_lock, stored):
    (client, key), backend = stored, connect(lease=NO_RENEWAL)
    limiter = Limiter(concurrency=1, name="n", backend=backend)
    later = Limiter(Bucket(1, per=1), concurrency=1, name="n", backend=connect())
    async with limiter(NEIGHBOUR) as bystander:
        async with limiter("k"):
            waiter = later.submit("k", echo)
            await until_waiting(limiter, 1)
            [(field, ticket)] = [
                each for each in client.hgetall(key("state")).items() if b'"bucket"' in each[1]
            ]
            client.hset(key("state"), field, ticket.replace(b'"bucket"', b'"novelt"'))
        assert (await limiter.status("k")).waiting == 1
        client.hset(key("state"), field, ticket)
        await soon(waiter)
    assert not bystander.lost


async def test_an_unknown_member_of_the_idle_set_is_kept_and_removes_nothing(new_lock, stored):
    client, key = stored
    async with new_lock(lease=2 * LEASE)("k"):
        client.zadd(key("idle"), {"h": 1})  # How the members for holders start.
        await eventually(lambda: client.zscore(key("idle"), "h") != 1)
        assert client.zscore(key("idle"), "h") > 1
        assert len((await new_lock().status("k")).holders) == 1


@pytest.mark.parametrize("value", [b"\xc1", b"\x05", b"\x80"], ids=["no record", "a number", "no fields"])
@pytest.mark.parametrize("kind", "kts")
async def test_a_damaged_record_of_a_dead_process_stops_no_other_key(
    spawn, new_lock, redis_url, prefix, stored, kind, value
):
    client, key = stored
    child = spawn(programs.occupy, redis_url, prefix, LEASE, requests=3)
    await child.receive()
    child.kill()
    for field in client.hkeys(key("state")):
        if field.startswith(kind.encode()) and field != b"shard":
            client.hset(key("state"), field, value)
    first, second = (new_lock(lease=2 * LEASE) for _ in range(2))
    async with first(NEIGHBOUR) as hold:
        await asyncio.sleep(1.1 * LEASE)
        for _ in range(2):
            with pytest.raises(BackendError, match="damaged"):
                await second.acquire("k", timeout=5 * LEASE)
    assert not hold.lost
    await hand_over(first, second, NEIGHBOUR)


@pytest.mark.parametrize("reply", [b"+OK\r\n", b"$-1\r\n", b"HTTP/1.1 400 Bad Request\r\n"])
async def test_a_server_that_is_not_redis_gets_an_error_and_no_hang(new_lock, reply):
    async def answer(reader, writer):
        with contextlib.suppress(OSError):
            while request := await reader.read(1 << 20):
                writer.write(reply * len(re.findall(rb"(?:^|\r\n)\*\d+\r\n", request)))

    async with serving(answer) as port:
        lock = new_lock(f"redis://{HOST}:{port}", unavailable_after=0.2)
        with pytest.raises(
            (BackendError, BackendUnavailable), match=r"could not be read|does not speak|handshake|no answer"
        ):
            await soon(lock.acquire("k"), 5)
        await factory_of(lock).backend.aclose()
