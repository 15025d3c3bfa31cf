"""Ending waits that are certain to last for ever, and warning of those that may.

A wait is watched if it is made inside a block, or once `Standstills` finds that a block awaits it. So is a
`Join`. Each is looked at after a second, and then ever less often, as a holder may begin to await its child
at any time. Waits that fall due together share one search.
"""

import asyncio
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from keyedlock._api.errors import Deadlock
from keyedlock._kernel.blocks import TURNS_TO_CLOSE, ThreadBlocks, Waiting, get_front
from keyedlock._kernel.long_waits import SUSPECT_WAIT, LongWaits, StallWatch, is_for_a_rate
from keyedlock._kernel.request import Acquisition, LoopState
from keyedlock._kernel.slices import END_TURN, Slices, Steps
from keyedlock._kernel.standstills import Standstills
from keyedlock._kernel.wait_graph import Key, Node, WaitForGraph
from keyedlock._kernel.waits import Join, Wait, name_of, names_of, place_of, whole_of
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.timers import Alarm, Deadlines

_AGES = (1.0, 2.0, 4.0, 8.0, 16.0, SUSPECT_WAIT)
_THEN_EVERY = 60.0
_SEARCH_INTERVAL = 0.1
_LINES_SHOWN = 10
_REMEDY = "Take several keys with many(), and await tasks that need a key outside its block"
_REMEDY_FOR_FLIGHTS = "Do not have a flight's function wait for a flight that leads back to it"


