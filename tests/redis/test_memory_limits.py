"""A Redis that has reached `maxmemory`, with and without eviction."""

import asyncio
import contextlib
import pickle
import re

import pytest

from keyedlock import (
    BackendError,
    Bucket,
    KeyedLock,
    KeyedPool,
    Limiter,
    Quota,
    ReadWriteLock,
    Reservoir,
    Semaphore,
    UniqueJobs,
    Window,
    blocking,
)
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from keyedlock.redis._connection.scripts import pack_command
from tests.support.calls import echo
from tests.support.docs import documented_rights
from tests.support.proxy import REPLIES, Proxy
from tests.support.redis_servers import HOST, RedisCluster, RedisServer
from tests.support.remote import NO_RENEWAL, soon, until_waiting
from tests.support.serving import serving
from tests.support.waiting import eventually

ALLKEYS = {"maxmemory": "100mb", "maxmemory_policy": "allkeys-lru"}
REFUSAL = "maxmemory-policy allkeys-lru .* noeviction.* allow_eviction=True"


def fill_with_a_cache(server):
    with server.client() as client, client.pipeline(transaction=False) as pipeline:
        for number in range(2000):
            pipeline.set(f"cache:{number}", "x" * 10_000, ex=3600)
            if number % 20 == 19:  # Requests that Redis has read count as used memory too.
                pipeline.execute()
    assert server.call("DBSIZE") < 1000


def least_rights(prefix):
    return f"on >secret {documented_rights('Locks, semaphores and limiters', prefix)} -info"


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
                writer.write(pack_command(*words))

    async def pass_replies(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            while replies := await reader.read(65536):
                writer.write(replies)

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, server.port)
        await asyncio.gather(pass_requests(from_client, to_server), pass_replies(from_server, to_client))

    async with serving(relay) as port:
        yield f"redis://{HOST}:{port}"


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
        # So that the outage ends between the handshake and the first request.
        proxy.hold(REPLIES, matching=b"EVAL")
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


async def test_a_server_that_has_no_persist_command_is_reported_likewise(connect, caplog):
    with RedisServer(rename_command='PERSIST ""') as server:
        async with connect(server.url) as earlier, connect(server.url) as later:
            await KeyedLock(name="n", backend=earlier).acquire("k")
            server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
            assert len((await KeyedLock(name="n", backend=later).status("k")).holders) == 1
    assert "may not run PERSIST" in caplog.text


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
        backend = connect(server.url, allow_eviction=True)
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


@pytest.fixture(scope="module")
def evicting():
    with RedisServer(**ALLKEYS) as server:
        yield server


@pytest.fixture
def age_readings(monkeypatch):
    """`age_readings(seconds)` makes every reading of the policy so far that much older."""
    now = 0

    def advance(seconds):
        nonlocal now
        now += seconds

    for module in "_eviction_guard", "_connection.eviction":
        monkeypatch.setattr(f"keyedlock.redis.{module}.real_monotonic", lambda: now)
    return advance


def set_policy(server, policy):
    server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", policy)


async def is_refused(lock, key="probe"):
    try:
        await lock.run(key, echo)
    except BackendError as error:
        if not re.search(REFUSAL, str(error)):
            raise
        return True
    return False


async def enter(block):
    async with block:
        pass


async def run_in_a_pool(**where):
    async with KeyedPool(concurrency=1, lock=KeyedLock(**where)) as pool:
        await pool.submit("k", echo)


MUST_NOT_VANISH = {
    "lock": lambda **where: KeyedLock(**where).run("k", echo),
    "try_acquire": lambda **where: KeyedLock(**where).try_acquire("k"),
    "submit": lambda **where: KeyedLock(**where).submit("k", echo),
    "re-entrant lock": lambda **where: KeyedLock(reentrant=True, **where).run("k", echo),
    "read lock": lambda **where: enter(ReadWriteLock(**where).read("k")),
    "a name like ours": lambda name, backend: KeyedLock(name="$unique:n", backend=backend).run("k", echo),
    "semaphore": lambda **where: Semaphore(2, **where).run("k", echo),
    "concurrency": lambda **where: Limiter(Window(9, per=1), concurrency=1, **where).run("k", echo),
    "fallback": lambda **where: Semaphore(2, fallback=Semaphore(1), **where).run("k", echo),
    "outer": lambda **where: Semaphore(1, within=Semaphore(2, **where)).run("k", echo),
    "job id": lambda **where: Limiter(Window(9, per=1), **where).submit("k", echo, job_id="j"),
    "pool": run_in_a_pool,
    "credit": lambda **where: Limiter(Reservoir(5), **where).run("k", echo),
    "first fill": lambda **where: Limiter(Reservoir(5, refill=1, every=60), **where).run("k", echo),
    "add": lambda **where: Limiter(Reservoir(5, every=60), **where).add("k", 1),
    "claim": lambda **where: UniqueJobs(**where).claim("k", "job"),
    "running": lambda **where: enter(UniqueJobs(**where).running("k", "job")),
    "command": lambda **where: CommandQueue(**where).enqueue("job"),
}


@pytest.mark.parametrize("use", MUST_NOT_VANISH.values(), ids=MUST_NOT_VANISH)
async def test_what_must_not_vanish_is_refused_unless_eviction_is_allowed(connect, evicting, use):
    with pytest.raises(BackendError, match=REFUSAL):
        await soon(use(name="n", backend=connect(evicting.url)))
    await soon(use(name="n", backend=connect(evicting.url, allow_eviction=True)))


