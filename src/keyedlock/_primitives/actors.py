"""Which holds a task is inside of, itself or through the tasks that spawned it."""

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keyedlock._primitives.ticket import Ticket


class Actor:
    """One task's open blocks. It lives in the task's context, which is how a child finds its ancestors."""

    __slots__ = ("ancestors", "inner", "outermost", "task_id")

    def __init__(self, task_id: int, ancestors: tuple["Actor", ...]) -> None:
        # The task itself would make a cycle. Its id is reused only once it is gone, and its blocks with it.
        self.task_id = task_id
        self.ancestors = ancestors
        # Most tasks are in one block at most, and a dict for each would double the memory of a hold.
        self.outermost: Ticket[Any] | None = None
        self.inner: dict[Ticket[Any], None] | None = None

    def __len__(self) -> int:
        return (self.outermost is not None) + len(self.inner or ())

    def __iter__(self) -> Iterator["Ticket[Any]"]:
        if self.outermost is not None:
            yield self.outermost
            yield from self.inner or ()

    def __contains__(self, ticket: object) -> bool:
        return ticket is self.outermost or ticket in (self.inner or ())

    def add(self, ticket: "Ticket[Any]") -> None:
        if self.outermost is None:
            self.outermost = ticket
        elif self.inner is None:
            self.inner = {ticket: None}
        else:
            self.inner[ticket] = None

    def remove(self, ticket: "Ticket[Any]") -> None:
        if ticket is self.outermost:
            self.outermost = self.inner.popitem()[0] if self.inner else None
        elif self.inner is not None:
            del self.inner[ticket]

    def move_to(self, task: asyncio.Task[Any] | None) -> None:
        """Make these the blocks of `task`, which must be the running one."""
        self.task_id = id(task)
        inherited_actor.set(self)

    def enclosing_tickets(self) -> Iterator["Ticket[Any]"]:
        for actor in (self, *self.ancestors):
            yield from actor


_NOBODY = Actor(0, ())
inherited_actor: ContextVar[Actor] = ContextVar("keyedlock.actor", default=_NOBODY)


def actor_of(task: asyncio.Task[Any] | None) -> Actor:
    """Return the actor of `task`, which must be the running one."""
    actor = inherited_actor.get()
    if actor.task_id != id(task):
        ancestors = actor.ancestors if actor.outermost is None else (actor, *actor.ancestors)
        if ancestors:
            ancestors = tuple(ancestor for ancestor in ancestors if ancestor.outermost is not None)
        actor = Actor(id(task), ancestors)
        inherited_actor.set(actor)
    return actor
