"""One queue's commands, in this process."""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from sortedcontainers import SortedDict, SortedList

from keyedlock._loop.per_loop import PerLoop
from keyedlock.commands._store import (
    CRASHED,
    UNFINISHED,
    Admission,
    CommandRecord,
    Delivery,
    Details,
    Pause,
    Readmission,
    Search,
    State,
    Suspect,
    Taken,
    Turn,
    Watcher,
    encode_failure,
)

# A loop may fire a timer slightly early.
_TIMER_SLACK = 1e-6
_PAGE = 1000


@dataclass(slots=True)
class _Command:
    delivery: Delivery
    params: str | None
    retention: float
    state: State = "queued"
    outcome: str | None = None
    serial: int = 0  # Its place in the order, which a replacement inherits.
    enqueued_at: float = 0
    not_before: float = 0
    attempt: int = 0
    crashes: int = 0
    failures: int = 0
    token: int = 0
    in_turn: bool = False
    handle: str | None = None
    due_entry: tuple[float, int, str] | None = None

    @property
    def position(self) -> tuple[int, str]:
        return self.serial, self.delivery.id


@dataclass(slots=True)
class _KeyQueue:
    """A key's unfinished commands, by serial. `by_type` lets `replace` find its own without a scan."""

    commands: OrderedDict[int, _Command] = field(default_factory=OrderedDict)
    by_type: dict[str, dict[str, _Command]] = field(default_factory=dict)

    @property
    def head(self) -> _Command:
        return next(iter(self.commands.values()))


