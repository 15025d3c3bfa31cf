"""The faults. Each takes a fleet and a source of chance, returns once it is over, and records itself."""

import contextlib
import shutil
import time

from tests.chaos.fleet import SEATS
from tests.chaos.rules import LEASE
from tests.chaos.topologies import SQLite
from tests.support.proxy import BOTH, REPLIES, REQUESTS


@contextlib.contextmanager
def _recorded(fleet, kind, seat=None, **details):
    began = time.monotonic()
    yield details
    fleet.recorder.note("fault", kind=kind, began=began, worker=fleet.names.get(seat), **details)


def _on_proxies(fleet, random, kind, seconds, harm, **details):
    seat = random.choice(fleet.seats)
    with _recorded(fleet, kind, seat, **details):
        for proxy in fleet.proxies[seat]:
            harm(proxy)
        time.sleep(seconds)
        for proxy in fleet.proxies[seat]:
            proxy.heal()


def _brief(random):
    return random.uniform(0.05, 0.2) * LEASE


def _long(random):
    return random.uniform(0.7, 1.7) * LEASE


def kill_worker(fleet, random):
    with _recorded(fleet, "worker killed and restarted", seat := random.choice(fleet.seats), hinders=False):
        fleet.kill_worker(seat)
    fleet.start_worker(seat)
    time.sleep(1.5 * LEASE)  # So that no other fault can excuse a late end of its holds.
    fleet.wait_until_all_work()


def _stop_worker(fleet, random, kind, seconds):
    seat = random.choice(fleet.seats)
    with _recorded(fleet, kind, seat, is_stall=True), contextlib.ExitStack() as stack:
        fleet.workers[seat].suspend()
        if isinstance(fleet.topology, SQLite) and fleet.topology.stays_locked():
            stack.enter_context(_recorded(fleet, "and that in the middle of a write", is_counted=False))
        time.sleep(seconds)
        fleet.workers[seat].resume()


def stop_worker_briefly(fleet, random):
    _stop_worker(fleet, random, "worker stopped briefly", _brief(random))


def stop_worker_for_long(fleet, random):
    _stop_worker(fleet, random, "worker stopped for about a lease", _long(random))


def slow_the_loop(fleet, random):
    seat = random.choice(fleet.seats)
    with _recorded(fleet, "very slow loop turns", seat, hinders=False, slows=True, is_stall=True):
        (signal := fleet.signal(f"{fleet.names[seat]}.slow")).touch()
        time.sleep(LEASE + _long(random))
        signal.unlink()
        time.sleep(LEASE / 4)


def cut_connections(fleet, random):
    _on_proxies(fleet, random, "connections cut", 0, lambda proxy: proxy.cut())


def delay_traffic(fleet, random):
    direction, delay = random.choice([REQUESTS, REPLIES, BOTH]), random.uniform(0.005, 0.03)
    _on_proxies(
        fleet, random, "traffic delayed", 1, lambda proxy: proxy.delay(delay, direction), hinders=False
    )


def lose_replies(fleet, random):
    def swallow(proxy):
        proxy.swallow(REPLIES)

    _on_proxies(fleet, random, "replies lost", _brief(random), swallow, is_unanswered=True)


def lose_messages(fleet, random):
    def deafen(proxy):
        proxy.swallow(REPLIES, matching=b"\r\nSUBSCRIBE\r\n")  # The word is in scripts too.
        proxy.swallow(REPLIES, matching=b"LISTEN ")

    _on_proxies(fleet, random, "subscriptions deafened", _long(random), deafen, hinders=False, slows=True)


def hold_traffic(fleet, random):
    """What was held arrives in the end, even from connections that the worker has given up."""
    direction = random.choice([REQUESTS, REPLIES])

    def hold(proxy):
        proxy.hold(direction)

    _on_proxies(fleet, random, "traffic held for about a lease", _long(random), hold, is_unanswered=True)


def _cut_off(proxy):
    proxy.refuse()
    proxy.cut()


