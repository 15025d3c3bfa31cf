"""Connections that are made as the user's client would make them, and cost that client nothing."""

import asyncio
import base64
import gc
import json
import threading
import time

import pytest
import redis.asyncio
import trustme
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import StreamingCredentialProvider

from keyedlock import BackendError, BackendUnavailable, KeyedLock
from keyedlock.redis import RedisBackend
from tests.redis.helpers import until_subscribed
from tests.redis.test_busy_host import full_executor
from tests.support.calls import echo
from tests.support.loops import on_every_loop
from tests.support.proxy import Proxy
from tests.support.redis_servers import HOST, RedisServer
from tests.support.remote import LEASE, NO_RENEWAL, hand_over, soon
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def tls_server():
    with RedisServer(tls=True, password="hunter2") as server:
        yield server


def client_with_tls(server, ca_file, host=HOST):
    """Only its pool's `make_connection` knows of TLS."""

    class Pool(redis.asyncio.ConnectionPool):
        def make_connection(self):
            tls = {"ssl_ca_certs": str(ca_file), "ssl_check_hostname": True}
            return redis.asyncio.SSLConnection(**self.connection_kwargs, **tls)

    return redis.asyncio.Redis(connection_pool=Pool(host=host, port=server.port, password="hunter2"))


@on_every_loop
async def test_a_pool_that_adds_tls_is_followed_even_with_a_full_executor(new_lock, tls_server):
    client = client_with_tls(tls_server, tls_server.ca_file, "localhost")
    async with full_executor():
        await soon(hand_over(*(new_lock(client, lease=NO_RENEWAL) for _ in range(2))), 5)
    assert not {"getaddrinfo", "create_connection"} & vars(asyncio.get_running_loop()).keys()


async def test_a_pool_that_pins_another_authority_is_followed(new_lock, tls_server, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(BackendError, match="certificate verify failed"):
        await soon(new_lock(client_with_tls(tls_server, tmp_path / "ca.pem")).acquire("k"), 5)


@on_every_loop
async def test_closing_does_not_wait_for_a_silent_tls_server(tls_server, prefix):
    with Proxy(tls_server.port) as proxy:
        url = tls_server.url.replace(f":{tls_server.port}/", f":{proxy.port}/")
        async with asyncio.timeout(5), RedisBackend(url, prefix=prefix) as backend:
            await KeyedLock(name="n", backend=backend).run("k", echo)
            proxy.swallow()
        await eventually(lambda: proxy.connections() == 0, 5)


async def test_a_password_that_is_changed_in_the_pool_is_used_at_the_next_connect(prefix):
    with RedisServer(users={"app": "on >first ~* &* +@all"}) as server:
        client = redis.asyncio.from_url(server.url_for("app", "first"))
        async with RedisBackend(client, prefix=prefix) as backend:
            lock = KeyedLock(name="n", backend=backend)
            async with lock("k") as hold:
                server.call("ACL", "SETUSER", "app", "resetpass", ">second")
                client.connection_pool.connection_kwargs["password"] = "second"
                server.call("CLIENT", "KILL", "USER", "app")
                assert len((await lock.status("k")).holders) == 1
            assert not hold.lost


async def test_the_users_pool_neither_counts_nor_closes_our_connections(new_lock, proxy):
    async with redis.asyncio.from_url(proxy.url, max_connections=1) as client:
        lock = new_lock(client)
        await lock.run("k", echo)
        assert await client.ping()
        await client.connection_pool.disconnect()
        await lock.run("k", echo)
        assert proxy.accepted == 2


async def test_the_clients_retries_health_checks_and_timeouts_do_not_apply(new_lock, proxy):
    options = {"retry": Retry(NoBackoff(), 10**9), "health_check_interval": 0.01, "socket_timeout": 0.01}
    client = redis.asyncio.from_url(proxy.url, socket_connect_timeout=0.01, **options)
    proxy.delay(0.02)
    lock = new_lock(client, unavailable_after=1)
    for _ in range(3):
        await lock.run("k", echo)
    assert (proxy.accepted, proxy.connections(b"PING")) == (1, 0)
    proxy.refuse()
    proxy.cut()
    with pytest.raises(BackendUnavailable, match="ConnectionRefusedError"):
        await lock.acquire("k")


async def test_a_connection_class_may_wait_before_it_writes(new_lock, redis_server):
    class Slow(redis.asyncio.Connection):
        async def send_packed_command(self, command, check_health=True):
            await asyncio.sleep(0.001)
            await super().send_packed_command(command, check_health)

    pool = redis.asyncio.ConnectionPool(connection_class=Slow, host=HOST, port=redis_server.port)
    lock = new_lock(redis.asyncio.Redis(connection_pool=pool))
    assert await soon(asyncio.gather(*(lock.run(key, echo, key) for key in range(500)))) == list(range(500))


async def test_a_sentinel_clients_forced_address_is_used(sentinel):
    manager = redis.asyncio.Sentinel(sentinel.addresses, force_master_ip="localhost")
    hosts = []

    async def note_host(connection):
        hosts.append(connection.host)
        await connection.on_connect()

    client = manager.master_for(sentinel.service, redis_connect_func=note_host)
    async with full_executor(), RedisBackend(client) as backend:
        await soon(KeyedLock(name="n", backend=backend).run("k", echo), 5)
    assert set(hosts) == {"localhost"}


@on_every_loop
async def test_a_backend_that_is_closed_while_it_connects_leaves_nothing(proxy, prefix):
    proxy.swallow()
    async with RedisBackend(proxy.url + "?protocol=3", prefix=prefix, unavailable_after=0.1) as backend:
        with pytest.raises(BackendUnavailable):
            await KeyedLock(name="n", backend=backend).acquire("k")
    await eventually(lambda: proxy.connections() == 0, 5)
    gc.collect()


class Tokens(StreamingCredentialProvider):
    """Like redis-entraid's, it blocks even in its async method, and its first call starts the stream."""

    def __init__(self, server, life=None):
        self.server, self.life = server, life
        self.threads, self.token = [], None

    def get_credentials(self):
        self.threads.append(threading.current_thread())
        self.token = f"token-{len(self.threads)}"
        if self.life is not None:
            claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + self.life}).encode())
            self.token = f"header.{claims.decode().rstrip('=')}.{self.token}"
        self.server.call("ACL", "SETUSER", "app", "on", f">{self.token}", "~*", "&*", "+@all")
        return "app", self.token

    async def get_credentials_async(self):
        return self.get_credentials()

    def on_next(self, callback):
        self.listener = callback

    def on_error(self, callback):
        pass

    def is_streaming(self):
        return bool(self.threads)


