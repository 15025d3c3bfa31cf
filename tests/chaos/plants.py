"""Bugs that a worker can plant in its own copy of the library, to show that the checker can fail."""

import asyncio
import dataclasses
import socket

from keyedlock._remote.client import sockets
from keyedlock._remote.client.keyspace import RemoteKeyspace
from keyedlock._remote.client.link import Shard
from keyedlock._remote.client.tickets import TicketTable
from keyedlock._remote.client.timing import Timing
from keyedlock.redis._queues.codec import BATCH_SCRIPT
from tests.chaos.rules import LEASE
from tests.support.waiting import eventually


def _replace(owner, name, replacement):
    getattr(owner, name)  # Fail here if the library has changed, rather than plant nothing.
    setattr(owner, name, replacement)


def _rewrite_script(old, new):
    assert old in BATCH_SCRIPT.body, f"The script no longer has {old!r}."
    BATCH_SCRIPT.body = BATCH_SCRIPT.body.replace(old, new)


def nothing():
    """The control."""


def unowned_release():
    """A request for a long hold releases whoever has the key, who is not told."""
    enter, apply, tasks = RemoteKeyspace.enter, TicketTable.apply, set()

    async def release_others(keyspace, ticket):
        async def holders():
            return (await keyspace.status(ticket.key)).holders

        # Of two requests that come together, each may look before either is granted.
        for holder in await eventually(holders, None):
            if holder.fencing_token != ticket.fencing_token:
                await keyspace.evict(ticket.key, holder.fencing_token, at_once=True)

    def enter_and_release(self, ticket):
        enter(self, ticket)
        if self.name == "long":
            tasks.add(task := asyncio.create_task(release_others(self, ticket)))
            task.add_done_callback(tasks.discard)

    def apply_unless_evicted(self, notice, *rest):
        if notice[0] != "evicted":
            apply(self, notice, *rest)

    _replace(RemoteKeyspace, "enter", enter_and_release)
    _replace(TicketTable, "apply", apply_unless_evicted)


def missed_renewal():
    """A holder with nothing else to say sends no renewal, and goes on trusting its lease."""
    send = Shard.send

    def send_unless_only_renewing(self):
        if self.tickets.outbox or self.tickets.waiting:
            send(self)

    _replace(Shard, "send", send_unless_only_renewing)
    _replace(Timing, "trusted_for", 3 * LEASE)


def double_charge():
    """A small request draws its cost from a reservoir twice."""
    enter = RemoteKeyspace.enter

    def enter_at_twice_the_cost(self, ticket):
        if self.name == "budget" and ticket.terms.cost < 5:
            ticket.terms = dataclasses.replace(ticket.terms, cost=2 * ticket.terms.cost)
        enter(self, ticket)

    _replace(RemoteKeyspace, "enter", enter_at_twice_the_cost)


def sweep_that_fails_half_way():
    """A sweep touches a missing key, as if it had emptied one. That aborts it in a migrating slot."""
    sweep = "  sweep_idle(50 + 2 * batch_size)"
    _rewrite_script(sweep, f'{sweep} redis.call("PTTL", idle_key .. ":missing")')


def no_pause():
    """Slots are granted at once after a loss of data."""
    _rewrite_script("function recovery.recheck_at()", "function recovery.recheck_at() do return end")


def lookup_on_the_executor():
    """A host's name is resolved on the loop's executor, behind the application's work."""

    async def resolve_host(host, port, **hints):
        return await asyncio.to_thread(socket.getaddrinfo, host, port, **hints)

    _replace(sockets, "resolve_host", resolve_host)


def forgotten_reservoir():
    """A reservoir is dropped whenever its level equals the caller's `n`."""
    _rewrite_script(
        "return meter.began and math.huge or 0", "return meter.level ~= rate.n and math.huge or 0"
    )