async def test_plain_rates_and_reads_go_on_beside_refused_requests(connect, evicting):
    where = {"name": "n", "backend": connect(evicting.url)}
    lock = KeyedLock(name="lock", backend=where["backend"])
    limiter = Limiter(Window(1, per=60), Bucket(5, per=60), Quota(5), Reservoir(5, every=60), **where)
    calls = [call for key in range(50) for call in (is_refused(lock, key), limiter.run(key, echo, True))]
    assert all(await asyncio.gather(*calls))
    assert await limiter.try_acquire(0) is None
    assert not (await lock.status(0)).holders
    assert await Limiter(Reservoir(5), **where).usage("k")


@pytest.mark.parametrize("allow_eviction", [False, True])
def test_the_choice_survives_pickling_and_serves_threads(evicting, prefix, allow_eviction):
    backend = RedisBackend(evicting.url, prefix=prefix, allow_eviction=allow_eviction)
    lock = blocking.KeyedLock(name="n", backend=pickle.loads(pickle.dumps(backend)))
    outcome = contextlib.nullcontext() if allow_eviction else pytest.raises(BackendError, match=REFUSAL)
    with outcome, lock("k") as hold:
        assert hold.fencing_token


def test_allow_eviction_must_be_a_flag():
    with pytest.raises(TypeError, match="allow_eviction"):
        RedisBackend("redis://localhost", allow_eviction="no")


async def test_the_least_rights_still_work_where_they_hide_an_allkeys_policy(
    new_lock, caplog, prefix, age_readings
):
    with RedisServer(users={"app": least_rights(prefix)}, **ALLKEYS) as server:
        lock = new_lock(server.url_for("app", "secret"))
        for _ in range(2):
            assert not await is_refused(lock)
            age_readings(60)
        assert server.call("ACL", "LOG") == []
    assert caplog.text.count("does not tell its maxmemory-policy") == 1


async def test_accepted_work_ends_after_the_policy_has_changed(connect, own_redis, age_readings, start):
    where = {"name": "n", "backend": connect(own_redis.url)}
    lock, jobs, queue = KeyedLock(**where), UniqueJobs(**where), CommandQueue(**where)

    @queue.handler("job")
    async def handle(command):
        return "done"

    hold, waiter = await lock.acquire("k"), lock.submit("k", echo, "done")
    await until_waiting(lock, 1)
    await jobs.claim("k", "job")
    command_id = await queue.enqueue("job")
    set_policy(own_redis, "allkeys-lru")
    age_readings(60)
    assert await is_refused(lock)
    await hold.release()
    assert not hold.lost
    assert await soon(waiter) == "done"
    await enter(jobs.running("k", "job"))
    with pytest.raises(BackendError, match=REFUSAL):
        await jobs.claim("k", "the next job")
    start(queue.serve())
    assert await soon(queue.result(command_id)) == "done"
    await queue.aclose()


async def test_the_first_request_after_a_rest_is_judged_by_the_new_policy(new_lock, own_redis, age_readings):
    lock = new_lock(own_redis.url)
    for policy in "noeviction", "allkeys-lru", "volatile-lru", "allkeys-lru", "noeviction":
        await lock.status("probe")  # So that nothing is on its way during the rest.
        set_policy(own_redis, policy)
        age_readings(20)
        assert await is_refused(lock) == (policy == "allkeys-lru")


async def test_a_busy_process_reads_the_policy_once_in_five_seconds(new_lock, own_redis, age_readings):
    own_redis.call("CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 100_000)
    lock = new_lock(own_redis.url)
    await lock.run("k", echo)
    for policy in "allkeys-lru", "noeviction":
        set_policy(own_redis, policy)
        own_redis.call("SLOWLOG", "RESET")
        age_readings(5)
        for _ in range(3):  # The reading may need two round trips, if Redis does not have its script.
            refusals = await asyncio.gather(*(is_refused(lock, key) for key in range(50)))
        assert set(refusals) == {policy == "allkeys-lru"}
        with own_redis.client() as client:
            assert [each["command"] for each in client.slowlog_get(-1)].count(b"INFO memory") == 1


async def test_a_holder_removes_the_expiry_when_redis_starts_to_evict(new_lock, own_redis, age_readings):
    lock = new_lock(own_redis.url, lease=NO_RENEWAL)
    await lock.acquire("k")
    [state] = own_redis.call("KEYS", "*:state")
    assert own_redis.call("TTL", state) > 0
    set_policy(own_redis, "volatile-lru")
    age_readings(2 * NO_RENEWAL)
    await lock.status("k")
    assert own_redis.call("TTL", state) == -1


async def test_one_evicting_master_of_a_cluster_is_enough(connect, age_readings):
    with RedisCluster() as cluster:
        entry, _, master = cluster.nodes
        set_policy(master, "allkeys-lru")
        backend = connect(entry.url)
        lock, jobs = KeyedLock(name="n", backend=backend), UniqueJobs(name="n", backend=backend)
        await asyncio.gather(*(jobs.claim(key, "job") for key in range(100)), return_exceptions=True)
        assert master.call("DBSIZE") == 0
        assert all(await asyncio.gather(*(is_refused(lock, key) for key in range(100))))
        await asyncio.gather(*map(lock.status, range(100)))
        set_policy(master, "noeviction")
        age_readings(20)
        assert not any(await asyncio.gather(*(is_refused(lock, key) for key in range(100))))
        await backend.aclose()
