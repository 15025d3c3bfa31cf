"""Which failures of Redis are ridden out, and which are raised at once."""

import contextlib

import pytest
import redis.asyncio
import trustme

from keyedlock import BackendError, BackendUnavailable, KeyedLock
from keyedlock.redis import RedisBackend
from tests.support.calls import echo
from tests.support.proxy import Proxy
from tests.support.redis_servers import HOST, RedisSentinel, RedisServer, reserved_port
from tests.support.remote import soon
from tests.support.serving import serving
from tests.support.waiting import eventually

PASSING = [
    "ASK 1 :{port}",
    "MOVED 1 :{port}",
    "BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.",
    "CLUSTERDOWN The cluster is down",
    "CLUSTERDOWN Hash slot not served",
    "ERR max number of clients reached",
    "ERR max number of clients + cluster connections reached",
    "LOADING Redis is loading the dataset in memory",
    "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
    "MISCONF Errors writing to the AOF file: No space left on device",
    "NOAUTH Authentication required.",
    "NOREPLICAS Not enough good replicas to write.",
    "READONLY You can't write against a read only replica.",
    "TRYAGAIN Multiple keys request during rehashing of slot",
    "UNBLOCKED force unblock from blocking operation, instance state changed",
]
LASTING = [
    "BUSYGROUP Consumer Group name already exists",
    "BUSYKEY Target key name already exists.",
    "CROSSSLOT Keys in request don't hash to the same slot",
    "DENIED Redis is running in protected mode",
    "ERR unknown command 'evalsha'",
    "EXECABORT Transaction discarded because of previous errors.",
    "NOGROUP No such key or consumer group",
    "NOPERM User app has no permissions to run the 'evalsha' command",
    "NOPROTO unsupported protocol version",
    "NOSCRIPT No matching script. Please use EVAL.",
    "NOTBUSY No scripts in execution right now.",
    "OOM command not allowed when used memory > 'maxmemory'.",
    "UNKILLABLE Sorry the script already executed write commands against the dataset.",
    "WRONGPASS invalid username-password pair or user is disabled.",
    "WRONGTYPE Operation against a key holding the wrong kind of value",
]


@contextlib.asynccontextmanager
async def answering(reply):
    """Yield the URL of a server that gives `reply` to every script that has a key."""

    async def read_word(reader):
        return (await reader.readexactly(int((await reader.readline())[1:]) + 2))[:-2]

    async def serve(reader, writer):
        with contextlib.suppress(ConnectionError):
            while header := await reader.readline():
                words = [await read_word(reader) for _ in range(int(header[1:]))]
                has_key = words[0].startswith(b"EVAL") and words[2] != b"0"
                writer.write(f"{reply.format(port=port) if has_key else '+OK'}\r\n".encode())

    async with serving(serve) as port:
        yield f"redis://{HOST}:{port}?protocol=2"


async def failure_of(target, kind):
    async with RedisBackend(target, unavailable_after=0.1 if kind is BackendUnavailable else 60) as backend:
        with pytest.raises(kind) as caught:
            await soon(KeyedLock(name="n", backend=backend).acquire("k"), 5)
    return str(caught.value)


@pytest.mark.parametrize("reply", PASSING + LASTING, ids=lambda reply: reply[:32])
async def test_each_error_reply(reply):
    async with answering(f"-{reply}") as url:
        message = await failure_of(url, BackendUnavailable if reply in PASSING else BackendError)
    assert reply.removeprefix("ERR ")[:7] in message


async def test_a_reply_in_another_protocol_is_an_outage():
    async with answering("HTTP/1.1 503 Service Unavailable") as url:
        assert "protocol" in await failure_of(url, BackendUnavailable)


@pytest.mark.parametrize("query", ["ssl_ca_certs={0}", "ssl_certfile={0}&ssl_keyfile={0}"], ids=["ca", "key"])
@pytest.mark.parametrize("content", [None, "not a certificate"], ids=["missing", "damaged"])
async def test_a_bad_tls_file_is_named_at_once(redis_server, tmp_path, query, content):
    if content:
        (tmp_path / "mine.pem").write_text(content)
    url = f"rediss://{HOST}:{redis_server.port}?" + query.format(tmp_path / "mine.pem")
    assert "mine.pem" in await failure_of(url, BackendError)


