"""No second holder after a restart or a failover, and no longer a pause than that takes."""

import asyncio
import contextlib
import socket
import time

import pytest
import redis.asyncio

from keyedlock import BackendUnavailable, Duplicate, HoldLost, KeyedLock, Limiter, Window
from keyedlock.redis import RedisBackend
from tests.support.calls import echo
from tests.support.proxy import Proxy
from tests.support.redis_servers import HOST, RedisCluster, RedisServer
from tests.support.remote import NO_RENEWAL, is_exposed, soon, unplug, until_replicated, until_waiting
from tests.support.waiting import eventually

LEASE = 3
NO_INFO = {"default": "on nopass ~* &* +@all -info"}


class Holder:
    """A block that lasts until its hold is lost, and then rolls back."""

    @classmethod
    async def on(cls, lock):
        holder, entered = cls(), asyncio.Event()
        holder.task = asyncio.create_task(holder._hold(lock, entered))
        await soon(entered.wait())
        return holder

    async def _hold(self, lock, entered):
        with contextlib.suppress(HoldLost):
            async with lock("k"):
                self.is_inside = True
                entered.set()
                try:
                    await asyncio.Future()
                finally:
                    await asyncio.sleep(0.01)
                    self.is_inside = False

    async def overlaps(self, lock):
        async with lock("k"):
            return self.is_inside


@pytest.fixture
async def process(prefix):
    """`process(target, **options)` gives a lock on a backend of its own."""
    async with contextlib.AsyncExitStack() as stack:

        def connect(target, **options):
            backend = RedisBackend(target, prefix=prefix, **{"lease": LEASE} | options)
            if not isinstance(target, str):
                stack.push_async_callback(target.aclose)
            stack.push_async_callback(backend.aclose)
            return KeyedLock(name="n", backend=backend)

        yield connect


@pytest.fixture
def replicated():
    """A master, and a replica that the test promotes."""
    with RedisServer() as master, RedisServer(replicaof=f"{HOST} {master.port}") as replica:
        master.wait_for_replica(replica)
        yield master, replica


def url_of(proxy):
    return f"redis://{HOST}:{proxy.port}/0"


def client_of(sentinel):
    return redis.asyncio.Sentinel(sentinel.addresses).master_for(sentinel.service)


@pytest.mark.parametrize("can_reach", [True, False])
@pytest.mark.parametrize("users", [{}, NO_INFO], ids=["with info", "without info"])
async def test_a_waiter_does_not_overlap_the_holder_that_a_restart_forgot(process, can_reach, users):
    with RedisServer(users=users) as server, Proxy(server.port) as proxy:
        holder, lock = await Holder.on(process(url_of(proxy))), process(server.url)
        overlap = asyncio.create_task(holder.overlaps(lock))
        await until_waiting(lock, 1)
        if not can_reach:
            unplug(proxy)
        server.restart()
        assert not await soon(overlap)


async def test_a_holder_whose_connection_is_cut_renews_at_once(process, own_redis):
    holder = await Holder.on(process(own_redis.url, lease=NO_RENEWAL))
    own_redis.restart()
    await soon(holder.task)


async def test_a_process_with_no_session_knows_a_restart_from_a_fresh_server(process, own_redis):
    with Proxy(own_redis.port) as proxy:
        lock = process(own_redis.url)
        await lock.run("on another shard", echo, None)
        await asyncio.sleep(1.01 - time.time() % 1)  # Redis tells its uptime in whole seconds.
        holder = await Holder.on(process(url_of(proxy)))
        unplug(proxy)
        own_redis.restart()
        assert not await soon(holder.overlaps(lock))


async def test_a_newcomer_notices_a_restart_from_an_old_snapshot(process, own_redis):
    with Proxy(own_redis.port) as proxy:
        await process(own_redis.url).run("k", echo, None)
        own_redis.call("SAVE")
        await asyncio.sleep(1.01 - time.time() % 1)
        holder = await Holder.on(process(url_of(proxy)))
        unplug(proxy)
        own_redis.restart(from_snapshot=True)
        assert not await soon(holder.overlaps(process(own_redis.url)))


async def test_a_fresh_server_grants_at_once(process, own_redis):
    lock = process(own_redis.url, lease=NO_RENEWAL, unavailable_after=0)
    assert all([await lock.try_acquire(key) for key in range(50)])


