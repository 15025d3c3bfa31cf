"""The servers of one run, its workers, and the proxies between them."""

import contextlib
import itertools
import time

from tests.chaos import rules
from tests.chaos.worker import work
from tests.support.children import Child
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisCluster, RedisSentinel, RedisServer

WORKERS = 3


class Fleet(contextlib.ExitStack):
    """Each of the `WORKERS` seats has a proxy to every node, and a new worker when its last is killed."""

    def __init__(self, topology, seed, folder, recorder, plant=None):
        super().__init__()
        self.topology, self.recorder = topology, recorder
        self.operations = 0
        self.names, self.workers, self.proxies, self.drained = {}, {}, {}, set()
        self._seed, self._folder, self._plant = seed, folder, plant
        self._numbers = itertools.count(1)
        self._working = set()

    def start(self):
        if self.topology == "single":
            # The file is written before each reply, so killing the process loses nothing even without a sync.
            self.servers = self.enter_context(RedisServer(appendonly=True, appendfsync="no"))
            self.nodes = [self.servers]
            self._address = ["single", self.servers.port]
        elif self.topology == "sentinel":
            # Slow to judge, or a busy machine would cause failovers that the history knows nothing of.
            self.servers = self.enter_context(RedisSentinel(down_after=2))
            self.nodes = self.servers.nodes
            self._address = ["sentinel", self.servers.service, self.servers.sentinels[0].port]
        else:
            self.servers = self.enter_context(RedisCluster(replicas=True))
            self.nodes = self.servers.nodes
            self._address = ["cluster", *(node.port for node in self.nodes)]
        for seat in range(WORKERS):
            self.proxies[seat] = [self.enter_context(Proxy(node.port)) for node in self.nodes]
            self.start_worker(seat)
        self.wait_until(lambda: len(self._working) == WORKERS, "the workers to start")

    def start_worker(self, seat):
        name = self.names[seat] = f"worker{next(self._numbers)}"
        routes = [(proxy.target, proxy.port) for proxy in self.proxies[seat]]
        arguments = name, self._seed, str(self._folder), self._address, routes, self._plant
        self.workers[seat] = self.enter_context(Child(work, *arguments))

    def kill_worker(self, seat):
        self.poll()
        self.recorder.note("killed", worker=self.names[seat])
        self.workers[seat].kill()

    def poll(self):
        for seat, worker in self.workers.items():
            for message in worker.drain():
                if message == "drained":
                    self.drained.add(seat)
                else:
                    self.operations += message
                    self._working.add(seat)
            if not worker.alive:
                raise RuntimeError(f"{self.names[seat]} crashed:\n{worker.stderr}")

    def wait_until(self, condition, what, timeout=60):
        give_up_at = time.monotonic() + timeout
        while True:
            self.poll()
            if condition():
                return
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"Waited {timeout} s for {what}.")
            time.sleep(0.05)

    @property
    def masters(self):
        return [node for node in self.nodes if node.alive and node.call("ROLE")[0] == "master"]

    def stored_keys(self):
        """Return each Redis key that has not expired, with its master."""
        return {key: node for node in self.masters for key in node.call("KEYS", f"{rules.PREFIX}:*")}
