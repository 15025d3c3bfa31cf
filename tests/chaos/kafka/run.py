"""One run: start everything, cause the faults, let the groups catch up, and judge them."""

import asyncio
import contextlib
import json
import time
from operator import itemgetter
from random import Random

from aiokafka.admin import AIOKafkaAdminClient

from tests.chaos.history import Recorder
from tests.chaos.kafka.checker import check
from tests.chaos.kafka.faults import FAULTS, Scene
from tests.chaos.kafka.fleet import PARTITIONS, PATIENCE, Feeder, Group, RestartableBroker, Seat, Stalled
from tests.chaos.kafka.member import HURRY, SESSION_SECONDS
from tests.kafka.network import proxy_to
from tests.kafka.support import PROTOCOLS, Topic, warm_up

CLIENTS = ["aiokafka", *PROTOCOLS]

_OPTIONS = [{}, {"batch": 4}, {"max_pending_bytes": 30_000}]  # For each member of a group.


async def run(folder, seed, faults, clients=CLIENTS, plant=None):
    """Return a `Verdict` for each client."""
    (folder / "broker").mkdir()
    settings = f"group.consumer.session.timeout.ms={SESSION_SECONDS * 1000}"
    async with contextlib.AsyncExitStack() as stack:
        broker = stack.enter_context(RestartableBroker(folder / "broker", settings))
        await warm_up(broker.bootstrap)
        topic = await stack.enter_async_context(Topic(broker.bootstrap))
        await topic.create(PARTITIONS)
        groups = []
        for client in clients:
            seats = [Seat(*await stack.enter_async_context(_route_to(broker)), each) for each in _OPTIONS]
            groups.append(Group(client, topic, seats, stack, seed=seed, folder=folder, plant=plant))
        feeder, stalls = Feeder(topic, seed), []
        try:
            await _exercise(Scene(broker, groups, folder, Random(f"{seed} faults")), feeder, faults)
        except* Stalled as errors:
            stalls = errors.exceptions
    (folder / "records.json").write_text(json.dumps(feeder.records))
    verdicts = {}
    for group in groups:
        verdict = verdicts[group.client] = check(feeder.records, sorted(group.history, key=itemgetter(1)))
        if stalls:
            # The run has failed. The backlog that it left would only bury the cause.
            verdict.breaches = [each for each in verdict.breaches if each[0] not in ("lost", "final")]
            verdict.breaches += [("progress", f"the run was cut short: {stall}") for stall in stalls]
        else:
            verdict.judged["progress"] = len(faults) * len(group.seats)
    return verdicts


@contextlib.asynccontextmanager
async def _route_to(broker):
    # The route ends by raising the error of any connection that it tried while the broker was dead.
    with contextlib.suppress(ConnectionError):
        async with proxy_to(broker.bootstrap) as route:
            yield route


async def _exercise(scene, feeder, faults):
    groups = scene.groups

    async def settle():
        await feeder.top_up(groups)
        await asyncio.gather(*(group.until_working(group.seats) for group in groups))
        await asyncio.sleep(scene.random.uniform(0, 2))

    for group in groups:
        for seat in group.seats:
            group.start(seat)
    await settle()
    with contextlib.closing(Recorder(scene.folder / "faults.history")) as recorder:
        for name in faults:
            began = time.monotonic()
            recorder.note(name, clock=time.strftime("%X"))
            await FAULTS[name](scene)
            undone = time.monotonic()
            await settle()
            print(
                f"{name}: {undone - began:.0f} s, and {time.monotonic() - undone:.0f} s to settle", flush=True
            )
    (scene.folder / HURRY).touch()
    await asyncio.gather(*(_catch_up(scene, group, feeder.records) for group in groups))


async def _catch_up(scene, group, records):
    """Wait until the broker says that the group has committed everything, and have its members leave.

    The history is not asked, so a record that a commit passed is found by the checker and not waited for.
    """
    ends = {record.partition: record.offset + 1 for record in sorted(records)}
    give_up_at = time.monotonic() + PATIENCE
    admin = AIOKafkaAdminClient(bootstrap_servers=scene.broker.bootstrap)
    await admin.start()
    try:
        while True:
            group.poll()
            commits = await admin.list_consumer_group_offsets(group.id)
            if (found := {name.partition: commit.offset for name, commit in commits.items()}) == ends:
                break
            if time.monotonic() > give_up_at:
                raise Stalled(f"{group.client} has committed {found}, and not {ends}")
            await asyncio.sleep(0.3)
    finally:
        await admin.close()
    await asyncio.gather(*map(group.dismiss, group.seats))
    group.poll()