def cut_off_worker(fleet, random):
    _on_proxies(fleet, random, "worker cut off for over a lease", LEASE + _long(random) / 2, _cut_off)


def flush_scripts(fleet, random):
    with _recorded(fleet, "scripts flushed", hinders=False):
        for node in fleet.topology.masters:
            node.call("SCRIPT", "FLUSH")


@contextlib.contextmanager
def _with_a_holder_cut_off(fleet, random):
    """One worker takes keys and is cut off, and afterwards another asks for them. Only a pause parts them."""
    seat, rival = random.sample([seat for seat in fleet.seats if not SEATS[seat].is_released], 2)
    fleet.signal(f"{fleet.names[seat]}.contest").touch()
    time.sleep(LEASE / 5)
    with _recorded(fleet, "worker cut off from a loss of data", seat, is_counted=False):
        for proxy in fleet.proxies[seat]:
            _cut_off(proxy)
        yield
        fleet.signal(f"{fleet.names[rival]}.contest").touch()
        time.sleep(_long(random) / 2)
        for proxy in fleet.proxies[seat]:
            proxy.heal()


def restart_with_data(fleet, random):
    with _recorded(fleet, "Redis restarted with its data", change="restart"):
        fleet.topology.servers.restart()


def restart_empty(fleet, random):
    time.sleep(1)  # A worker cannot tell a restart in the second of its first request, which would excuse it.
    with (
        _with_a_holder_cut_off(fleet, random),
        _recorded(fleet, "Redis restarted empty", change="restart", lost_data_at=time.monotonic()),
    ):
        fleet.topology.servers.kill()
        shutil.rmtree(fleet.topology.servers.folder / "appendonlydir")
        fleet.topology.servers.restart()


def fail_over(fleet, random):
    master = fleet.topology.any_master(random)
    with _recorded(fleet, "Redis failover, master killed", change="promotion") as details:
        if random.random() < 0.7:
            master.cut_replication()
            time.sleep(_brief(random))
        details["lost_data_at"] = time.monotonic()
        fleet.topology.fail_over(master)
    fleet.topology.servers.revive(master)


def fail_over_at_once(fleet, random):
    """The servers take about a lease to notice a death, and by then no forgotten holder is left."""
    master = fleet.topology.any_master(random)
    with (
        contextlib.ExitStack() as afterwards,
        _recorded(fleet, "Redis failover, lagging replica promoted at once", change="promotion") as details,
    ):
        master.cut_replication()
        afterwards.enter_context(_with_a_holder_cut_off(fleet, random))
        details["lost_data_at"] = time.monotonic()
        fleet.topology.fail_over_at_once(master)
    fleet.topology.servers.revive(master)


def replace_live_master(fleet, random):
    details = {"change": "promotion", "lost_data_at": time.monotonic(), "old_master_lives": True}
    with _recorded(fleet, "Sentinel failover, master alive", **details):
        fleet.topology.servers.failover(graceful=True)


def move_slot(fleet, random):
    slot = fleet.topology.slot_of(random.randrange(16))
    with (
        _recorded(fleet, "Cluster slot moved", change="move"),
        fleet.topology.servers.moving_slot(slot) as move_keys,
    ):
        move_keys(2)
        time.sleep(_brief(random) / 2)


@contextlib.contextmanager
def _open_moves(fleet, kind, shards):
    """Keep the shards' slots migrating, with none of their keys moved until the end."""
    servers = fleet.topology.servers
    with _recorded(fleet, kind, hinders=False, hinders_stores=True), contextlib.ExitStack() as moves:
        moves.enter_context(servers.moving_slots([fleet.topology.slot_of(shard) for shard in shards]))
        yield
        with _recorded(fleet, "the end of the moves", is_counted=False, change="move"):
            moves.close()


def keep_moves_open(fleet, random):
    with _open_moves(fleet, "Cluster slot moves kept open, and a worker killed", random.sample(range(16), 4)):
        fleet.kill_worker(seat := random.choice(fleet.seats))
        fleet.start_worker(seat)
        time.sleep(1.75 * LEASE)
    fleet.wait_until_all_work()