@pytest.mark.parametrize(
    ("base", "error"),
    [
        (redis.asyncio.Connection, FileNotFoundError),
        (redis.asyncio.UnixDomainSocketConnection, PermissionError),
    ],
)
async def test_a_file_that_a_connection_cannot_open_is_named_at_once(base, error):
    class Unopenable(base):
        async def _connect(self):
            raise error(0, "cannot open", "mine")

    client = redis.asyncio.Redis(connection_pool=redis.asyncio.ConnectionPool(connection_class=Unopenable))
    assert "mine" in await failure_of(client, BackendError)


async def test_a_tls_handshake_that_is_cut_is_an_outage():
    async def hang_up(reader, writer):
        writer.close()

    async with serving(hang_up) as port:
        assert str(port) in await failure_of(f"rediss://{HOST}:{port}", BackendUnavailable)


async def test_a_database_that_does_not_exist_is_refused(redis_url):
    assert "DB index" in await failure_of(redis_url.removesuffix("0") + "999", BackendError)


async def test_a_failed_snapshot_is_ridden_out(new_lock, own_redis):
    lock = new_lock(own_redis.url)
    await lock.run("k", echo)
    (own_redis.folder / "dump.rdb").mkdir()
    own_redis.call("CONFIG", "SET", "save", "3600 1")
    own_redis.call("BGSAVE")
    await eventually(lambda: own_redis.call("INFO", "persistence")["rdb_last_bgsave_status"] == "err")
    job = lock.submit("k", echo, "ran")
    await eventually(lambda: "errorstat_MISCONF" in own_redis.call("INFO", "errorstats"))
    (own_redis.folder / "dump.rdb").rmdir()
    own_redis.call("SAVE")
    assert await soon(job) == "ran"


async def test_sentinels_refuse_only_if_they_all_do(prefix):
    with RedisSentinel(sentinels=2, down_after=30) as sentinel:
        first, second = sentinel.sentinels
        first.call("ACL", "SETUSER", "default", "resetpass", ">another")
        second.call("ACL", "SETUSER", "default", "resetpass", ">hunter2")

        def client(password):
            manager = redis.asyncio.Sentinel(sentinel.addresses, sentinel_kwargs={"password": password})
            return manager.master_for(sentinel.service)

        async with RedisBackend(client("hunter2"), prefix=prefix) as backend:
            await KeyedLock(name="n", backend=backend).run("k", echo)
        assert "WRONGPASS" in await failure_of(client("neither"), BackendError)
        assert "needs a password" in await failure_of(client(None), BackendError)


async def test_a_tls_cluster_that_announces_an_address_outside_its_certificate(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "name.pem")
    config = {"cluster_enabled": True, "tls_cluster": True, "cluster_announce_ip": HOST}
    config["tls_ca_cert_file"] = "ca.pem"
    with (
        reserved_port() as bus_port,
        RedisServer(tls=True, cluster_port=bus_port, **config) as node,
        Proxy(node.port) as proxy,
    ):
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await eventually(lambda: "ok" in str(node.call("CLUSTER", "INFO")).partition("cluster_state")[2][:8])
        pem = tmp_path / "name.pem"
        node.call("CONFIG", "SET", "tls-cert-file", str(pem), "tls-key-file", str(pem))
        options = f"ssl_ca_certs={tmp_path}/ca.pem&ssl_check_hostname=true"
        async with RedisBackend(f"rediss://localhost:{proxy.port}?{options}") as backend:
            lock = KeyedLock(name="n", backend=backend)
            await lock.run("k", echo)
            proxy.refuse()
            proxy.cut()
            job = lock.submit("k", echo, "ran")
            await eventually(lambda: "Error accepting a client" in node.log)
            proxy.heal()
            assert await soon(job) == "ran"
        assert "certificate" in await failure_of(f"rediss://{HOST}:{node.port}?{options}", BackendError)
