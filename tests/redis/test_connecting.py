"""Every way to name a server, right and wrong."""

import asyncio
import contextlib
import logging
import math
import pickle
from datetime import timedelta

import pytest
import redis
import redis.asyncio
from redis._parsers import _AsyncRESP2Parser, _AsyncRESP3Parser

from keyedlock import BackendError, BackendUnavailable, KeyedLock, Limiter, Window
from keyedlock.redis import RedisBackend
from tests.redis.helpers import until_subscribed
from tests.support import programs
from tests.support.calls import echo
from tests.support.redis_servers import HOST, RedisCluster, RedisSentinel, RedisServer, reserved_port
from tests.support.remote import NO_RENEWAL, all_text_of, hand_over, soon

PASSWORD = "hunter2-@:/?#%é"
COMMANDS = [
    *("eval", "evalsha", "time", "type", "hget", "hmget", "hset", "hdel"),
    *("zadd", "zrem", "zrange", "pttl", "pexpireat", "publish", "subscribe"),
]


def acl(*, without=None, keys="test-*", channels="test-*"):
    commands = " ".join(f"+{command}" for command in COMMANDS if command != without)
    return f"on >hunter2 ~{keys} resetchannels &{channels} {commands}"


@pytest.fixture(scope="module")
def guarded():
    users = {f"no-{command}": acl(without=command) for command in COMMANDS}
    users |= {"app": acl(), "no-keys": acl(keys="other"), "no-channels": acl(channels="other")}
    with RedisServer(password=PASSWORD, users=users) as server:
        yield server


@pytest.fixture(scope="module")
def shared_sentinel():
    with RedisSentinel(down_after=30) as sentinel:
        yield sentinel


@pytest.fixture
def refusal(new_lock, caplog):
    """`await refusal(target, kind)` gives the message of a request's error, once no password was found."""

    async def refusal(target, kind):
        caplog.set_level(logging.DEBUG, "keyedlock")
        lock = new_lock(target, unavailable_after=0.2 if kind is BackendUnavailable else 60)
        with pytest.raises(kind, match="KeyedLock 'n', key 'k'") as caught:
            await soon(lock.acquire("k"))
        shown = all_text_of(caught.value) + repr(pickle.dumps(caught.value)) + caplog.text + repr(lock)
        assert "hunter2" not in shown
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("setup", [{}, {"tls": True}, {"unix": True}], ids=["tcp", "tls", "unix"])
async def test_a_url_with_a_password(new_lock, setup):
    with RedisServer(password=PASSWORD, **setup) as server:
        await hand_over(*(new_lock(server.url, lease=NO_RENEWAL) for _ in range(2)))


async def test_databases_are_apart(new_lock, redis_url):
    async with new_lock()("k"):
        await new_lock(redis_url.removesuffix("0") + "1").run("k", echo, timeout=0)


async def test_prefixes_are_apart(new_lock, redis_url, prefix):
    async with new_lock()("k"), RedisBackend(redis_url, prefix=f"{prefix}:v1") as backend:
        await KeyedLock(name="n", backend=backend).run("k", echo, timeout=0)


async def test_a_user_with_the_fewest_rights(connect, new_lock, guarded):
    url = guarded.url_for("app", "hunter2")
    await hand_over(*(new_lock(url, lease=NO_RENEWAL) for _ in range(2)))
    limiter = Limiter(Window(2, per=0.05), name="rate", backend=connect(url))
    await soon(asyncio.gather(*(limiter.run("k", echo) for _ in range(6))))


@pytest.mark.parametrize("right", [*COMMANDS[1:], "keys", "channels"])
async def test_a_user_who_lacks_a_right_is_refused_before_anything_is_written(
    refusal, guarded, prefix, right
):
    await refusal(guarded.url_for(f"no-{right}", "hunter2"), BackendError)
    assert guarded.call("KEYS", f"{prefix}:*") == []


@pytest.mark.parametrize(("user", "password"), [("", "hunter2"), ("app", "hunter22"), ("", None)])
@pytest.mark.parametrize("protocol", [2, 3])
async def test_wrong_credentials_are_refused_at_once(refusal, guarded, user, password, protocol):
    message = await refusal(f"{guarded.url_for(user, password)}?protocol={protocol}", BackendError)
    assert f"{HOST}:{guarded.port}" in message


async def test_a_password_that_the_server_repeats_is_hidden(refusal):
    with RedisServer(rename_command='AUTH ""') as server:
        assert "***" in await refusal(server.url_for("", "hunter2") + "?protocol=2", BackendError)