def sweep_all_in_open_moves(fleet, random):
    """One worker dies and the rest stand still, so each shard's next batch sweeps its holds and idle keys."""
    with (
        _open_moves(fleet, "Cluster slot moves kept open, one worker killed and all stopped", range(16)),
        _recorded(fleet, "all workers stopped", is_stall=True, is_counted=False),
    ):
        for worker in fleet.workers.values():
            worker.suspend()
        fleet.kill_worker(seat := random.choice(fleet.seats))
        time.sleep(1.1 * LEASE)
        fleet.start_worker(seat)
        for worker in fleet.workers.values():
            worker.resume()
        time.sleep(LEASE / 2)
    fleet.wait_until_all_work()


def end_sessions(fleet, random):
    with _recorded(fleet, "PostgreSQL's sessions terminated"):
        fleet.topology.primary.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )


def crash_postgres(fleet, random):
    primary = fleet.topology.primary
    with _recorded(fleet, "PostgreSQL crashed and restarted"):
        primary.crash()
        primary.start()
        fleet.topology.wait_for_standby()


def fail_over_postgres(fleet, random):
    """The standby is synchronous, so this excuses no loss of data."""
    topology = fleet.topology
    with _recorded(fleet, "PostgreSQL failover"):
        topology.primary.crash()
        topology.standby.promote()
    topology.primary = topology.standby
    topology.attach_standby()
    for proxies in fleet.proxies.values():
        for proxy, node in zip(proxies, topology.nodes, strict=True):
            proxy.target = node.port


def analyze_tables(fleet, random):
    """The tables were analyzed while empty, and now every statement is planned anew for what they hold."""
    with _recorded(fleet, "PostgreSQL's tables analyzed", hinders=False):
        fleet.topology.primary.sql(random.choice(["ANALYZE", "VACUUM ANALYZE"]))


def lock_the_file(fleet, random):
    """As a process does that is stopped in the middle of a write."""
    with _recorded(fleet, "SQLite's write lock kept"), fleet.topology.connect() as database:
        database.execute("BEGIN IMMEDIATE")
        time.sleep(random.choice([_brief, _long])(random))


def read_the_file_slowly(fleet, random):
    """A backup's snapshot keeps the log from being emptied."""
    with _recorded(fleet, "SQLite read slowly", hinders=False), fleet.topology.connect() as database:
        database.execute("BEGIN")
        database.execute("SELECT * FROM keys").fetchall()
        time.sleep(2 * _long(random))


def delete_the_pipes(fleet, random):
    with _recorded(fleet, "SQLite's pipes deleted", hinders=False, slows=True):
        shutil.rmtree(f"{fleet.topology.path}-peers", ignore_errors=True)
        time.sleep(LEASE)


ON_WORKERS = [kill_worker, stop_worker_briefly, stop_worker_for_long, slow_the_loop]
ON_LINKS = [
    cut_connections,
    delay_traffic,
    lose_replies,
    lose_messages,
    hold_traffic,
    cut_off_worker,
]
BY_TOPOLOGY = {
    "single": [restart_with_data, restart_empty, flush_scripts],
    "sentinel": [fail_over, fail_over_at_once, replace_live_master, flush_scripts],
    "cluster": [
        fail_over,
        fail_over_at_once,
        move_slot,
        keep_moves_open,
        sweep_all_in_open_moves,
        flush_scripts,
    ],
    "postgres": [end_sessions, crash_postgres, fail_over_postgres, analyze_tables],
    "sqlite": [kill_worker, lock_the_file, read_the_file_slowly, delete_the_pipes],
}


def deal(topology, count, random):
    """Name `count` faults: the topology's own kinds first of all, and every kind once before any twice."""
    hand, others = [], ON_WORKERS if topology == "sqlite" else ON_WORKERS + ON_LINKS
    while len(hand) < count:
        hand += BY_TOPOLOGY[topology] + random.sample(others, len(others))
    return [fault.__name__ for fault in random.sample(hand[:count], count)]
