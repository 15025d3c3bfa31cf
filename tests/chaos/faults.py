"""The faults. Each takes a fleet and a source of chance, returns once it is over, and records itself."""

import contextlib
import shutil
import time

from tests.chaos.fleet import WORKERS
from tests.chaos.rules import LEASE, PREFIX
from tests.support.proxy import BOTH, REPLIES, REQUESTS


@contextlib.contextmanager
def _recorded(fleet, kind, seat=None, **details):
    began = time.monotonic()
    yield details
    fleet.recorder.note("fault", kind=kind, began=began, worker=fleet.names.get(seat), **details)


def _on_proxies(fleet, random, kind, seconds, harm, **details):
    seat = random.randrange(WORKERS)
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
    with _recorded(fleet, "worker killed and restarted", seat := random.randrange(WORKERS), hinders=False):
        fleet.kill_worker(seat)
    fleet.start_worker(seat)


def _stop_worker(fleet, random, kind, seconds):
    with _recorded(fleet, kind, seat := random.randrange(WORKERS)):
        fleet.workers[seat].suspend()
        time.sleep(seconds)
        fleet.workers[seat].resume()


def stop_worker_briefly(fleet, random):
    _stop_worker(fleet, random, "worker stopped briefly", _brief(random))


def stop_worker_for_long(fleet, random):
    _stop_worker(fleet, random, "worker stopped for about a lease", _long(random))


def cut_connections(fleet, random):
    _on_proxies(fleet, random, "connections cut", 0, lambda proxy: proxy.cut(), hinders=False)


def delay_traffic(fleet, random):
    direction, delay = random.choice([REQUESTS, REPLIES, BOTH]), random.uniform(0.005, 0.03)
    _on_proxies(
        fleet, random, "traffic delayed", 1, lambda proxy: proxy.delay(delay, direction), hinders=False
    )


def lose_replies(fleet, random):
    _on_proxies(fleet, random, "replies lost", _brief(random), lambda proxy: proxy.swallow(REPLIES))


def lose_messages(fleet, random):
    def deafen(proxy):
        proxy.swallow(REPLIES, matching=b"\r\nSUBSCRIBE\r\n")  # The word is in scripts too.

    _on_proxies(fleet, random, "subscriptions deafened", _long(random), deafen, hinders=False)


def hold_traffic(fleet, random):
    """What was held arrives in the end, even from connections that the worker has given up."""
    direction = random.choice([REQUESTS, REPLIES])
    _on_proxies(
        fleet, random, "traffic held for about a lease", _long(random), lambda proxy: proxy.hold(direction)
    )


def cut_off_worker(fleet, random):
    def cut_off(proxy):
        proxy.refuse()
        proxy.cut()

    _on_proxies(fleet, random, "worker cut off for over a lease", LEASE + _long(random) / 2, cut_off)


def flush_scripts(fleet, random):
    with _recorded(fleet, "scripts flushed", hinders=False):
        for node in fleet.masters:
            node.call("SCRIPT", "FLUSH")


def restart_with_data(fleet, random):
    with _recorded(fleet, "Redis restarted with its data"):
        fleet.servers.restart()


def restart_empty(fleet, random):
    with _recorded(fleet, "Redis restarted empty", lost_data_at=time.monotonic()):
        fleet.servers.kill()
        shutil.rmtree(fleet.servers.folder / "appendonlydir")
        fleet.servers.restart()


def _fail_over(fleet, random, kind, master, fail_over):
    with _recorded(fleet, kind) as details:
        if random.random() < 0.7:
            master.cut_replication()
            time.sleep(_brief(random))
        details["lost_data_at"] = time.monotonic()
        fail_over()
    fleet.servers.revive(master)


def fail_over_sentinel(fleet, random):
    _fail_over(
        fleet, random, "Sentinel failover, master killed", fleet.servers.master, fleet.servers.failover
    )


def replace_live_master(fleet, random):
    with _recorded(fleet, "Sentinel failover, master alive", lost_data_at=time.monotonic()):
        fleet.servers.failover(graceful=True)


def _slot_in_use(fleet, random):
    return fleet.servers.slot_of(f"{PREFIX}:v1:{{{random.randrange(16)}}}:state")


def fail_over_cluster(fleet, random):
    master = fleet.servers.owner(_slot_in_use(fleet, random))
    _fail_over(fleet, random, "Cluster failover", master, lambda: fleet.servers.failover(master))


def move_slot(fleet, random):
    slot = _slot_in_use(fleet, random)
    with _recorded(fleet, "Cluster slot moved"), fleet.servers.moving_slot(slot) as move_keys:
        move_keys(2)
        time.sleep(_brief(random) / 2)


ANYWHERE = [
    kill_worker,
    stop_worker_briefly,
    stop_worker_for_long,
    cut_connections,
    delay_traffic,
    lose_replies,
    lose_messages,
    hold_traffic,
    cut_off_worker,
    flush_scripts,
]
BY_TOPOLOGY = {
    "single": [restart_with_data, restart_empty],
    "sentinel": [fail_over_sentinel, replace_live_master],
    "cluster": [fail_over_cluster, move_slot],
}


def deal(topology, count, random):
    """Return `count` faults: the topology's own kinds for certain, and every kind once before any twice."""
    hand = []
    while len(hand) < count:
        hand += BY_TOPOLOGY[topology] + random.sample(ANYWHERE, len(ANYWHERE))
    return random.sample(hand[:count], count)
