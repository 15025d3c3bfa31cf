"""One run on one topology: start the fleet, cause the faults, drain it, and have the history judged."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from random import Random

from tests.chaos import faults, resource
from tests.chaos.checker import judge
from tests.chaos.fleet import Fleet
from tests.chaos.history import Recorder, read_history
from tests.chaos.rules import LEASE
from tests.chaos.topologies import TOPOLOGIES


async def run(topology, seed, operations, fault_names, folder, plant=None, seconds=0, is_calm=False):
    """Cause those faults, go on until `operations` and `seconds`, and return figures. It blocks its loop."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    resource.create(folder)
    random = Random(f"{seed} {topology}")
    with (
        contextlib.closing(Recorder(folder / "fleet.history")) as recorder,
        TOPOLOGIES[topology]() as servers,
        Fleet(servers, seed, folder, recorder, plant, is_calm) as fleet,
    ):
        servers.start()
        fleet.start()
        began = time.monotonic()
        for number, name in enumerate(fault_names, 1):
            time.sleep(random.uniform(0.3, 1))
            _work_until(fleet, operations * number / (len(fault_names) + 1))
            getattr(faults, name)(fleet, random)
        time.sleep(max(0.5, began + seconds - time.monotonic()))
        _work_until(fleet, operations)
        fleet.signal("stop").touch()
        fleet.wait_until_all_are("drained")
        if plant in (None, "nothing"):  # A real plant may have wedged keys, and each would be waited for.
            await _probe_and_close(fleet)
        # A planted bug is looked for in the history, so its run need not wait for keys to expire.
        if plant is None and (left := servers.leftovers()):
            recorder.note("complaint", check="leftovers", text=f"{len(left)} left on the server: {left[:10]}")
        recorder.note("end", writes=resource.accepted_writes(folder), has_replicas=servers.has_replicas)
    return figures(read_history(folder))


def figures(history):
    verdict = judge(history)
    return {
        "operations": len(history.requests),
        "outcomes": Counter(request.outcome or "in flight when killed" for request in history.requests),
        "names": Counter(request.name for request in history.requests),
        "faults": Counter(fault.kind for fault in history.faults if fault.is_counted),
        "judged": verdict.judged,
        "excused": verdict.excused,
        "breaches": verdict.breaches,
    }


def _work_until(fleet, operations):
    while fleet.operations < operations:
        fleet.wait_until(lambda done=fleet.operations: fleet.operations > done, "any request")


async def _probe_and_close(fleet):
    try:
        fleet.wait_until(lambda: not fleet.topology.has_commands(), "the last commands to run", 4 * LEASE)
    except TimeoutError as error:
        fleet.recorder.note("complaint", check="commands", text=str(error))
    fleet.signal("probe").touch()
    fleet.wait_until_all_are("done")
    with contextlib.suppress(TimeoutError):  # What the reaper has not freed by then is found as a leftover.
        fleet.wait_until(lambda: not fleet.topology.has_claims(), "the reaper", 4 * LEASE)
    fleet.signal("close").touch()
    for worker in fleet.workers.values():
        await worker.result()