async def test_plain_rates_go_on_while_slots_wait(process, own_redis, caplog):
    lock = process(own_redis.url, lease=NO_RENEWAL)
    hold = await lock.acquire("k")
    own_redis.restart()
    await eventually(lambda: hold.lost)

    limiter = Limiter(Window(5, per=1), name="rate", backend=lock._factory.backend)
    assert await soon(limiter.run("k", echo, "ran")) == "ran"
    with pytest.raises(BackendUnavailable, match="lost data"):
        await soon(lock.try_acquire("k"))
    assert "grants no slot until earlier holders know" in caplog.text


@pytest.mark.parametrize("lag", ["from before the hold", "from after the hold", "of a stopped replica"])
async def test_a_newcomer_does_not_overlap_a_holder_that_cannot_reach_the_promoted_replica(
    process, replicated, lag
):
    master, replica = replicated
    lock = process(master.url, lease=NO_RENEWAL if lag != "from after the hold" else LEASE)
    with Proxy(master.port) as link:
        replica.call("REPLICAOF", HOST, link.port)
        await eventually(lambda: replica.call("INFO", "replication")["master_link_status"] == "up")
        if lag == "from before the hold":
            unplug(link)
        elif lag == "of a stopped replica":
            link.hold()
        else:
            first = await lock.acquire("k")
            await eventually(lambda: replica.call("KEYS", "*state"))
            await asyncio.sleep(LEASE / 2)
            unplug(link)
            await first.release()
        holder = await Holder.on(lock)
        master.suspend()
        replica.call("REPLICAOF", "NO", "ONE")
        assert not await soon(holder.overlaps(process(replica.url)))


async def test_an_exposed_holder_survives_a_blocked_loop(process, replicated):
    master, replica = replicated
    replica.kill()
    async with process(master.url, lease=NO_RENEWAL)("k") as hold:
        time.sleep(1.2)
        await asyncio.sleep(0.5)
        assert not hold.lost


@pytest.mark.slow
async def test_a_holder_is_not_left_exposed_by_a_move_to_a_master_with_a_lower_offset(process):
    with RedisCluster(replicas=True) as cluster:
        lock = process(cluster.url)
        await lock.run("k", echo, None)
        [master] = [node for node in cluster.masters if node.call("KEYS", "*:state")]
        [key] = master.call("KEYS", "*:state")
        master.call("SET", f"{key}:padding", "x" * 1_000_000)
        master.call("DEL", f"{key}:padding")
        async with lock("k") as hold:
            await asyncio.sleep(LEASE / 2)  # A renewal notes the offset.
            await until_replicated(lock, master, cluster.replica_of(master))
            await asyncio.to_thread(cluster.move_slot, cluster.slot_of(key))
            await asyncio.sleep(LEASE + 2)  # What the first master's replica confirmed no longer counts.
            await eventually(lambda: not is_exposed(lock))
            assert not hold.lost


@pytest.mark.parametrize("command", ["INFO", "WAIT"])
async def test_a_server_on_which_a_command_is_disabled_grants_slots(process, command):
    with (
        RedisServer(rename_command=f'{command} ""') as master,
        RedisServer(replicaof=f"{HOST} {master.port}"),
    ):
        await eventually(lambda: master.call("ROLE")[2])
        assert await soon(process(master.url).run("k", echo, "ran")) == "ran"


async def test_a_request_that_does_not_wait_rides_out_the_pause_after_a_promotion(process, replicated):
    master, replica = replicated
    master.kill()
    replica.call("REPLICAOF", "NO", "ONE")
    assert await soon(process(replica.url, lease=NO_RENEWAL).try_acquire("k"))


@pytest.mark.parametrize("has_waiter", [True, False])
async def test_no_overlap_when_sentinel_promotes_a_lagging_replica(process, sentinel, has_waiter):
    sentinel.master.cut_replication()
    holder, lock = await Holder.on(process(client_of(sentinel))), process(client_of(sentinel))
    if has_waiter:
        overlap = asyncio.create_task(holder.overlaps(lock))
        await until_waiting(lock, 1)
    await asyncio.to_thread(sentinel.failover)
    assert not await soon(overlap if has_waiter else holder.overlaps(lock))


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.slow
async def test_no_overlap_when_a_cluster_promotes_a_lagging_replica(process, fault):
    with RedisCluster(replicas=True) as cluster:
        for master in cluster.masters:
            master.cut_replication()
        holder = await Holder.on(process(cluster.url, lease=15))
        [master] = [node for node in cluster.masters if node.call("KEYS", "*:state")]
        heir = cluster.replica_of(master)
        getattr(master, fault)()
        await eventually(lambda: heir.call("ROLE")[0] == "master", interval=0.1)
        assert not await soon(holder.overlaps(process(heir.url, lease=LEASE)), 40)


