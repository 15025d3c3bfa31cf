"""Finding tasks, or threads, of one loop that wait for one another's keys in a circle.

Only a caller that waits while it is inside a block can be part of a circle, so no other wait is recorded.
Each is looked at once, after a second. Waits that fall due together share one search of the wait-for graph,
which visits each key once and so takes time linear in the waits.
"""

import asyncio
import itertools
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from keyedlock._api.errors import Subject
from keyedlock._api.events import logger
from keyedlock._api.protocols import Ticket
from keyedlock._kernel.blocks import Owner, ThreadBlocks
from keyedlock._kernel.local_queue import LocalQueue
from keyedlock._loop.timers import Alarm

_SEARCH_AFTER = 1.0
_SEARCH_INTERVAL = 0.1
_WAITS_PER_TURN = 2000
_TURNS_TO_CLOSE = 16  # Two for each generator in a chain.
_NOT_THE_USERS = ("keyedlock", "asyncio", "contextlib", "threading")

_numbers = itertools.count()


async def still_deadlocked(is_deadlocked: Callable[[], object]) -> bool:
    """Say whether what looks like a deadlock is still there a few loop turns later.

    After a `break`, a task seems to be inside a dropped async generator's block until the loop closes it.
    """
    for _ in range(_TURNS_TO_CLOSE):
        if not is_deadlocked():
            return False
        await asyncio.sleep(0)
    return bool(is_deadlocked())


class Position(NamedTuple):
    """Where a wait stands: the primitive, the key's queue, and the waiter in it."""

    subject: Subject
    queue: LocalQueue[Any]
    waiter: Ticket


class NestedWait:
    """A wait of a caller that holds something.

    Attributes:
        locate: Returns where it stands now, or `None` if it no longer waits for a key.
        fail: Ends it with `Deadlock` and the given text. It is `None` if a circle is only to be logged.
    """

    __slots__ = ("_detector", "fail", "locate", "number", "owner")

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        owner: Owner,
        locate: Callable[[], Position | None],
        fail: Callable[[str], None] | None,
    ) -> None:
        self.owner = owner
        self.locate = locate
        self.fail = fail
        self.number = next(_numbers)
        self._detector = _detectors.get(id(loop)) or _detectors.setdefault(id(loop), _Detector(loop))
        self._detector.add(self)

    def end(self) -> None:
        self._detector.remove(self)


