"""A Redis that has reached `maxmemory`, with and without eviction."""

import asyncio
import contextlib
import re

import pytest

from keyedlock import BackendError, KeyedLock, Limiter, UniqueJobs, Window
from keyedlock.redis._connection import resp
from tests.support.calls import echo
from tests.support.docs import ROOT
from tests.support.proxy import REPLIES, Proxy
from tests.support.redis_servers import HOST, RedisServer
from tests.support.remote import NO_RENEWAL, soon
from tests.support.waiting import eventually

LEAST_RIGHTS = " ".join(re.search(r"```text\n(~[^`]+)", (ROOT / "docs/redis.md").read_text())[1].split())


def fill_with_a_cache(server):
    with server.client() as client, client.pipeline(transaction=False) as pipeline:
        for number in range(2000):
            pipeline.set(f"cache:{number}", "x" * 10_000, ex=3600)
            if number % 20 == 19:  # Requests that Redis has read count as used memory too.
                pipeline.execute()
    assert server.call("DBSIZE") < 1000


def least_rights(prefix):
    return f"on >secret {LEAST_RIGHTS.replace('keyedlock', prefix)}"


@contextlib.asynccontextmanager
async def refusing_scripts_with_no_key(server):
    """Give the URL of a relay to `server` that refuses them, as ElastiCache Serverless does."""

    async def read_word(reader):
        length = int((await reader.readline())[1:])
        return (await reader.readexactly(length + 2))[:length]

    async def pass_requests(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            while header := await reader.readline():
                words = [await read_word(reader) for _ in range(int(header[1:]))]
                if words[0].startswith(b"EVAL") and words[2] == b"0":
                    words[:2] = "EVAL", "return redis.error_reply('ERR a script needs a key')"
                writer.write(resp.command(*words))

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, server.port)
        relays.create_task(pass_requests(from_client, to_server))
        with contextlib.closing(to_client), contextlib.suppress(ConnectionResetError):
            while replies := await from_server.read(65536):
                to_client.write(replies)

    async with asyncio.TaskGroup() as relays:
        listener = await asyncio.start_server(lambda *streams: relays.create_task(relay(*streams)), HOST)
        with contextlib.closing(listener):
            yield f"redis://{HOST}:{listener.sockets[0].getsockname()[1]}"


async def assert_a_cache_evicts_nothing(connect, server, url):
    async with connect(url, lease=NO_RENEWAL) as one, connect(url, lease=NO_RENEWAL) as other:
        first, second = (Limiter(concurrency=1, name="n", backend=each) for each in (one, other))
        used, unused = (Limiter(Window(1, per=60), name="rate", backend=each) for each in (one, other))
        await asyncio.gather(*map(first.acquire, range(50)), *(used.run(key, echo) for key in range(50)))
        await asyncio.to_thread(fill_with_a_cache, server)
        for limiter in second, unused:
            assert await asyncio.gather(*map(limiter.try_acquire, range(50))) == [None] * 50


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl"])
@pytest.mark.parametrize("rights", ["", "-persist"])
async def test_a_cache_cannot_evict_holds_or_rates(connect, caplog, policy, rights):
    users = {"app": f"on >secret ~* &* +@all {rights}"}
    with RedisServer(maxmemory="4mb", maxmemory_policy=policy, users=users) as server:
        await assert_a_cache_evicts_nothing(connect, server, server.url_for("app", "secret"))
    assert caplog.text.count(f"maxmemory-policy {policy}") == 2


@pytest.mark.parametrize("obstacle", ["rights", "no INFO", "no script without a key"])
async def test_a_policy_that_cannot_be_read_is_taken_to_evict(connect, caplog, prefix, obstacle):
    config = {"rename_command": 'INFO ""'} if obstacle == "no INFO" else {}
    users = {"app": least_rights(prefix)}
    with RedisServer(maxmemory="4mb", maxmemory_policy="volatile-ttl", users=users, **config) as server:
        async with refusing_scripts_with_no_key(server) as relayed:
            urls = {"rights": server.url_for("app", "secret"), "no INFO": server.url}
            await assert_a_cache_evicts_nothing(connect, server, urls.get(obstacle, relayed))
    assert caplog.text.count("does not tell its maxmemory-policy") == 2


