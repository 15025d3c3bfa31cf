"""The workers of one run, and the proxies between them and the servers."""

import contextlib
import itertools
import sys
import time
from typing import NamedTuple
from unittest import mock

from tests.chaos.topologies import SQLite
from tests.chaos.worker import work
from tests.support.children import Child
from tests.support.proxy import Proxy
from tests.support.release import unpack_release


class Seat(NamedTuple):
    round_trip: float
    is_released: bool = False


SEATS = [Seat(0.001), Seat(0.010), Seat(0.050), Seat(0.005, is_released=True)]


class Fleet(contextlib.ExitStack):
    """Each seat has a proxy to every node, and a new worker when its last is killed."""

    def __init__(self, topology, seed, folder, recorder, plant=None, is_calm=False):
        super().__init__()
        self.topology, self.folder, self.recorder = topology, folder, recorder
        # A plant changes today's code, and the release would undo some of its harm. It has no SQLite.
        with_release = plant is None and not isinstance(topology, SQLite)
        self.seats = [number for number, seat in enumerate(SEATS) if with_release or not seat.is_released]
        self.operations = 0
        self.names, self.workers, self.proxies = {}, {}, {}
        self._seed, self._plant, self._is_calm = seed, plant, is_calm
        self._numbers = itertools.count(1)
        self._working, self._stages = set(), {}

    def start(self):
        self._release = unpack_release(self.folder)
        for seat in self.seats:
            latency = SEATS[seat].round_trip / 2
            self.proxies[seat] = [
                self.enter_context(Proxy(node.port, latency)) for node in self.topology.nodes
            ]
            self.start_worker(seat)
        self.wait_until_all_work()

    def start_worker(self, seat):
        round_trip, is_released = SEATS[seat]
        round_trip = round_trip if self.topology.nodes else 0
        name = self.names[seat] = f"{'released' if is_released else 'worker'}{next(self._numbers)}"
        routes = [(proxy.target, proxy.port) for proxy in self.proxies[seat]]
        arguments = name, self._seed, str(self.folder), self.topology.address, routes, round_trip
        # A child is given our path.
        with mock.patch.object(sys, "path", [str(self._release)] * is_released + sys.path):
            self.workers[seat] = self.enter_context(Child(work, *arguments, self._plant, self._is_calm))

    def kill_worker(self, seat):
        self.poll()
        self.recorder.note("killed", worker=self.names[seat])
        self.workers[seat].kill()
        self._working.discard(seat)
        self.signal(f"{self.names[seat]}.dead").touch()

    def signal(self, name):
        """Return the file whose presence tells the workers something."""
        return self.folder / name

    def poll(self):
        for seat, worker in self.workers.items():
            for message in worker.drain():
                if isinstance(message, str):
                    self._stages[seat] = message
                else:
                    self.operations += message
                    self._working.add(seat)
            if not worker.alive:
                raise RuntimeError(f"{self.names[seat]} crashed:\n{worker.stderr}")

    def wait_until_all_work(self):
        self.wait_until(lambda: len(self._working) == len(self.seats), "the workers to start")

    def wait_until_all_are(self, stage):
        self.wait_until(
            lambda: all(self._stages.get(seat) == stage for seat in self.seats), f"the workers to be {stage}"
        )

    def wait_until(self, condition, what, timeout=60):
        give_up_at = time.monotonic() + timeout
        while True:
            self.poll()
            if condition():
                return
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"Waited {timeout} s for {what}.")
            time.sleep(0.05)
