"""A worker process: it connects through its proxies, runs the workload, and looks for what it has left.

It stops asking once its folder has a file named "stop", and closes once there is one named "close".
"""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import time
from pathlib import Path

from redis.asyncio import RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode

from keyedlock import Hold
from keyedlock.redis import RedisBackend
from tests.chaos import plants, resource, rules
from tests.chaos.history import Recorder
from tests.chaos.workload import KEYS, Workload
from tests.support import children

HOST = "127.0.0.1"
TICK = 0.05
SLOW = 0.1


@contextlib.asynccontextmanager
async def connect(address, routes):
    """Yield what to give a backend. `routes` maps each server's port to that of the proxy in front of it."""

    def reroute(server):
        return HOST, routes.get(int(server[1]), server[1])

    class ReroutedSentinel(Sentinel):
        async def discover_master(self, service_name):
            return reroute(await super().discover_master(service_name))

    match address:
        case ["single", port]:
            yield f"redis://{HOST}:{routes[port]}"
        case ["cluster", *ports]:
            nodes = [ClusterNode(HOST, routes[port]) for port in ports]
            # Not `async with`: that would connect now, perhaps in the middle of a fault.
            client = RedisCluster(startup_nodes=nodes, address_remap=reroute)
            async with contextlib.aclosing(client):
                yield client
        case ["sentinel", service, port]:
            sentinel = ReroutedSentinel([(HOST, port)])
            async with contextlib.aclosing(sentinel.sentinels[0]), sentinel.master_for(service) as client:
                yield client


async def keep_watch(workload, recorder, folder):
    """Record the event loop's stalls, whatever their cause, and report progress."""
    reported, last = 0, time.monotonic()
    while True:
        await asyncio.sleep(TICK)
        if (now := time.monotonic()) - last > TICK + SLOW:
            recorder.note("stall", at=now, began=last)
        last = now
        workload.is_stopping = (folder / "stop").exists()
        if workload.operations > reported:
            children.send(workload.operations - reported)
            reported = workload.operations


async def probe(recorder, port):
    """Record slow round trips, without the library: a busy machine can starve a proxy or a server too."""
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(HOST, port)
            with contextlib.closing(writer):
                while True:
                    await asyncio.sleep(TICK)
                    began = time.monotonic()
                    writer.write(b"PING\r\n")
                    if not await reader.readline():
                        break
                    if time.monotonic() - began > SLOW:
                        recorder.note("stall", began=began)
        await asyncio.sleep(TICK)


async def holds_on_redis(workload):
    """Return the holds that Redis has under this process's name, once any release has had time to land."""
    primitives = {each.name: each for each in workload.primitives if each.name in KEYS}
    places = [(name, str(key)) for name in primitives for key in range(KEYS[name])]
    give_up_at = time.monotonic() + 2 * rules.LEASE
    while True:
        statuses = await asyncio.gather(*(primitives[name].status(key) for name, key in places))
        ours = [
            (place, holder)
            for place, status in zip(places, statuses, strict=True)
            for holder in status.holders
            if holder.owner.endswith(f":{os.getpid()}")
        ]
        if not ours or time.monotonic() > give_up_at:
            return ours
        await asyncio.sleep(TICK)


def instances_of(kind):
    gc.collect()
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def open_connections():
    return [
        each for each in instances_of(socket.socket) if each.family == socket.AF_INET and each.fileno() >= 0
    ]


async def work(name, seed, folder, address, routes, plant):
    folder = Path(folder)
    recorder = Recorder(folder / f"{name}.history")

    def complain(check, what, found):
        if found:
            recorder.note("complaint", check=check, text=f"{what}: {found!r:.1000}")

    logging.basicConfig(format=f"%(relativeCreated)d {name} %(message)s", filename=folder / f"{name}.log")
    asyncio.get_running_loop().set_exception_handler(
        lambda loop, context: complain("answers", "an error that nobody heard", context)
    )
    if plant is not None:
        getattr(plants, plant)()
    options = {"prefix": rules.PREFIX, "lease": rules.LEASE, "unavailable_after": rules.UNAVAILABLE_AFTER}
    async with (
        connect(address, dict(routes)) as target,
        RedisBackend(target, **options) as backend,
        RedisBackend(target, **options) as quiet_backend,
    ):
        with resource.connect(folder) as db:
            workload = Workload(name, seed, recorder, backend, quiet_backend, db)
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(keep_watch(workload, recorder, folder))
                probing = group.create_task(probe(recorder, routes[0][1]))
                group.create_task(workload.commands.serve(concurrency=4))
                await workload.run()
                children.send("drained")
                while not (folder / "close").exists():
                    await asyncio.sleep(TICK)
                await workload.commands.aclose()
                watch.cancel()
                probing.cancel()
        complain(
            "leftovers",
            "active keys",
            [each.active_keys for each in workload.primitives if each.active_count],
        )
        complain("leftovers", "holds on Redis", await holds_on_redis(workload))
        complain("leftovers", "holds in memory", instances_of(Hold))
    await asyncio.sleep(TICK)  # Transports close on a later turn.
    complain("leftovers", "tasks", asyncio.all_tasks() - {asyncio.current_task()})
    complain("leftovers", "connections", open_connections())
