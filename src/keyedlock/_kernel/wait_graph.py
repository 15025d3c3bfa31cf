"""The wait-for graph, and the circles in it that nothing is going to end.

A waiter needs room in a key, a key needs its holders, and a holder needs whatever it awaits. Whatever needs
nothing that we know of can go on, and so can whatever needs it. What is left over is stuck.

The graph is read over many turns of the loop, so its parts are from different moments. A deadlock lasts, so
what seems stuck is read again. Whatever has not changed was stuck all at once, between the two readings.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, cast

from keyedlock._kernel import awaits
from keyedlock._kernel.awaits import Awaited, Dependent
from keyedlock._kernel.blocks import TURNS_TO_CLOSE, Owner, ThreadBlocks, Waiting
from keyedlock._kernel.droppable import DroppableHold
from keyedlock._kernel.local_queue import LocalQueue
from keyedlock._kernel.request import WAITING, Acquisition, LoopState, Request
from keyedlock._kernel.slices import END_TURN, Steps
from keyedlock._kernel.waits import Join, Wait, layer_of, observers_of, whole_of

# With more objects of one name than this, listing all their keys once beats asking each for every key.
_FEW_OBJECTS = 8

Queue: TypeAlias = LocalQueue[Request[Any]]
# Under `within`, a key's backlog waits for the chains that were sent. A `Queue` node stands for those chains.
Node: TypeAlias = "Awaited | ThreadBlocks | Acquisition[Any] | Queue | Key"


class Key:
    """A key of a backend, through whichever objects it is used.

    Attributes:
        weights: What each task, thread or waiter has, and keeps for as long as it does not go on.
        waiters: Those in the graph, each with its request for this key.
        orders: The waiters of each of their objects, in the order of admission.
    """

    __slots__ = ("key", "orders", "state", "waiters", "weights")

    def __init__(self, state: LoopState, key: Hashable) -> None:
        self.state = state
        self.key = key
        self.weights: dict[Node, int] = {}
        self.waiters: dict[Request[Any], Acquisition[Any]] = {}
        self.orders: dict[LoopState, list[Request[Any]]] = {}


class _Reading(NamedTuple):
    """What a node needs, and a `mark` that differs once the node has gone on."""

    needs: Collection[Node] = ()
    mark: object = None


class _Edges:
    """The neighbours of each node. Most have one, and a list for each would set off a full collection."""

    def __init__(self) -> None:
        self._first: dict[Node, Node] = {}
        self._others: defaultdict[Node, list[Node]] = defaultdict(list)

    def add(self, node: Node, neighbour: Node) -> None:
        if node in self._first:
            self._others[node].append(neighbour)
        else:
            self._first[node] = neighbour

    def of(self, node: Node) -> Collection[Node]:
        return (self._first[node], *self._others.get(node, ())) if node in self._first else ()


class WaitForGraph:
    """What some waits need, and what that needs in turn.

    Attributes:
        waits: The watched waits that the search began at, or has reached.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        states: Iterable[LoopState],
        by_owner: Mapping[Waiting, Wait],
        unwatched: Mapping[object, Acquisition[Any]],
    ) -> None:
        self.waits: dict[Node, Wait] = {}
        self._loop = loop
        self._states = states
        self._by_owner = by_owner
        self._unwatched = unwatched
        self._marks: dict[Node, object] = {}  # Of every node that was read.
        self._needs = _Edges()
        self._needed_by = _Edges()
        self._keys: dict[tuple[object, Hashable], Key] = {}
        self._by_scope: defaultdict[object, list[LoopState]] = defaultdict(list)
        self._by_key: dict[object, defaultdict[Hashable, list[LoopState]]] = {}

    def circles(self, roots: Iterable[Wait | Join]) -> Steps[list[set[Node]]]:
        """Return the circles that are certain, and that do not wait for another circle."""
        # A circle leads back to its waits, so begin at what they need. That leaves out the crowd behind it.
        needed: dict[Node, None] = {}
        for wait in roots:
            yield None
            if isinstance(wait, Join):
                needed[wait] = None
                continue
            self.waits[wait.acquisition] = wait
            if (request := _waiting_in(wait.acquisition)) is not None:
                needed[self._ahead_of(wait.acquisition, request)] = None
        yield from self._explore(list(needed))
        if not (yield from self._stuck(set())) or (timed := (yield from self.timed())) is None:
            return []
        if not (yield from self._stuck(timed)):
            return []
        yield from self._add_rescuers()
        if not (stuck := (yield from self._stuck(timed))):
            return []
        for _ in range(TURNS_TO_CLOSE):  # Also lets a result or a cancellation that is on its way arrive.
            yield END_TURN
        changed = set()
        for node in stuck:
            yield None
            if (yield from self._has_changed(node)):
                changed.add(node)
        if changed:
            stuck = yield from self._stuck(timed | changed)
        return (yield from self._closed_components(stuck))

    def needs(self, node: Node) -> Collection[Node]:
        return self._needs.of(node)

    def needed_by(self, node: Node) -> Collection[Node]:
        return self._needed_by.of(node)

    def holders_before(self, waiter: Request[Any]) -> Collection[Node]:
        key = self._keys.get((waiter.loop_state.scope, waiter.key))
        return () if key is None else key.weights

    def has_gone_on(self, task: asyncio.Task[Any]) -> bool:
        return awaits.suspension_of(task).future is not self._marks[task]

    # Reading.

    def _explore(self, pending: list[Node]) -> Steps[None]:
        while pending:
            yield None
            if (node := pending.pop()) not in self._marks:
                needs, self._marks[node] = yield from self._read(node)
                pending += needs
                yield from self._link(node, needs)

    def _link(self, node: Node, needs: Iterable[Node]) -> Steps[None]:
        for needed in needs:
            yield None
            self._needs.add(node, needed)
            self._needed_by.add(needed, node)

    def _add_rescuers(self) -> Steps[None]:
        """Have each task also need those that can end its blocks for it. It takes a look at every task.

        One that has the task's hold at hand may release it, and a member of its task group may fail.
        """
        rescuers: defaultdict[Node, list[Node]] = defaultdict(list)
        for task in asyncio.all_tasks(self._loop):
            owners: set[Owner] = set(awaits.group_hosts(task))
            for found in awaits.objects_near(task, _may_lead_to_a_hold):
                yield None
                held = found.held if type(found) is DroppableHold else found
                if Acquisition in type(held).__mro__:
                    owners.add(cast("Acquisition[Any]", held).request.owner)
            for other in owners:
                if other is not None and other is not task:
                    rescuers[other].append(task)
        while rescued := [owner for owner in rescuers if owner in self._marks]:
            for owner in rescued:
                tasks = rescuers.pop(owner)
                if self.needs(owner):
                    yield from self._link(owner, tasks)
                    yield from self._explore(tasks)

    def _has_changed(self, node: Node) -> Steps[bool]:
        if isinstance(node, Key):
            # Holders that are not stuck may come and go, so take the weights anew.
            weights = yield from self._weights(node)
            if all(weights.get(owner, 0) >= weight for owner, weight in node.weights.items()):
                return False
            node.weights = {owner: weights.get(owner, 0) for owner in node.weights}
            return True
        needs, mark = yield from self._read(node)
        return mark is not self._marks[node] or not needs or not set(needs) <= set(self.needs(node))

    def _read(self, node: Node) -> Steps[_Reading]:
        if isinstance(node, Key):
            node.weights = yield from self._weights(node)
            return _Reading(list(node.weights))
        if isinstance(node, LocalQueue):
            return _Reading((yield from _having_their_turn(node)))
        if isinstance(node, Acquisition):
            return self._read_waiter(node)
        wait = self._by_owner.get(node) if isinstance(node, asyncio.Future | ThreadBlocks) else None
        if wait is not None and not wait.is_over:
            self.waits[wait.acquisition] = wait
            return _Reading([wait.acquisition], wait)
        if (whole := self._unwatched.get(node)) is not None and whole.request.state is WAITING:
            return _Reading([whole], whole)
        return _Reading() if isinstance(node, ThreadBlocks) else _Reading(*awaits.suspension_of(node)[:2])

    def _read_waiter(self, whole: Acquisition[Any]) -> _Reading:
        if (request := _waiting_in(whole)) is None:
            return _Reading()
        ahead, there = self._ahead_of(whole, request), request.loop_state
        if isinstance(ahead, Key) and whole not in self._marks:
            ahead.waiters[request] = whole
            if there not in ahead.orders:
                waiters = there.queue(request.key).waiters
                ahead.orders[there] = sorted(waiters, key=lambda waiter: waiter.terms.priority)
        return _Reading([ahead], request)

    def _ahead_of(self, whole: Acquisition[Any], request: Request[Any]) -> "Key | Queue":
        """Return what `whole` needs, given the request that it waits in, or is behind."""
        if whole_of(request) is not whole:
            return whole.request.loop_state.queue(whole.key)
        there = request.loop_state
        if (key := self._keys.get((there.scope, request.key))) is None:
            key = self._keys[there.scope, request.key] = Key(there, request.key)
        return key

    def _weights(self, key: Key) -> Steps[dict[Node, int]]:
        weights: dict[Node, int] = {}
        for state in (yield from self._objects_with(key)):
            for request, block in state.holders(key.key):
                yield None
                if block is not None and block.owner is not None and _is_kept_by_its_owner(request):
                    weights[block.owner] = weights.get(block.owner, 0) + request.terms.weight
            waiters = state.queue(key.key).waiters
            # Under `within`, a waiter has this key already while it waits for the next level.
            for request in list(waiters) if any(map(layer_of, islice(waiters, 1))) else ():
                yield None
                if _waits_further_out(request):
                    weights[whole_of(request)] = request.terms.weight
        return weights

    def _objects_with(self, key: Key) -> Steps[list[LoopState]]:
        """Return the states of the objects through which the key may be held."""
        scope = key.state.scope
        if key.state.subject.name is None:
            return [key.state]
        if not self._by_scope:
            for state in list(self._states):
                yield None
                self._by_scope[state.scope].append(state)
        if len(states := self._by_scope[scope]) <= _FEW_OBJECTS:
            return states
        if scope not in self._by_key:
            self._by_key[scope] = defaultdict(list)
            for state in states:
                for held in list(state.queues):
                    yield None
                    self._by_key[scope][held].append(state)
        return self._by_key[scope][key.key]

    def timed(self) -> Steps["set[Node] | None"]:
        """Return whatever a timeout or a `max_hold` is going to end, or `None` if there is no telling."""
        if (timers := awaits.timers_of(self._loop)) is None:
            return None
        pending: list[Awaited | Owner] = []
        for timer in timers:
            yield None
            pending += awaits.futures_near(timer)
        for state in list(self._states):
            for key in list(state.queues):
                yield None
                for request, block in state.holders(key):
                    yield None
                    if block is not None and request.deadline is not None:
                        pending.append(block.owner)
        members: defaultdict[Node, list[Awaited]] = defaultdict(list)
        for task in asyncio.all_tasks(self._loop) if pending else ():
            yield None
            for host in awaits.group_hosts(task):
                members[host].append(task)
        timed: set[Node] = set()
        while pending:
            yield None
            if (work := pending.pop()) is not None and work not in timed:
                timed.add(work)
                pending += members.get(work, ())
                if isinstance(work, asyncio.Future | Dependent):
                    suspension = awaits.suspension_of(work)
                    pending += suspension.on if suspension.passes_on_cancel else ()
        return timed

    # Solving.

    def _stuck(self, ending: set[Node]) -> Steps[set[Node]]:
        """Return what cannot go on, even when all that is `ending` has ended."""
        stuck: set[Node] = set()
        free: list[Node] = []
        for node in self._marks:
            yield None
            if isinstance(node, Key) or (self.needs(node) and not _is_ending(node, ending)):
                stuck.add(node)
            else:
                free.append(node)
        taken: dict[Key, int] = {}
        rooms: dict[Key, dict[Node, float]] = {}

        def release(node: Node) -> None:
            if node in stuck:
                stuck.remove(node)
                free.append(node)

        def admit(key: Key) -> Steps[None]:
            while rooms[key] and next(reversed(rooms[key].values())) >= taken[key]:
                yield None
                release(rooms[key].popitem()[0])
            if not rooms[key]:
                stuck.discard(key)

        for key in [key for key in self._keys.values() if key in self._marks]:
            taken[key] = sum(key.weights.get(owner, 0) for owner in self.needs(key))
            rooms[key] = yield from _rooms(key, ending, is_blocked=not stuck.isdisjoint(key.weights))
            yield from admit(key)
        while free:
            yield None
            node = free.pop()
            for other in self.needed_by(node):
                yield None
                if isinstance(other, Key):
                    taken[other] -= other.weights.get(node, 0)
                    yield from admit(other)
                else:
                    release(other)
        return stuck

    def _closed_components(self, stuck: set[Node]) -> Steps[list[set[Node]]]:
        """Return the strongly connected components that need no other, by Gabow's path-based search."""
        components: list[set[Node]] = []
        index: dict[Node, int] = {}
        assigned: set[Node] = set()
        path: list[Node] = []
        starts: list[int] = []  # Where on the path each possible component begins.
        leads_out: set[Node] = set()
        calls: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(stuck))]
        while calls:
            yield None
            node, rest = calls[-1]
            if (needed := next(rest, None)) is None:
                calls.pop()
                if node is not None and starts[-1] == index[node]:
                    component = set(path[starts[-1] :])
                    del path[starts.pop() :]
                    assigned |= component
                    if component.isdisjoint(leads_out):
                        components.append(component)
                    if (caller := calls[-1][0]) is not None:
                        leads_out.add(caller)
            elif needed in assigned:
                if node is not None:
                    leads_out.add(node)
            elif needed in index:
                while starts[-1] > index[needed]:
                    starts.pop()
            elif needed in stuck:
                index[needed] = len(path)
                starts.append(len(path))
                path.append(needed)
                calls.append((needed, iter(self.needs(needed))))
        return components