class Detector:
    """The watched waits of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._states: WeakSet[LoopState] = WeakSet()
        self._loop = loop
        self._by_owner: dict[Waiting, Wait] = {}
        self._deadlines = Deadlines(loop)
        self._due: dict[Wait | Join, None] = {}
        self._on_due = self._fall_due  # Bound once, or each timer would give the collector one more object.
        self._slices = Slices(loop)
        self._alarm = Alarm(loop, self._begin_search)
        self._next_search = -math.inf  # It is infinite during a search.
        self._log = BurstLog("keyedlock", loop)
        self._long_waits = LongWaits(loop, self._states, self._slices, self._log)
        self.stalls = StallWatch(loop, self._slices)
        self._standstills = Standstills(
            loop, self._states, self._slices, self._long_waits, self._by_owner, self._adopt
        )

    def add(self, here: LoopState) -> None:
        """Take in a primitive that has come to this loop."""
        self._states.add(here)
        here.on_contention = self._standstills.look_at

    def watch(self, acquisition: Acquisition[Any], owner: Waiting) -> Callable[[], None]:
        """Watch a wait of the running code. Return what to call when it is over."""
        whole = whole_of(acquisition.request)  # The graph knows no wrapper, such as a re-entrant hold.
        self._adopt(wait := Wait(whole, owner, self._deadlines.clock(), get_front()))
        return partial(self._forget, wait)

    def watch_join(self, join: Join) -> None:
        self._schedule(join)
        join.add_done_callback(self._forget)

    def unless_timed(self, tasks: Collection[Node], action: Callable[[], None]) -> None:
        """Call `action` in a few turns of the loop, unless a timer may end one of `tasks`."""

        def steps() -> Steps[None]:
            timed = yield from self._graph().timed()
            for _ in range(TURNS_TO_CLOSE):  # A timer that has just fired is no longer to be seen.
                yield END_TURN
            if timed is not None and timed.isdisjoint(tasks):
                action()

        self._slices.run(steps())

    def _graph(self) -> WaitForGraph:
        return WaitForGraph(self._loop, self._states, self._by_owner, self._standstills.unwatched)

    def _adopt(self, wait: Wait) -> None:
        self._by_owner[wait.owner] = wait
        self._schedule(wait)

    def _schedule(self, wait: Wait | Join) -> None:
        wait.timer = self._deadlines.add(wait.began + _next_age(wait.age), self._on_due, wait)

    def _forget(self, wait: Wait | Join) -> None:
        self._deadlines.cancel(wait.timer)
        self._due.pop(wait, None)
        if self._by_owner.get(wait.owner) is wait:
            del self._by_owner[wait.owner]

    def _fall_due(self, wait: Wait | Join) -> None:
        if not self._due:
            self._alarm.ring_by(max(self._deadlines.clock(), self._next_search))
        self._due[wait] = None

    def _begin_search(self) -> None:
        due, self._due, self._next_search = self._due, {}, math.inf
        self._slices.run(self._search(due))

    def _search(self, due: Collection[Wait | Join]) -> Steps[None]:
        try:
            now = self._deadlines.clock()
            for wait in due:
                yield None
                if wait.is_over:
                    self._forget(wait)  # Nobody says when an adopted wait is over.
                else:
                    wait.age = max(now - wait.began, _next_age(wait.age))  # Rounding must not repeat an age.
                    self._schedule(wait)
            graph = self._graph()
            for circle in (yield from graph.circles(due)):
                if graph.waits.keys().isdisjoint(circle):
                    yield from self._break_joins([node for node in circle if isinstance(node, Join)])
                else:
                    yield from self._break(graph, circle)
            yield from self._warn([wait for wait in due if isinstance(wait, Wait)])
        finally:
            self._next_search = self._deadlines.clock() + _SEARCH_INTERVAL
        if self._due:
            self._alarm.ring_by(self._next_search)

    def _warn(self, due: Collection[Wait]) -> Steps[None]:
        waits = []
        for wait in due:
            yield None
            # A task that has outlived the blocks that it inherited keeps nobody waiting.
            if wait.age < SUSPECT_WAIT or wait.is_warned_of or wait.inside is None or wait.is_over:
                continue
            if not is_for_a_rate(wait.acquisition.obstacle()):
                wait.is_warned_of = True
                if not wait.is_reported:
                    waits.append(wait)
        self._long_waits.warn_of(waits)

    def _break(self, graph: WaitForGraph, circle: set[Node]) -> Steps[None]:
        waits: list[Wait] = []
        for node in circle:
            yield None
            if (wait := graph.waits.get(node)) is not None:
                if not wait.age or wait.is_over:
                    return  # The circle is gone, or has a new wait, whose own search will find it.
                waits.append(wait)
        waits.sort(key=lambda wait: wait.number)
        if (last := next((wait for wait in reversed(waits) if _may_fail(wait)), None)) is None:
            if not all(wait.is_reported for wait in waits):
                self._log.warn("deadlocks", "Deadlock: %s", (yield from _describe(graph, circle, waits)))
            for wait in waits:
                wait.is_reported = True
            return
        text = yield from _describe(graph, circle, waits)
        holder = yield from _holder_above(graph, circle, last)
        # Fail all that the holder awaits at once. Under `return_exceptions`, each would need its own search.
        awaited = yield from _below(graph, circle, holder)
        for wait in reversed(waits):
            yield None
            if wait is last or (wait.acquisition in awaited and _may_fail(wait)):
                if wait is not last and isinstance(holder, asyncio.Task) and graph.has_gone_on(holder):
                    return
                request = wait.acquisition.request
                request.refuse(request.loop_state.subject.error(Deadlock, request.key, text))

    def _break_joins(self, joins: list[Join]) -> Steps[None]:
        """Fail them all at once. A crawler has thousands, and each would need its own search."""
        if not joins or any(not join.age or join.is_over for join in joins):
            return  # The circle is gone, or has a new join, whose own search will find it.
        lines = [
            f"{name_of(join.owner)} waits{place_of(join.owner)} "
            f"for the flight of {join.loop_state.subject.about(join.key)}"
            for join in sorted(joins, key=lambda join: join.began)[-_LINES_SHOWN:]
        ]
        text = "\n  ".join(["flights wait for one another in a circle:", *lines, _REMEDY_FOR_FLIGHTS])
        if not any(join.is_reported or join.loop_state.raises_on_deadlock for join in joins):
            self._log.warn("deadlocks", "Deadlock: %s", text)
        for join in joins:
            yield None
            join.is_reported = True
            if join.loop_state.raises_on_deadlock and not join.is_over:
                join.set_exception(join.loop_state.subject.error(Deadlock, join.key, text))


# By the id of the loop. The values are weak, so that a loop that was abandoned leaves nothing here.
_detectors: WeakValueDictionary[int, Detector] = WeakValueDictionary()


def detector_of(loop: asyncio.AbstractEventLoop) -> Detector:
    return _detectors.get(id(loop)) or _detectors.setdefault(id(loop), Detector(loop))


def _next_age(age: float) -> float:
    for later in _AGES:
        if later > age:
            return later
    return age + _THEN_EVERY


def _may_fail(wait: Wait) -> bool:
    return wait.acquisition.request.loop_state.raises_on_deadlock


def _holder_above(graph: WaitForGraph, circle: set[Node], wait: Wait) -> Steps[Node]:
    """Return the nearest task or thread of the circle that holds a key and needs `wait` to end."""
    found: list[Node] = [wait.acquisition]
    seen = set(found)
    for node in found:
        for other in graph.needed_by(node):
            yield None
            if other in circle and other not in seen:
                if not isinstance(other, Key):
                    seen.add(other)
                    found.append(other)
                elif not isinstance(node, Acquisition):
                    return node
    return wait.acquisition


def _below(graph: WaitForGraph, circle: set[Node], holder: Node) -> Steps[set[Node]]:
    """Return what the holder awaits, itself or through others, up to the waits for keys."""
    found = [holder]
    seen = set(found)
    for node in found:
        for other in () if isinstance(node, Acquisition) else graph.needs(node):
            yield None
            if other in circle and other not in seen:
                seen.add(other)
                found.append(other)
    return seen


def _describe(graph: WaitForGraph, circle: set[Node], waits: list[Wait]) -> Steps[str]:
    lines: list[str] = []
    parents: dict[Node, None] = {}
    for wait in waits[-_LINES_SHOWN:]:
        yield None
        if (obstacle := wait.acquisition.obstacle()) is None:
            continue
        request = obstacle.request
        line = f"{name_of(wait.owner)} waits{place_of(wait.owner)} for "
        line += request.loop_state.subject.about(request.key)
        held_by = [holder for holder in graph.holders_before(request) if holder in circle]
        owners = [holder for holder in held_by if isinstance(holder, asyncio.Task | ThreadBlocks)]
        lines.append(f"{line}, which is held by {names_of(owners)}" if owners else line)
        parents.update(dict.fromkeys(owners[:_LINES_SHOWN]))
    if len(waits) > _LINES_SHOWN:
        lines.append(f"and {len(waits) - _LINES_SHOWN} more wait for keys")
    for parent in list(parents)[:_LINES_SHOWN]:
        if isinstance(parent, asyncio.Task) and graph.waits.keys().isdisjoint(graph.needs(parent)):
            below = yield from _below(graph, circle, parent)
            children = [wait.owner for wait in waits if wait.acquisition in below]
            lines.append(f"{name_of(parent)} waits{place_of(parent)} for {names_of(children)}")
    return "\n  ".join(["tasks wait for one another in a circle:", *lines, _REMEDY])
