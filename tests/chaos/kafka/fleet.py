"""What a run has: a broker, a topic that always has a backlog, and a group of members for each client."""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass
from random import Random

from tests.chaos.kafka.checker import Record
from tests.chaos.kafka.member import member
from tests.support.children import Child, Process
from tests.support.kafka_broker import Broker
from tests.support.proxy import Proxy

PARTITIONS, KEYS = 6, 24
# For one step, such as a member's return to work. It is long, as a new owner may first wait out a session.
PATIENCE = 90

_BACKLOG = 3000
_VALUES = {b'"good"': 95, b'"flaky"': 3, b'"bad"': 1, b"{": 1}  # With the share of each.
_PADDINGS = [0] * 30 + [200, 3000]  # Sizes that differ widely make a limit in bytes hard to keep.
_BAD_VALUES = b'"bad"', b"{"


class Stalled(Exception):
    """A member has crashed, or something that had to happen did not."""


async def wait_until(condition, what):
    give_up_at = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > give_up_at:
            raise Stalled(f"waited {PATIENCE} s for {what}")
        await asyncio.sleep(0.1)


class RestartableBroker(Broker):
    async def start_again(self):
        """After `process.kill()`, start it on the data that it left."""
        log = self._folder / "broker.log"
        began = log.stat().st_size
        with log.open("a") as output:
            command = [*self._java, "kafka.Kafka", self._settings]
            self.process = Process(command, stdout=output, stderr=output, cwd=self._folder)
        await wait_until(lambda: b"Kafka Server started" in log.read_bytes()[began:], "the broker to start")


class Feeder:
    """Keeps the topic ahead of every group, so that a member always has records queued when a fault hits."""

    def __init__(self, topic, seed):
        self.records = []
        self._topic, self._random = topic, Random(f"{seed} records")

    async def top_up(self, groups):
        count = max(len(group.finished) for group in groups) + _BACKLOG - len(self.records)
        sent = []
        async with self._topic.producer(enable_idempotence=True) as producer:
            for _ in range(count):
                number = self._random.randrange(KEYS)
                [value] = self._random.choices(list(_VALUES), _VALUES.values())
                value += b" " * self._random.choice(_PADDINGS)
                key = f"k{number}"
                receipt = await producer.send(self._topic.name, value, key.encode(), number % PARTITIONS)
                sent.append((receipt, key, value.rstrip() in _BAD_VALUES))
            for receipt, key, is_bad in sent:
                place = await receipt
                self.records.append(Record(place.partition, place.offset, key, is_bad))


@dataclass(eq=False)
class Seat:
    """A member's own route to the broker. It gets a new member when its last has gone."""

    proxy: Proxy
    address: str
    options: dict  # For its `KeyedConsumer`.
    name: str = ""
    child: Child | None = None


class Group:
    """The members on one client, and their history as far as it has been read."""

    def __init__(self, client, topic, seats, stack, *, seed, folder, plant):
        self.client, self.seats = client, seats
        self.id = f"{topic.name}-{client}"
        self.history, self.finished = [], set()
        self._topic, self._stack = topic, stack
        self._settings = seed, str(folder), plant
        self._numbers = itertools.count(1)
        self._last_starts = {}  # For each member and partition, the time.
        (path := folder / f"{client}.history").touch()
        self._file, self._partial_line = stack.enter_context(path.open()), ""

    def start(self, seat):
        seat.name = f"{self.client}-{next(self._numbers)}"
        where = seat.address, self._topic.name, self.id
        child = Child(member, seat.name, self.client, *where, seat.options, *self._settings)
        seat.child = self._stack.enter_context(child)

    def kill(self, seat):
        child, seat.child = seat.child, None
        child.kill()

    async def dismiss(self, seat):
        child, seat.child = seat.child, None
        child.terminate()
        await wait_until(lambda: not child.alive, f"{seat.name} to leave")
        if await child.exit_code():
            raise Stalled(f"{seat.name} failed as it left:\n{child.stderr}")

    def poll(self):
        *lines, self._partial_line = (self._partial_line + self._file.read()).split("\n")
        for line in map(json.loads, lines):
            self.history.append(line)
            kind, at, name, details = line
            if kind == "start":
                self._last_starts[name, details["partition"]] = at
            elif kind != "assigned":
                self.finished.update((details["partition"], offset) for offset in details["offsets"])
        for seat in self.seats:
            if seat.child and not seat.child.alive:
                raise Stalled(f"{seat.name} ended:\n{seat.child.stderr}")

    def partitions_started(self, seat, since):
        self.poll()
        return {each for (name, each), at in self._last_starts.items() if name == seat.name and at > since}

    async def until_working(self, seats):
        """Wait until `seats` have each started a record, and between them one of every partition."""
        since = time.monotonic()

        def are_working():
            started = [self.partitions_started(seat, since) for seat in seats]
            return all(started) and len(set().union(*started)) == PARTITIONS

        await wait_until(are_working, f"{[seat.name for seat in seats]} to work on every partition")
