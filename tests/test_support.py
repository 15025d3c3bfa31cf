"""The fault tests are only as good as their tools, so the tools are tested too."""

import asyncio
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.support import children, fetch
from tests.support.proxy import REPLIES, REQUESTS, Proxy
from tests.support.redis_servers import HOST, RedisCluster, RedisServer
from tests.support.waiting import PATIENCE, eventually, eventually_sync


def connect(port):
    return socket.create_connection((HOST, port), timeout=PATIENCE)


def ask(connection, command):
    connection.sendall(f"{command}\r\n".encode())
    return connection.recv(1000)


def silent(connection):
    connection.settimeout(0.1)
    try:
        connection.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return True
    finally:
        connection.settimeout(PATIENCE)
    return False


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) != 0


def test_cache_is_filled_once_and_forgets_an_interrupted_fill(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        fetch.cached("tool", interrupted)
    fills = []
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: fetch.cached("tool", fills.append), range(4)))
    assert fills == [folder]
    assert not (folder / "half").exists()


@pytest.mark.parametrize("appendonly", [False, True])
def test_restart_keeps_data_only_if_asked(appendonly):
    with RedisServer(appendonly=appendonly) as server:
        server.call("SET", "k", "v")
        server.kill()
        assert refuses(server.port)
        server.restart()
        assert server.call("GET", "k") == ("v" if appendonly else None)
    assert not server.alive


@pytest.mark.parametrize("transport", [{}, {"tls": True}, {"unix": True}], ids=["tcp", "tls", "unix"])
def test_urls_carry_the_credentials(transport):
    with RedisServer(password='p@ss "word/', users={"app": "on >secret +@all"}, **transport) as server:
        assert server.call("ACL", "WHOAMI") == "default"
        with redis.Redis.from_url(server.url_for("app", "secret"), decode_responses=True) as client:
            assert client.acl_whoami() == "app"
        with (
            redis.Redis.from_url(server.url_for("", "wrong")) as client,
            pytest.raises(redis.AuthenticationError),
        ):
            client.ping()


def test_bad_option_fails_with_the_log():
    with pytest.raises(RuntimeError, match="no-such-option"), RedisServer(no_such_option=1):
        pass


def test_suspended_server_answers_once_resumed(own_redis):
    with connect(own_redis.port) as connection:
        own_redis.suspend()
        connection.sendall(b"PING\r\n")
        assert silent(connection)
        own_redis.resume()
        assert connection.recv(100) == b"+PONG\r\n"


def test_slot_move_can_stop_half_way(redis_cluster, prefix):
    keys = [f"{{{prefix}}}a", f"{{{prefix}}}b"]
    slot = redis_cluster.slot_of(keys[0])
    source = redis_cluster.owner(slot)
    source.call("MSET", keys[0], 1, keys[1], 2)
    with redis_cluster.moving_slot(slot) as move_keys:
        (moved,) = move_keys(1)
        with pytest.raises(redis.exceptions.AskError):
            source.call("GET", moved)
    assert redis_cluster.owner(slot) is not source
    assert redis_cluster.owner(slot).call("MGET", *keys) == ["1", "2"]
    assert redis_cluster.move_slot(slot, source) is source
    with redis_cluster.client() as client:
        assert client.mget(keys) == [b"1", b"2"]


@pytest.mark.slow
def test_cluster_fails_over_and_back():
    with RedisCluster(replicas=True) as cluster:
        slot = cluster.slot_of("k")
        for count in 1, 2:
            master = cluster.owner(slot)
            heir = cluster.replica_of(master)
            assert master.call("INCR", "k") == count
            master.wait_for_replica(heir)
            cluster.failover(master)
            assert cluster.owner(slot) is heir
            cluster.revive(master)
            assert cluster.replica_of(heir) is master


@pytest.mark.slow
def test_sentinel_fails_over_repeatedly_and_can_lose_a_write(sentinel):
    first, second = sentinel.nodes
    first.call("SET", "kept", 1)
    first.wait_for_replica(second)
    first.cut_replication()
    first.call("SET", "lost", 1)
    assert sentinel.failover() is first
    assert second.call("KEYS", "*") == ["kept"]
    sentinel.revive(first)
    assert sentinel.failover(graceful=True) is second
    assert (sentinel.master, second.call("ROLE")[0]) == (first, "slave")
    assert first.call("INCR", "kept") == 2