class MemoryCommandStore:
    """See `CommandStore`. Only `find` suspends, and the commands carry over to the next event loop."""

    def __init__(self) -> None:
        self.loops = PerLoop("CommandQueue", self._move_to)
        self._commands: dict[str, _Command] = {}
        self._by_position: SortedDict[tuple[int, str], _Command] = SortedDict()
        self._backlog = 0
        self._key_queues: dict[str, _KeyQueue] = {}
        self._due: dict[str, SortedList[tuple[float, int, str]]] = {}
        self._expiries: list[tuple[float, tuple[int, str]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[Watcher, None] = {}
        self._serials = itertools.count(1)
        self.anchor: set[MemoryCommandStore] = set()  # Holds `self` while there are commands. See `ByName`.
        self._loop: asyncio.AbstractEventLoop

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        self._watchers[watcher] = None
        return lambda: self._watchers.pop(watcher, None)

    async def add(
        self,
        command: Delivery,
        params: str,
        retention: float,
        max_pending: int | None,
        *,
        delay: float = 0,
        replace: bool = False,
        max_delay: float | None = None,
    ) -> Admission:
        if command.id in self._commands:
            return "duplicate"
        key_queue = self._key_queues.get(command.key or "") if replace else None
        same_type = key_queue.by_type.get(command.type, {}).values() if key_queue else ()
        replaced = [each for each in same_type if not each.attempt]
        if max_pending is not None and self._backlog - len(replaced) >= max_pending:
            return "full"
        # First, so that the key's queue never closes up over the place that the new command takes.
        self._enqueue(
            _Command(command, params, retention), delay, max_delay, replaced[0] if replaced else None
        )
        for each in replaced:
            each.params = None
            self._end(each, "cancelled")
        return "accepted"

    async def add_again(self, command_id: str, max_pending: int | None) -> Readmission | None:
        found = self._commands.get(command_id)
        if found is None:
            return None
        if found.state not in ("failed", "cancelled"):
            return "needless"
        if found.params is None:
            return "stripped"
        if max_pending is not None and self._backlog >= max_pending:
            return "full"
        del self._by_position[found.position]
        self._enqueue(
            _Command(found.delivery, found.params, found.retention, attempt=found.attempt, token=found.token)
        )
        return "accepted"

    async def read(self, command_id: str) -> CommandRecord | None:
        found = self._commands.get(command_id)
        return None if found is None else CommandRecord(found.state, found.outcome, found.delivery.key)

    async def details(self, command_id: str) -> Details | None:
        found = self._commands.get(command_id)
        return None if found is None else self._details_of(found)

    async def find(self, search: Search) -> AsyncIterator[Details]:
        after, end = (0, ""), (next(self._serials), "")
        while page := list(itertools.islice(self._by_position.irange(after, end, (False, False)), _PAGE)):
            for after in page:
                found = self._by_position.get(after)
                if found is not None and search.matches(details := self._details_of(found)):
                    yield details
            await asyncio.sleep(0)

    async def cancel(self, command_id: str) -> State | None:
        found = self._commands.get(command_id)
        if found is not None and found.state in UNFINISHED:
            self._end(found, "cancelled")
        return None if found is None else found.state

    async def take(self, types: Collection[str], limit: int) -> Taken:
        now = self._loop.time()
        deliveries: list[Delivery] = []
        while heads := [self._due[each][0] for each in types if each in self._due]:
            due, _, command_id = min(heads)
            if due > now + _TIMER_SLACK or len(deliveries) == limit:
                return Taken(deliveries, max(0, due - now), [])
            found = self._commands[command_id]
            self._unschedule(found)
            deliveries.append(found.delivery)
        return Taken(deliveries, None, [])

    async def begin(
        self,
        command: Delivery,
        token: int,
        max_attempts: int,
        retention: float,
        *,
        may_be_suspect: bool = True,
    ) -> Turn | CommandRecord | Suspect | None:
        found = self._runnable(command)
        if found is None or token <= found.token:
            return None
        if found.not_before > self._loop.time() + _TIMER_SLACK:
            self._schedule(found)  # A duplicate came early, and may have been its only delivery.
            return None
        follows_crash = found.in_turn
        crashes = found.crashes + follows_crash
        if follows_crash and crashes >= max_attempts:
            failure = encode_failure(CRASHED, f"its runner died or lost its hold {crashes} time(s)")
            self._end(found, "failed", failure)
            return CommandRecord("failed", failure)
        if crashes and not may_be_suspect:
            return Suspect(crashes + 1 >= max_attempts)
        self._unschedule(found)
        found.state, found.token, found.in_turn, found.crashes = "running", token, True, crashes
        found.attempt += found.handle is None
        return Turn(found.params or "", found.attempt, found.handle, follows_crash, found.failures)

    async def finish(self, command: Delivery, token: int, record: CommandRecord) -> None:
        found = self._runnable(command)
        if found is not None and found.in_turn and found.token == token:
            self._end(found, record.state, record.outcome)

    async def pause(self, command: Delivery, token: int, why: Pause, delay: float, note: str | None) -> None:
        found = self._runnable(command)
        if found is None:
            return
        if found.in_turn and found.token == token and why != "lost":
            found.in_turn = False
            if why == "waiting":
                found.handle, found.outcome, found.crashes, found.failures = note, None, 0, 0
                found.not_before = self._loop.time() + delay
            elif why == "retrying":
                found.state = "queued" if found.handle is None else "running"
                found.outcome, found.crashes = note, 0
                found.failures += 1
                found.not_before = self._loop.time() + delay
            elif found.handle is None:
                found.state = "queued"
                found.attempt -= why == "unstarted"
        self._schedule(found, self._loop.time() + delay)

    async def aclose(self) -> None:
        """Do nothing: there is no connection."""

    def _details_of(self, found: _Command) -> Details:
        kind, command_id, key = found.delivery
        failure = None if found.state == "succeeded" else found.outcome
        now, due_in, behind = self._loop.time(), None, None
        if found.state in UNFINISHED:
            if found.not_before > now + _TIMER_SLACK:
                due_in = found.not_before - now
            if key is not None and (head := self._key_queues[key].head) is not found:
                behind = head.delivery.id
        age = now - found.enqueued_at
        return Details(
            command_id, kind, key, found.state, found.attempt, age, failure, found.params, due_in, behind
        )

    def _runnable(self, command: Delivery) -> _Command | None:
        """Return the command, unless it has ended or waits for its key."""
        found = self._commands.get(command.id)
        if found is None or found.delivery != command or found.state not in UNFINISHED:
            return None
        return found if command.key is None or self._key_queues[command.key].head is found else None

    def _enqueue(
        self,
        found: _Command,
        delay: float = 0,
        max_delay: float | None = None,
        replaced: _Command | None = None,
    ) -> None:
        kind, command_id, key = found.delivery
        now = self._loop.time()
        found.serial = next(self._serials) if replaced is None else replaced.serial
        found.enqueued_at = now if replaced is None else replaced.enqueued_at
        found.not_before = now + delay if delay else found.enqueued_at
        if max_delay is not None:
            found.not_before = min(found.not_before, found.enqueued_at + max_delay)
        self._commands[command_id] = self._by_position[found.position] = found
        self._backlog += 1
        self.anchor.add(self)
        if key is None:
            self._schedule(found)
        else:
            key_queue = self._key_queues.get(key) or self._key_queues.setdefault(key, _KeyQueue())
            key_queue.commands[found.serial] = key_queue.by_type.setdefault(kind, {})[command_id] = found
            if key_queue.head is found:
                # Keep the time already waited for a worker, or replacements could keep it last for ever.
                was_due = replaced.due_entry[0] if replaced and replaced.due_entry else now
                self._schedule(found, min(was_due, now))

    def _leave_key_queue(self, found: _Command, key: str) -> None:
        kind, command_id, _ = found.delivery
        key_queue = self._key_queues[key]
        was_head = key_queue.head is found
        del key_queue.by_type[kind][command_id]
        if key_queue.commands.get(found.serial) is found:  # Otherwise it was replaced.
            del key_queue.commands[found.serial]
        if not key_queue.commands:
            del self._key_queues[key]
        elif was_head:
            self._schedule(key_queue.head)

    def _schedule(self, found: _Command, at: float | None = None) -> None:
        if found.due_entry is not None:
            return
        kind, command_id, _ = found.delivery
        now = self._loop.time()
        due = max(now if at is None else at, found.not_before)
        found.due_entry = due, next(self._serials), command_id
        if kind not in self._due:
            self._due[kind] = SortedList()
        self._due[kind].add(found.due_entry)
        for watcher in list(self._watchers):
            watcher.on_ready(kind, max(0, due - now))

    def _unschedule(self, found: _Command) -> None:
        if found.due_entry is not None:
            kind = found.delivery.type
            self._due[kind].remove(found.due_entry)
            found.due_entry = None
            if not self._due[kind]:
                del self._due[kind]

    def _end(self, found: _Command, state: State, outcome: str | None = None) -> None:
        self._unschedule(found)
        found.state, found.outcome, found.handle = state, outcome, None
        if state == "succeeded":
            found.params = None
        self._backlog -= 1
        if found.delivery.key is not None:
            self._leave_key_queue(found, found.delivery.key)
        heapq.heappush(self._expiries, (self._loop.time() + found.retention, found.position))
        if self._expiries[0][1] == found.position:
            self._forget_expired()
        for watcher in list(self._watchers):
            watcher.on_ended(found.delivery.id)

    def _forget_expired(self) -> None:
        while self._expiries and self._expiries[0][0] <= self._loop.time() + _TIMER_SLACK:
            # A command that was queued again has a new serial, so its old expiry finds nothing.
            if (found := self._by_position.pop(heapq.heappop(self._expiries)[1], None)) is not None:
                del self._commands[found.delivery.id]
        if self._timer is not None:
            self._timer.cancel()
        if self._expiries:
            self._timer = self._loop.call_at(self._expiries[0][0], self._forget_expired)
        elif not self._commands:
            self.anchor.clear()

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Deliver again whatever the last loop left unfinished. Loops' clocks need not agree."""
        shift = loop.time() - getattr(self, "_loop", loop).time()
        self._loop = loop
        self._watchers.clear()
        self._due.clear()
        for found in self._by_position.values():
            found.enqueued_at += shift
            found.not_before += shift
            found.due_entry = None
            if self._runnable(found.delivery) is not None:
                self._schedule(found)
        self._expiries = [(moment + shift, position) for moment, position in self._expiries]
        self._forget_expired()