@pytest.mark.parametrize("life", [3600, None], ids=["fresh", "opaque"])
async def test_a_streaming_provider_is_left_alone_while_its_token_lasts(new_lock, own_redis, life):
    tokens = Tokens(own_redis, life)
    client = redis.asyncio.from_url(own_redis.url, credential_provider=tokens)
    lock = new_lock(client, lease=4 * LEASE)  # The hold must outlast a slow call of the provider.
    async with lock("k"):
        await asyncio.sleep(4 * LEASE)
        assert len(tokens.threads) == 1
        own_redis.call("ACL", "SETUSER", "app", "resetpass")
        own_redis.call("CLIENT", "KILL", "USER", "app")
        await lock.status("k")
    assert len(tokens.threads) > 1  # On a busy machine, a call can outlast its attempt and be made again.
    assert tokens.threads[1] is not threading.current_thread()


@pytest.mark.parametrize("protocol", [2, 3])
async def test_a_token_is_replaced_before_it_expires_and_off_the_loop(new_lock, own_redis, prefix, protocol):
    tokens = Tokens(own_redis, life=3)
    with Proxy(own_redis.port) as proxy:
        client = redis.asyncio.from_url(proxy.url, credential_provider=tokens, protocol=protocol)
        listener = getattr(tokens, "listener", None)
        lock, other = new_lock(client, lease=NO_RENEWAL), new_lock(own_redis.url)
        async with other("k"):
            waiter = lock.submit("k", echo)
            await until_subscribed(own_redis, prefix)
            tokens.life = 3600
            await eventually(lambda: proxy.connections(b"token-2") == proxy.connections() == 2, 5)
            assert proxy.connections(b"token-1") == 1
        await soon(waiter)
        assert len(tokens.threads) == 2
        assert tokens.threads[1] is not threading.current_thread()
        assert getattr(tokens, "listener", None) == listener
