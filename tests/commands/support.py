import asyncio

from keyedlock.commands import RUNNING
from keyedlock.redis._commands.finder import list_backlogs
from tests.support.waiting import PATIENCE, eventually


class Gate:
    """A handler that notes its runs and waits until it is opened."""

    def __init__(self, queue, command_type="job"):
        self.started, self.cancelled = [], []
        self.opened = asyncio.Event()
        queue.handler(command_type)(self)

    async def __call__(self, command):
        self.started.append(command)
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled.append(command)
            raise
        return command.attempt

    async def has_started(self, count=1):
        await eventually(lambda: len(self.started) >= count)


class Jobs:
    """An external system, whose jobs run until they are given a result."""

    def __init__(self):
        self.started, self.checked, self.results = [], [], {}

    def register(self, queue, every=0.02):
        queue.external("job", start=self.start, check=self.check, every=every)
        return queue

    async def start(self, command):
        self.started.append(command.id)
        return {"job": command.id}

    async def check(self, command, handle):
        self.checked.append(handle["job"])
        return self.results.get(handle["job"], RUNNING)


def echoing(queue, command_type="echo"):
    @queue.handler(command_type)
    async def echo(command):
        return command.params

    return queue


async def outcome(queue, command_type, params=None):
    return await queue.result(await queue.enqueue(command_type, params), PATIENCE)


def kinds(events):
    return [event.kind for event in events]


def command_keys(server, prefix):
    with server.client(decode_responses=True) as client:
        return sorted(client.scan_iter(f"{prefix}:*commands*", count=1000))


def key_of(prefix, part):
    """Return a Redis key of the queue "q"."""
    return f"{prefix}:v1:{{7}}:commands:q:{part}"


async def backlogs(queue):
    """Return what the inspector counts under the prefix of `queue`."""
    backend = queue._backend
    return await list_backlogs(backend._links.get(), backend._prefix)


async def found(queue, **search):
    return [info async for info in queue.find(**search)]