async def test_a_password_from_a_provider_that_the_server_repeats_is_hidden(refusal):
    provider = redis.UsernamePasswordCredentialProvider(password="hunter2")
    with RedisServer(rename_command='AUTH ""') as server:
        async with redis.asyncio.from_url(server.url, protocol=2, credential_provider=provider) as client:
            assert "unknown command" in await refusal(client, BackendError)


async def test_a_certificate_that_is_not_trusted_is_refused_at_once(refusal):
    with RedisServer(tls=True, password="hunter2") as server:
        assert "certificate" in await refusal(server.url.partition("?")[0], BackendError)


async def test_nothing_listens(refusal, tmp_path):
    with reserved_port() as port:
        assert f"{HOST}:{port}" in await refusal(f"redis://:hunter2@{HOST}:{port}", BackendUnavailable)
        await refusal(redis.asyncio.RedisCluster(HOST, port, password="hunter2"), BackendUnavailable)
        manager = redis.asyncio.Sentinel([(HOST, port)], sentinel_kwargs={"password": "hunter2"})
        await refusal(manager.master_for("main", password="another"), BackendUnavailable)
    assert "missing" in await refusal(f"unix://:hunter2@{tmp_path}/missing", BackendUnavailable)


async def test_a_service_that_sentinel_does_not_know_is_named(refusal, shared_sentinel):
    manager = redis.asyncio.Sentinel(shared_sentinel.addresses)
    async with manager.sentinels[0]:
        assert "'typo'" in await refusal(manager.master_for("typo", password="hunter2"), BackendUnavailable)


async def test_a_url_of_one_cluster_node_reaches_them_all(prefix):
    # Its own, as other tests move slots and may leave a master with no shard.
    with RedisCluster() as cluster:
        backends = [RedisBackend(node.url, prefix=prefix, lease=NO_RENEWAL) for node in cluster.nodes[:2]]
        async with backends[0], backends[1]:
            first, second = (KeyedLock(name="n", backend=backend) for backend in backends)
            await asyncio.gather(*(hand_over(first, second, key) for key in range(50)))
            assert all(node.call("KEYS", f"{prefix}:*") for node in cluster.masters)


async def test_a_unix_socket_of_one_cluster_node_reaches_them_all(prefix):
    with RedisCluster(unix=True) as cluster:
        async with RedisBackend(cluster.url, prefix=prefix) as backend:
            lock = KeyedLock(name="n", backend=backend)
            await soon(asyncio.gather(*(lock.run(key, echo) for key in range(50))))
        assert all(node.call("KEYS", f"{prefix}:*") for node in cluster.masters)


async def test_a_url_of_a_sentinel_is_told_what_to_use(refusal, shared_sentinel):
    assert "URL of its master" in await refusal(shared_sentinel.sentinels[0].url, BackendError)


async def test_a_short_password_is_not_given_away_by_what_is_hidden(refusal, guarded):
    message = await refusal(guarded.url_for("", "e"), BackendError)
    assert message == await refusal(guarded.url_for("", "hunter2"), BackendError)


class Tunnelled(redis.asyncio.Connection):
    """Its address means nothing to anybody else."""

    def _connection_arguments(self):
        return {"host": HOST, "port": int(self.host.removeprefix("tunnel-"))}


async def log_in_by_hand(connection):
    connection.password = PASSWORD
    await connection.on_connect()


@pytest.mark.parametrize("own", ["class", "function"])
async def test_a_client_that_connects_in_its_own_way(new_lock, guarded, own):
    options = {
        "class": {"connection_class": Tunnelled, "host": f"tunnel-{guarded.port}", "password": PASSWORD},
        "function": {"host": HOST, "port": guarded.port, "redis_connect_func": log_in_by_hand},
    }
    async with redis.asyncio.Redis.from_pool(redis.asyncio.ConnectionPool(**options[own])) as client:
        await hand_over(*(new_lock(client, lease=NO_RENEWAL) for _ in range(2)))


async def test_a_process_that_cannot_connect_exits_by_itself(spawn, guarded):
    with reserved_port() as port:
        unheard = spawn(programs.fail_to_connect, f"redis://:hunter2@{HOST}:{port}")
        refused = spawn(programs.fail_to_connect, guarded.url_for("", "hunter2"))
        assert await unheard.result() == "BackendUnavailable"
        assert await refused.result() == "BackendError"
    assert unheard.stderr == refused.stderr == ""