async def test_an_outage_at_the_first_connect_does_not_hide_the_policy(new_lock, own_redis, caplog):
    own_redis.call("CONFIG", "SET", "min-replicas-to-write", 1)
    with Proxy(own_redis.port) as proxy:
        proxy.hold(REPLIES)  # So that the outage ends between the handshake and the first request.
        lock = new_lock(f"redis://{HOST}:{proxy.port}")
        request = asyncio.ensure_future(lock.acquire("k"))
        await eventually(lambda: "errorstat_NOREPLICAS" in own_redis.call("INFO", "errorstats"))
        own_redis.call("CONFIG", "SET", "min-replicas-to-write", 0)
        proxy.heal()
        hold = await soon(request)
        [state] = own_redis.call("KEYS", "*:state")
        ttl = own_redis.call("TTL", state)
        await hold.release()
    assert ttl > 0
    assert "maxmemory-policy" not in caplog.text


@pytest.mark.parametrize("may_persist", [False, True])
async def test_an_expiry_that_cannot_be_removed_is_reported(connect, caplog, prefix, may_persist):
    with RedisServer(users={"app": least_rights(prefix) + " +persist" * may_persist}) as server:
        async with connect(server.url) as earlier, connect(server.url_for("app", "secret")) as later:
            await asyncio.gather(*map(KeyedLock(name="n", backend=earlier).acquire, range(50)))
            server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
            await asyncio.gather(*map(KeyedLock(name="n", backend=later).status, range(50)))
            has_expiry = {server.call("TTL", key) > 0 for key in server.call("KEYS", "*:state")}
    assert has_expiry == {not may_persist}
    assert caplog.text.count("may not run PERSIST") == (not may_persist)


async def test_an_expiry_from_before_redis_evicted_is_removed(new_lock, own_redis):
    await new_lock(own_redis.url).acquire("k")
    [state] = own_redis.call("KEYS", "*:state")
    assert own_redis.call("TTL", state) > 0
    own_redis.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    await new_lock(own_redis.url).status("k")
    assert own_redis.call("TTL", state) == -1


@pytest.mark.parametrize(
    ("config", "is_warned"),
    [
        ({"maxmemory": "100mb", "maxmemory_policy": "allkeys-lru"}, True),
        ({"maxmemory_policy": "allkeys-lru"}, False),
        ({"maxmemory": "100mb"}, False),
    ],
)
async def test_a_policy_that_can_drop_a_hold_is_named_at_first_use(connect, caplog, config, is_warned):
    with RedisServer(rename_command='CONFIG ""', **config) as server:
        backend = connect(server.url)
        await UniqueJobs(name="n", backend=backend).claim("k", "job")
        await KeyedLock(name="n", backend=backend).run("k", echo)
        await backend.aclose()
    assert caplog.text.count("maxmemory-policy allkeys-lru") == is_warned


async def test_a_full_redis_refuses_new_keys_and_serves_the_old(connect):
    with RedisServer(maxmemory="3mb") as server:
        backend = connect(server.url)
        lock, jobs = KeyedLock(name="n", backend=backend), UniqueJobs(name="n", backend=backend)
        limiter = Limiter(Window(5, per=3600), name="rate", backend=backend)
        hold = await lock.acquire("k")
        await jobs.claim("k", "job")
        calls = (limiter.run(key, echo) for key in range(20_000))
        refusals = [each for each in await asyncio.gather(*calls, return_exceptions=True) if each]
        assert {type(each) for each in refusals} == {BackendError}
        assert "maxmemory" in str(refusals[0])
        assert server.call("INFO", "memory")["used_memory"] < 4.5 * 2**20
        server.call("CONFIG", "SET", "maxmemory", 1)
        waiter = lock.submit("k", echo)
        await lock.status("k")
        await hold.release()
        await soon(waiter)
        async with jobs.running("k", "job"):
            pass
        await backend.aclose()