def _may_lead_to_a_hold(kind: type) -> bool:
    """Keep out of our own bookkeeping, through which whoever has a primitive would have all of its holds."""
    return not awaits.is_ours(kind.__module__) or (
        hasattr(kind, "__aexit__") and Acquisition not in kind.__mro__
    )


def _waiting_in(whole: Acquisition[Any]) -> Request[Any] | None:
    """Return the request that `whole` waits in, or is behind, unless a timeout or an outage may end that."""
    if whole.request.state is not WAITING or whole.request.terms.timeout is not None:
        return None
    obstacle = whole.obstacle()
    if obstacle is None or obstacle.request.state is not WAITING or obstacle.outage() is not None:
        return None
    return obstacle.request


def _having_their_turn(queue: Queue) -> Steps[list[Node]]:
    found: list[Node] = []
    for request in list(queue.waiters):
        yield None
        whole = whole_of(request)
        if (obstacle := whole.obstacle()) is None:
            return []
        if (ahead := whole_of(obstacle.request)) is whole:
            found.append(whole)
        elif ahead.request not in queue.waiters:
            return []
    return found


def _waits_further_out(request: Request[Any]) -> bool:
    if (layer := layer_of(request)) is None or layer.is_fallback or (obstacle := layer.obstacle()) is None:
        return False
    return obstacle.request is not request and whole_of(obstacle.request) is whole_of(request)


