"""Which holds a task is inside of, itself or through the tasks that spawned it."""

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keyedlock._primitives.ticket import Ticket


class Actor:
    """One task's open blocks. It lives in the task's context, which is how a child finds its ancestors."""

    __slots__ = ("ancestors", "task_id", "tickets")

    def __init__(self, task_id: int, ancestors: tuple["Actor", ...]) -> None:
        # The task itself would make a cycle. Its id is reused only once it is gone, and its blocks with it.
        self.task_id = task_id
        self.ancestors = ancestors
        self.tickets: dict[Ticket[Any], None] = {}

    def enclosing_tickets(self) -> Iterator["Ticket[Any]"]:
        for actor in (self, *self.ancestors):
            yield from actor.tickets


_NOBODY = Actor(0, ())
inherited_actor: ContextVar[Actor] = ContextVar("keyedlock.actor", default=_NOBODY)


def actor_of(task: asyncio.Task[Any] | None) -> Actor:
    """Return the actor of `task`, which must be the running one."""
    actor = inherited_actor.get()
    if actor.task_id != id(task):
        ancestors = (actor, *actor.ancestors) if actor.tickets else actor.ancestors
        if ancestors:
            ancestors = tuple(ancestor for ancestor in ancestors if ancestor.tickets)
        actor = Actor(id(task), ancestors)
        inherited_actor.set(actor)
    return actor
