"""A worker process: it connects through its proxies, runs the workload, and looks for what it has left.

It stops asking once its folder has a file named "stop", tries every key at "probe", and closes at "close".
A calm worker has a light workload and no bad habits.
"""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import socket
import time
from pathlib import Path
from random import Random

import keyedlock
from tests.chaos import resource, rules
from tests.chaos.connections import connect
from tests.chaos.history import Recorder
from tests.chaos.host import BadHost
from tests.chaos.watch import (
    TICK,
    Watch,
    note_long_transactions,
    note_returned_grants,
    note_slow_script_loads,
)
from tests.chaos.workload import Workload
from tests.chaos.workload.holds import KEYS
from tests.support import children
from tests.support.waiting import eventually

# What has not ended by then is cancelled, and the checker finds that it was left waiting.
DRAIN_PATIENCE = 6 * rules.LEASE


async def holds_on_the_server(workload):
    """Return the holds that the server has under this process's name, once releases have had time to land."""
    primitives = {each.name: each for each in workload.context.primitives if each.name in KEYS}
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


def show_what_hangs():
    for task in asyncio.all_tasks():
        task.print_stack()


async def go_through_stages(workload, host, folder):
    async def until(signal):
        await eventually((folder / signal).exists, None, interval=TICK)

    async with asyncio.TaskGroup() as group:
        habits = group.create_task(host.misbehave())
        services = group.create_task(workload.serve())
        asking = group.create_task(workload.run())
        reported = 0
        while not (folder / "stop").exists():
            await asyncio.sleep(TICK)
            if workload.context.operations > reported:
                children.send(workload.context.operations - reported)
                reported = workload.context.operations
        workload.context.is_stopping = True
        habits.cancel()
        await asyncio.wait([asking], timeout=DRAIN_PATIENCE)
        asking.cancel()
        children.send("drained")
        await until("probe")
        await workload.try_every_key()
        children.send("done")
        await until("close")
        asyncio.get_running_loop().call_later(DRAIN_PATIENCE, show_what_hangs)
        await workload.aclose()
        services.cancel()


async def work(name, seed, folder, address, routes, round_trip, plant, is_calm):
    folder, routes, loop = Path(folder), dict(routes), asyncio.get_running_loop()
    recorder = Recorder(folder / f"{name}.history")
    is_released = name.startswith("released")
    recorder.note("started", round_trip=round_trip, is_released=is_released)
    assert Path(keyedlock.__file__).is_relative_to(folder) == is_released, "The wrong version was imported."

    def complain(check, what, found):
        if found:
            recorder.note("complaint", check=check, text=f"{what}: {found!r:.1000}")

    logging.basicConfig(format=f"%(relativeCreated)d {name} %(message)s", filename=folder / f"{name}.log")
    logging.warning("began at %.3f", time.monotonic())
    loop.set_exception_handler(lambda _, context: complain("answers", "an error that nobody heard", context))
    note_returned_grants(recorder, is_released)
    if is_released:
        note_slow_script_loads(recorder)
    if address[0] == "sqlite":
        note_long_transactions(recorder)
    if plant is not None:
        getattr(importlib.import_module("tests.chaos.plants"), plant)()
    async with contextlib.AsyncExitStack() as stack:
        servers = await stack.enter_async_context(connect(address, routes))
        backend = await stack.enter_async_context(servers.new_backend())
        own_backends = {"long": await stack.enter_async_context(servers.new_backend())}
        if servers.client and not is_released:
            unmixed = servers.new_backend(prefix=rules.UNMIXED_PREFIX)
            await stack.enter_async_context(unmixed)
            own_backends |= {rules.UNMIXED: unmixed, rules.UNMIXED_BUDGET: unmixed}
        db = stack.enter_context(resource.connect(folder))
        host = BadHost(Random(f"{seed} {name}"), servers.client, folder / f"{name}.slow", is_calm)
        workload = Workload(
            name,
            seed,
            folder,
            recorder,
            backend,
            own_backends,
            db,
            has_commands=bool(servers.client),
            is_calm=is_calm,
        )
        with Watch(recorder, loop, host, address, list(routes.values()), round_trip):
            await go_through_stages(workload, host, folder)
        active = [each.active_keys for each in workload.context.primitives if each.active_count]
        complain("leftovers", "active keys", active)
        complain("leftovers", "holds on the server", await holds_on_the_server(workload))
        complain("leftovers", "holds in memory", instances_of(keyedlock.Hold))
    await asyncio.sleep(TICK)  # Transports close on a later turn.
    complain("leftovers", "tasks", asyncio.all_tasks() - {asyncio.current_task()})
    complain("leftovers", "connections", open_connections())