@pytest.mark.parametrize("hiredis", [True, False], ids=["hiredis", "python"])
@pytest.mark.parametrize("decode_responses", [True, False], ids=["str", "bytes"])
@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("kind", ["plain", "sentinel", "cluster"])
async def test_the_users_own_client(request, monkeypatch, prefix, kind, protocol, decode_responses, hiredis):
    options = {"protocol": protocol, "decode_responses": decode_responses}
    if not hiredis:
        parser = _AsyncRESP3Parser if protocol == 3 else _AsyncRESP2Parser
        set_parser = redis.asyncio.connection.AbstractConnection.set_parser
        monkeypatch.setattr(
            redis.asyncio.connection.AbstractConnection,
            "set_parser",
            lambda self, _: set_parser(self, parser),
        )
    async with contextlib.AsyncExitStack() as stack:
        if kind == "plain":
            client = redis.asyncio.from_url(request.getfixturevalue("redis_url"), **options)
        elif kind == "cluster":
            client = redis.asyncio.RedisCluster.from_url(
                request.getfixturevalue("redis_cluster").url, **options
            )
        else:
            manager = redis.asyncio.Sentinel(
                request.getfixturevalue("shared_sentinel").addresses, sentinel_kwargs={"protocol": 2}
            )
            stack.push_async_callback(manager.sentinels[0].aclose)
            client = manager.master_for(RedisSentinel.service, **options)
        stack.push_async_callback(client.aclose)
        where = {"target_nodes": client.get_random_node()} if kind == "cluster" and await client else {}
        connection_id = await client.execute_command("CLIENT ID", **where)
        async with (
            RedisBackend(client, prefix=prefix, lease=NO_RENEWAL) as first,
            RedisBackend(client, prefix=prefix, lease=NO_RENEWAL) as second,
        ):
            locks = [KeyedLock(name="n", backend=backend) for backend in (first, second)]
            for key in ("k", "é😀"):  # The second time, the subscription is there.
                await hand_over(*locks, key)
        assert await client.execute_command("CLIENT LIST", "ID", connection_id, **where)


async def test_a_client_with_a_full_pool_and_a_short_timeout(new_lock, redis_server, prefix):
    async with redis.asyncio.from_url(redis_server.url, max_connections=1, socket_timeout=0.05) as client:
        taken = await client.connection_pool.get_connection()
        holder, lock = (new_lock(client, lease=NO_RENEWAL) for _ in range(2))
        async with holder("k"):
            waiter = lock.submit("k", echo)
            await until_subscribed(redis_server, prefix)
            await asyncio.sleep(0.2)
        await soon(waiter)
        await client.connection_pool.release(taken)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        "http://:hunter2@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost:99999",
        "redis://:hunter2@[::1",
        "redis://:hunter2@localhost?db=hunter2",
        "redis://:hunter2@localhost?no_such_option=1",
        "redis://:hunter2/x@localhost",
        "redis://localhost/0x",
        # Passwords that were not percent-encoded, whose pieces would be taken for the address.
        "redis://:1/hunter2@localhost",
        "redis://:1#hunter2@localhost",
        "redis://:1?hunter2@localhost",
        "redis://:x@hunter2/x@localhost",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValueError, match="cannot use that URL") as caught:
        RedisBackend(url)
    assert "hunter2" not in all_text_of(caught.value)


@pytest.mark.parametrize(
    "target", [None, 6379, b"redis://:hunter2@localhost", redis.Redis(password="hunter2")]
)
def test_a_target_of_the_wrong_type(target):
    with pytest.raises(TypeError, match=r"a URL or a redis\.asyncio client") as caught:
        RedisBackend(target)
    assert "hunter2" not in all_text_of(caught.value)


@pytest.mark.parametrize(
    ("option", "error", "values"),
    [
        ("prefix", ValueError, ["", "a b", "{a}", "é", "a\n", "x" * 201]),
        ("prefix", TypeError, [None, b"a"]),
        ("lease", ValueError, [0, 0.01, -1, math.nan, math.inf, timedelta(days=2)]),
        ("lease", TypeError, [None, "15", True]),
        ("unavailable_after", ValueError, [-1, math.nan]),
        ("unavailable_after", TypeError, [None, "10"]),
        ("confirm_release", TypeError, [None, "no", 0]),
    ],
)
def test_a_bad_option_is_named(option, error, values):
    for value in values:
        with pytest.raises(error, match=f"RedisBackend: {option}"):
            RedisBackend("redis://localhost", **{option: value})


async def test_nothing_connects_before_the_first_request(proxy):
    async with RedisBackend(f"redis://:hunter2@{HOST}:{proxy.port}", lease=timedelta(seconds=5)) as backend:
        await KeyedLock(name="n", backend=backend).wait_all()
        assert "hunter2" not in repr(backend)
    assert proxy.connections() == proxy.accepted == 0