class _Detector:
    """The nested waits of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._by_owner: dict[Owner, NestedWait] = {}
        self._unsearched: OrderedDict[NestedWait, float] = OrderedDict()  # Each with when it is due.
        self._alarm = Alarm(loop, self._search)

    def add(self, wait: NestedWait) -> None:
        self._by_owner[wait.owner] = wait
        self._unsearched[wait] = due_at = self._loop.time() + _SEARCH_AFTER
        self._alarm.ring_by(due_at)

    def remove(self, wait: NestedWait) -> None:
        self._unsearched.pop(wait, None)
        if self._by_owner.get(wait.owner) is wait:
            del self._by_owner[wait.owner]

    def _search(self) -> None:
        now, unsearched = self._loop.time(), self._unsearched
        due = {
            wait for wait, due_at in itertools.islice(unsearched.items(), _WAITS_PER_TURN) if due_at <= now
        }
        for wait in due:
            del unsearched[wait]
        if (next_due := next(iter(unsearched.values()), None)) is not None:
            self._alarm.ring_by(now if next_due <= now else max(next_due, now + _SEARCH_INTERVAL))
        graph = _WaitForGraph(due, self._by_owner)
        # A circle that a later wait has closed is reported when that one is due.
        circles = [circle for circle in graph.circles() if circle[-1] in due]
        for circle, lines in [(circle, "".join(map(graph.describe, circle))) for circle in circles]:
            text = f"tasks wait for one another in a circle:{lines}"
            if willing := [wait.fail for wait in circle if wait.fail is not None]:
                willing[-1](text)
            else:
                logger.warning("Deadlock: %s", text)


# By the id of the loop. The values are weak, so that a loop that was abandoned leaves nothing here.
_detectors: WeakValueDictionary[int, _Detector] = WeakValueDictionary()


class _Key:
    """A key in the graph.

    Attributes:
        holders: The weight that each waiting holder has. Holders that do not wait are left out.
        waits: Those that wait for the key.
    """

    __slots__ = ("holders", "queue", "waits")

    def __init__(self, queue: LocalQueue[Any], waits_by_owner: dict[Owner, NestedWait]) -> None:
        self.queue = queue
        self.waits: list[NestedWait] = []
        self.holders: dict[NestedWait, int] = {}
        for holder, block in queue.holders.items():
            if block is not None and (wait := waits_by_owner.get(block.owner)) is not None:
                self.holders[wait] = self.holders.get(wait, 0) + holder.terms.weight


class _WaitForGraph:
    """Some waits, the keys that they wait for, the waits of those keys' holders, and so on."""

    def __init__(self, roots: Iterable[NestedWait], waits_by_owner: dict[Owner, NestedWait]) -> None:
        self._positions: dict[NestedWait, Position] = {}
        self._keys: dict[LocalQueue[Any], _Key] = {}
        self._held_by: dict[NestedWait, list[_Key]] = {}
        pending = list(roots)
        while pending:
            wait = pending.pop()
            if wait in self._positions or (position := wait.locate()) is None:
                continue
            self._positions[wait] = position
            if (key := self._keys.get(position.queue)) is None:
                key = self._keys[position.queue] = _Key(position.queue, waits_by_owner)
                for holder in key.holders:
                    self._held_by.setdefault(holder, []).append(key)
                    pending.append(holder)
            key.waits.append(wait)

    def circles(self) -> Iterator[list[NestedWait]]:
        """Yield each circle of waits that can never end, oldest first."""
        suspects = self._without_bystanders(self._stuck())
        while suspects:
            first = next(iter(suspects))
            waits_for = self._reach(first, suspects, lambda w: [self._key_of(w)], lambda key: key.holders)
            circle = self._reach(first, waits_for, self._held_by.__getitem__, lambda key: key.waits)
            suspects -= {first, *circle}
            if circle:
                yield sorted(circle, key=lambda wait: wait.number)

    def describe(self, wait: NestedWait) -> str:
        subject, _, waiter = self._positions[wait]
        holders = " and ".join(_name(other.owner) for other in self._key_of(wait).holders)
        frames = (
            f
            for f in _frames(wait.owner)
            if f.f_globals.get("__name__", "").split(".")[0] not in _NOT_THE_USERS
        )
        place = next((f" at {frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames), "")
        key = subject.about(waiter.key)
        return f"\n  {_name(wait.owner)} waits{place} for {key}, which is held by {holders}"

    def _key_of(self, wait: NestedWait) -> _Key:
        return self._keys[self._positions[wait].queue]

    def _stuck(self) -> set[NestedWait]:
        """Return the waiting holders that get no room even if all that can end do end."""
        stuck = self._held_by.keys() & self._positions.keys()
        taken = {key: sum(n for w, n in key.holders.items() if w in stuck) for key in self._keys.values()}
        waits = {key: self._by_tolerance(key, stuck) for key in taken}
        pending = list(taken)
        while pending:
            key = pending.pop()
            while waits[key] and waits[key][-1][0] >= taken[key]:
                freed = waits[key].pop()[1]
                stuck.remove(freed)
                for held in self._held_by[freed]:
                    taken[held] -= held.holders[freed]
                    pending.append(held)
        return stuck

    def _by_tolerance(self, key: _Key, among: set[NestedWait]) -> list[tuple[float, NestedWait]]:
        """Return the key's waits, each with how much weight may stay held for it to go in, least first."""
        waiters = {wait: self._positions[wait].waiter for wait in key.waits if wait in among}
        heaviest: dict[Ticket, int] = {}
        if waiters and key.holders:
            # Nobody overtakes, so a waiter needs as much room as the heaviest one ahead of it.
            in_order = sorted(key.queue.waiters, key=lambda waiter: waiter.terms.priority)
            weights = itertools.accumulate((waiter.terms.weight for waiter in in_order), max)
            heaviest = dict(zip(in_order, weights, strict=True))
        tolerances = [
            (max(0, (waiter.terms.limits.slots or float("inf")) - heaviest.get(waiter, 0)), wait)
            for wait, waiter in waiters.items()
        ]
        return sorted(tolerances, key=lambda pair: pair[0])

    def _without_bystanders(self, stuck: set[NestedWait]) -> set[NestedWait]:
        """Remove the waits that are only behind a circle, as no stuck wait needs what they hold."""
        wanted = Counter(map(self._key_of, stuck))
        needed = {wait: sum(key in wanted for key in self._held_by[wait]) for wait in stuck}
        pending = [wait for wait, count in needed.items() if not count]
        while pending:
            stuck.remove(wait := pending.pop())
            wanted[key := self._key_of(wait)] -= 1
            for holder in () if wanted[key] else key.holders.keys() & needed.keys():
                needed[holder] -= 1
                if not needed[holder]:
                    pending.append(holder)
        return stuck

    @staticmethod
    def _reach(
        first: NestedWait,
        among: set[NestedWait],
        keys_of: Callable[[NestedWait], Iterable[_Key]],
        waits_of: Callable[[_Key], Iterable[NestedWait]],
    ) -> set[NestedWait]:
        """Return the waits that one or more steps lead to."""
        found: set[NestedWait] = set()
        seen: set[_Key] = set()
        pending = [first]
        while pending:
            for key in set(keys_of(pending.pop())) - seen:
                seen.add(key)
                new = [wait for wait in waits_of(key) if wait in among and wait not in found]
                found.update(new)
                pending += new
        return found


def _name(owner: Owner) -> str:
    if isinstance(owner, ThreadBlocks):
        names = (repr(thread.name) for thread in threading.enumerate() if thread.ident == owner.thread_id)
        return f"thread {next(names, owner.thread_id)}"
    return "a callback" if owner is None else f"task {owner.get_name()!r}"


def _frames(owner: Owner) -> Iterator[FrameType]:
    """Yield the frames that a task or a thread is waiting in, innermost first."""
    if isinstance(owner, ThreadBlocks):
        frame = sys._current_frames().get(owner.thread_id)
        while frame is not None:
            yield frame
            frame = frame.f_back
    elif owner is not None:
        frames: list[FrameType] = []
        awaited: Any = owner.get_coro()
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append(frame)
            awaited = awaited.cr_await
        yield from reversed(frames)