@contextlib.asynccontextmanager
async def every_kind_of_session(process, target, master, replica):
    """A holder, an idle process and one that has ended. None renews, so each must report or have closed."""
    holder, idle, ended = (process(target(), lease=NO_RENEWAL) for _ in range(3))
    for lock in idle, ended:
        await lock.run("k", echo, None)
    await ended._factory.backend.aclose()
    hold = await holder.acquire("k")
    await until_replicated(holder, master, replica)
    yield
    newcomer = process(target(), lease=NO_RENEWAL)
    heir = asyncio.create_task(newcomer.acquire("k"))
    await until_waiting(newcomer, 1)
    assert not hold.lost
    await hold.release()
    await (await soon(heir)).release()


async def test_grants_go_on_after_sentinel_has_lost_nothing(process, sentinel):
    async with every_kind_of_session(process, lambda: client_of(sentinel), sentinel.master, sentinel.replica):
        await asyncio.to_thread(sentinel.failover)


@pytest.mark.slow
async def test_grants_go_on_after_a_handover_in_a_cluster_that_cuts_no_connection(process):
    with RedisCluster(replicas=True) as cluster:
        await process(cluster.url, lease=NO_RENEWAL).run("k", echo, None)
        [master] = [node for node in cluster.masters if node.call("KEYS", "*:state")]
        heir = cluster.replica_of(master)
        async with every_kind_of_session(process, lambda: master.url, master, heir):
            heir.call("CLUSTER", "FAILOVER")
            await eventually(lambda: master.call("ROLE")[0] == "slave")


async def test_an_idle_process_closes_promptly_when_its_replicated_server_is_gone(process, replicated):
    master, _ = replicated
    lock = process(master.url, lease=NO_RENEWAL, unavailable_after=NO_RENEWAL)
    await lock.run("k", echo, None)
    master.kill()
    await eventually(lambda: lock._factory.backend._links.get().connection_state.probes)  # It has noticed.
    await soon(lock._factory.backend.aclose())


async def test_a_stopped_replica_is_not_waited_for_by_every_shard(process, replicated):
    master, replica = replicated
    replica.suspend()
    lock = process(master.url, lease=NO_RENEWAL)
    for key in range(50):
        await lock.run(key, echo, None)
    assert master.call("INFO", "commandstats")["cmdstat_wait"]["calls"] == 1


@pytest.fixture
async def recovering(own_redis, process):
    """A lock whose every shard has just lost its data."""
    lock = process(own_redis.url, lease=NO_RENEWAL, unavailable_after=60)
    holds = [await lock.acquire(key) for key in range(100)]
    own_redis.restart()
    await eventually(lambda: all(hold.lost for hold in holds))
    return lock


async def test_a_job_id_is_checked_during_a_recovery(recovering, process, own_redis):
    backends = recovering._factory.backend, process(own_redis.url)._factory.backend
    first, second = (Limiter(Window(9, per=1), name="rate", backend=each) for each in backends)
    started, may_end = asyncio.Event(), asyncio.Event()

    async def work():
        started.set()
        await may_end.wait()

    running = first.submit("k", work, job_id="a")
    await soon(started.wait())
    with pytest.raises(Duplicate):
        await soon(second.submit("k", echo, None, job_id="a"))
    may_end.set()
    await running


async def test_a_long_recovery_is_an_outage_to_a_request_that_cannot_wait_for_it(recovering, caplog):
    for key in range(20):
        for timeout in 0, 0.05:
            with pytest.raises(BackendUnavailable, match="lost data"):
                await soon(recovering.acquire(key, timeout=timeout))
    assert caplog.text.count("Requests for slots wait") == 1


async def test_a_backup_is_not_taken_for_a_replica(process, own_redis):
    with socket.create_connection((HOST, own_redis.port)) as backup:
        backup.sendall(b"SYNC\r\n")
        await eventually(lambda: own_redis.call("INFO", "replication")["repl_backlog_active"])
    lock = process(own_redis.url, lease=NO_RENEWAL)
    async with lock("k"):
        assert not is_exposed(lock)