def test_proxy_cuts_refuses_and_heals(proxy):
    with connect(proxy.port) as connection:
        proxy.refuse()
        assert refuses(proxy.port)
        assert ask(connection, "PING") == b"+PONG\r\n"
        assert proxy.connections() == 1
        proxy.cut()
        assert connection.recv(100) == b""
    proxy.heal()
    with connect(proxy.port) as connection:
        assert ask(connection, "PING") == b"+PONG\r\n"
    assert proxy.accepted == 2
    eventually_sync(lambda: proxy.connections() == 0)


def test_proxy_passes_on_the_death_of_the_server(own_redis):
    with Proxy(own_redis.port) as proxy, connect(proxy.port) as before:
        assert ask(before, "PING") == b"+PONG\r\n"
        own_redis.kill()
        with connect(proxy.port) as after:
            assert before.recv(100) == after.recv(100) == b""


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
def test_proxy_delays(proxy, direction):
    proxy.delay(0.1, direction)
    with connect(proxy.port) as connection:
        start = time.monotonic()
        assert ask(connection, "PING") == b"+PONG\r\n"
        assert time.monotonic() - start >= 0.1


def test_proxy_swallows_only_on_the_chosen_connections(proxy, prefix):
    with connect(proxy.port) as subscriber, connect(proxy.port) as publisher:
        ask(subscriber, f"SUBSCRIBE {prefix}")
        proxy.swallow(REPLIES, matching=b"SUBSCRIBE", existing_only=True)
        with connect(proxy.port) as newcomer:
            ask(newcomer, f"SUBSCRIBE {prefix}")
            assert ask(publisher, f"PUBLISH {prefix} hello") == b":2\r\n"
            assert b"hello" in newcomer.recv(1000)
        assert silent(subscriber)
        proxy.heal()
        assert subscriber.recv(100) == b""
        assert ask(publisher, "PING") == b"+PONG\r\n"


@pytest.mark.parametrize("cut", [False, True])
def test_proxy_delivers_a_held_request_after_its_client_has_gone(proxy, redis_server, prefix, cut):
    proxy.hold(REQUESTS, matching=b"INCR")
    with connect(proxy.port) as connection:
        assert ask(connection, "PING") == b"+PONG\r\n"
        connection.sendall(f"INCR {prefix}\r\n".encode())
        eventually_sync(lambda: b"INCR" in proxy.held())
        if cut:
            proxy.cut(REPLIES)
            assert connection.recv(100) == b""
    eventually_sync(lambda: proxy.connections() == 0)
    assert redis_server.call("GET", prefix) is None
    proxy.deliver()
    eventually_sync(lambda: redis_server.call("GET", prefix) == "1")


@pytest.mark.parametrize("cut", [False, True])
def test_proxy_drops_one_reply(proxy, prefix, cut):
    lost = proxy.drop_next_reply(b"INCR", cut=cut)
    with connect(proxy.port) as connection:
        assert ask(connection, "PING") == b"+PONG\r\n"
        connection.sendall(f"INCR {prefix}\r\n".encode())
        assert lost.result(PATIENCE) == b":1\r\n"
        assert connection.recv(100) == b"" if cut else silent(connection)
    with connect(proxy.port) as connection:
        assert ask(connection, f"INCR {prefix}") == b":2\r\n"


async def divide(dividend):
    print("not a message")
    children.send("ready")
    return dividend / await children.receive()


async def test_child_talks_and_survives_a_suspension(spawn):
    child = spawn(divide, dividend=6)
    assert await child.receive() == "ready"
    child.suspend()
    child.send(3)
    with pytest.raises(AssertionError, match="not a message"):
        await child.result(timeout=0.1)
    child.resume()
    assert await child.result() == 2


async def test_failed_child_shows_its_stderr(spawn):
    child = spawn(divide, 6)
    child.send(0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        await child.result()


async def own_a_suspended_server():
    with RedisServer() as server:
        server.suspend()
        children.send([server.port, str(server.folder)])
        await asyncio.Event().wait()


async def test_server_dies_with_its_killed_owner(spawn):
    owner = spawn(own_a_suspended_server)
    port, folder = await owner.receive()
    assert not refuses(port)
    owner.kill()
    assert await owner.exit_code() == -signal.SIGKILL
    await eventually(lambda: refuses(port))
    shutil.rmtree(folder)


async def test_eventually_fails_on_a_predicate_that_is_false_or_hangs():
    for predicate in bool, asyncio.Event().wait:
        with pytest.raises(AssertionError, match="was not true"):
            await eventually(predicate, timeout=0.02)
    with pytest.raises(AssertionError, match="was not true"):
        eventually_sync(bool, timeout=0.02)