def _is_kept_by_its_owner(request: Request[Any]) -> bool:
    if request.lost or request.deadline is not None:
        return False
    if (layer := layer_of(request)) is not None and layer.is_fallback:
        return False  # It has the fallback's key in place of this one.
    return not any(observer.is_detached for observer in observers_of(request))


def _is_ending(node: Node, ending: set[Node]) -> bool:
    """Say whether `node` is among them, or is a waiter whose caller is, or whose caller is unknown."""
    if node in ending:
        return True
    if not isinstance(node, Acquisition):
        return False
    caller = None if node.observer is None else node.observer.caller
    return caller is None or caller in ending


def _room(request: Request[Any]) -> float:
    """Return how much weight may stay held for `request` to go in. Live limits may yet make any room."""
    limits = request.terms.limits
    if limits.slots is None or limits.answered_at is not None:
        return math.inf
    return max(0, limits.slots - request.terms.weight)


def _rooms(key: Key, ending: set[Node], *, is_blocked: bool) -> Steps[dict[Node, float]]:
    """Return the key's waiters, each with the weight that may stay held for it to go in, least first."""
    rooms: dict[Request[Any], float] = {}
    for order in key.orders.values() if is_blocked else ():
        least = math.inf  # Nobody overtakes, so a waiter is stuck whenever one ahead of it is.
        for request in order:
            yield None
            if (room := _room(request)) < least:
                whole = whole_of(request)
                if _waiting_in(whole) is request and not _is_ending(whole, ending):
                    least = room
            rooms[request] = min(room, least)
    by_waiter: dict[Node, float] = {}
    for request in sorted(key.waiters, key=lambda request: rooms.get(request, math.inf)):
        yield None
        by_waiter[key.waiters[request]] = rooms.get(request, math.inf)
    return by_waiter
