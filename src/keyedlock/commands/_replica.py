"""Serving a queue on one event loop: taking as many commands as there are free workers, and stopping."""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Hashable, Mapping

from keyedlock._api.errors import LOOP_ENDED, BackendError, BackendUnavailable, Closed, KeyedLockError
from keyedlock._api.events import logger
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.waits import whereabouts
from keyedlock._loop.timers import Alarm
from keyedlock.commands._command import Registration
from keyedlock.commands._context import QueueContext
from keyedlock.commands._run import Run, live_run
from keyedlock.commands._store import UNFINISHED, Delivery
from keyedlock.commands._workers import Quarantine, WorkerCounter, WorkerSlot

# The store's hints go to the replicas that still take work, so one that drains polls.
_DRAIN_POLL_SECONDS = 0.5

_RETRY_DELAY = 0.5
# How long a stopping replica waits for a `take` that is in flight, so that it can requeue those commands.
_LAST_TAKE_TIMEOUT = 1.0


class Drain:
    """Runs the commands that a stopping replica's handlers await, and those ahead of them on their keys.

    It does not `take` them, so other replicas are offered them too. The lock and `begin` decide, as always.

    Attributes:
        task: Runs for as long as a handler waits.
    """

    def __init__(self, replica: "Replica") -> None:
        self.task: asyncio.Task[None] | None = None
        self._replica = replica
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._alarm = Alarm(self._loop, self._wake.set)
        self._is_closed = False
        self._keys: dict[str, str | None] = {}  # By id, so that many waits on one key cost one read.
        self._declined_until: dict[Delivery, float] = {}
        self._missing_types: set[str] = set()

    def wake(self) -> None:
        """Look again, as a handler has begun to wait or a worker is free."""
        self._wake.set()
        if not self._is_closed and (self.task is None or self.task.done()) and self._awaited():
            self.task = asyncio.Task(self._work(), name="keyedlock-drain", context=contextvars.Context())
            self.task.add_done_callback(self._replica.note_end)

    def put_off(self, delivery: Delivery) -> None:
        """Do not try a command again at once. It could not begin, as when another replica is running it."""
        self._declined_until[delivery] = self._loop.time() + _DRAIN_POLL_SECONDS

    def close(self) -> None:
        self._is_closed = True
        if self.task is not None:
            self.task.cancel()

    def _awaited(self) -> list[str]:
        return [command_id for run in self._replica.runs.values() for command_id in run.slot.awaited]

    async def _work(self) -> None:
        try:
            while awaited := self._awaited():
                self._wake.clear()
                with contextlib.suppress(KeyedLockError):  # The handlers' own reads report an outage.
                    await self._start_due(awaited)
                self._alarm.ring_by(self._loop.time() + _DRAIN_POLL_SECONDS)
                await self._wake.wait()
        finally:
            self._alarm.cancel()

    async def _start_due(self, awaited: list[str]) -> None:
        store, seen_keys = self._replica.context.store, set[str | None]()
        for command_id in awaited:
            if self._replica.workers.available <= 0:
                return
            if self._keys.get(command_id) in seen_keys or self._is_here(command_id):
                continue
            found = await store.details(command_id)
            if found is not None and found.state in UNFINISHED and found.key is not None:
                self._keys[command_id] = found.key
                seen_keys.add(found.key)
            if found is not None and found.behind is not None:
                found = await store.details(found.behind)
            if found is not None and found.state in UNFINISHED:
                self._start_if_due(Delivery(found.type, found.id, found.key), found.due_in)

    def _start_if_due(self, delivery: Delivery, due_in: float | None) -> None:
        now = self._loop.time()
        due = max(now + (due_in or 0), self._declined_until.get(delivery, now))
        if delivery.type not in self._replica.registrations:
            self._warn_of_missing_type(delivery)
        elif due > now:
            self._alarm.ring_by(due)
        elif self._replica.workers.available > 0 and not self._is_here(delivery.id):
            self._replica.start_awaited(delivery)

    def _is_here(self, command_id: str) -> bool:
        return any(run.delivery.id == command_id for run in self._replica.runs.values())

    def _warn_of_missing_type(self, delivery: Delivery) -> None:
        if delivery.type not in self._missing_types:
            self._missing_types.add(delivery.type)
            logger.warning(
                "%s: aclose waits for another replica to run it, as this one has no handler for %r.",
                self._replica.context.settings.about(delivery.id),
                delivery.type,
            )


class Replica:
    """One call of `serve`. It starts at once, and sets `finished` once it has stopped and no run is left."""

    def __init__(
        self, context: QueueContext, registrations: Mapping[str, Registration], concurrency: int
    ) -> None:
        self.runs: dict[asyncio.Task[None], Run] = {}
        self.finished = asyncio.Event()
        self.is_stopping = False
        self.error: BaseException | None = None
        self.context = context
        self.registrations = registrations
        self._loop = asyncio.get_running_loop()
        self._contextvars = contextvars.copy_context()
        self._wake = asyncio.Event()
        self.workers = WorkerCounter(concurrency, self._on_worker_free)
        self._drain = Drain(self)
        self._quarantine = Quarantine()
        self._quarantine_alarm = Alarm(self._loop, self._wake.set)
        self._may_have_work = True
        self._has_reached_store = self._is_failing = False
        self._alarm = Alarm(self._loop, lambda: self.on_ready(None, 0))
        self._by_lock_key: dict[Hashable, list[Run]] = {}
        self._last_damage: list[str] = []
        self._dispatcher = asyncio.Task(self._dispatch(), name="keyedlock-commands")
        self._dispatcher.add_done_callback(self._on_dispatcher_done)

    def stop(self) -> None:
        """Let the running commands end, and start no more but those that they wait for."""
        if not self.is_stopping:
            self.is_stopping = True
            self._wake.set()
            deadline = self._loop.call_later(_LAST_TAKE_TIMEOUT, self._dispatcher.cancel)
            self._dispatcher.add_done_callback(lambda _: deadline.cancel())
            for run in self.runs.values():
                run.is_shutting_down = True
            self._requeue_suspects()
            self._drain.wake()

    def interrupt(self) -> int:
        """Stop, and cancel the running handlers. Return how many there were."""
        self._drain.close()
        self.stop()
        return sum(run.stop() for run in self.runs.values())

    def on_ready(self, command_type: str | None, delay: float) -> None:
        if self.is_stopping or (command_type is not None and command_type not in self.registrations):
            return
        if delay <= 0:
            self._may_have_work = True
            self._wake.set()
        else:
            self._alarm.ring_by(self._loop.time() + delay)

    def on_ended(self, command_id: str | None) -> None:
        """Do nothing: each run watches its own command."""

    def _on_worker_free(self) -> None:
        self._wake.set()
        if self.is_stopping:
            self._drain.wake()

    async def _dispatch(self) -> None:
        unwatch = self.context.store.watch(self)
        try:
            while not self.is_stopping:
                self._start_suspects()
                if self._may_have_work and self.workers.available > 0:
                    self._may_have_work = False
                    await self._take()
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            unwatch()

    def _start_suspects(self) -> None:
        while self.workers.available > 0 and (when := self._quarantine.next_at()) < math.inf:
            if when > (now := self._loop.time()):
                self._quarantine_alarm.ring_by(when)
                return
            slot = WorkerSlot(self.workers)
            self._start(self._quarantine.admit(slot, now), slot, may_be_suspect=True)

    def _requeue_suspects(self) -> None:
        while self._quarantine.waiting:
            self._start(self._quarantine.waiting.popitem()[0], WorkerSlot(self.workers))

    def start_awaited(self, delivery: Delivery) -> None:
        self._start(delivery, WorkerSlot(self.workers), may_be_suspect=True, is_awaited=True)

    def _start(
        self, delivery: Delivery, slot: WorkerSlot, *, may_be_suspect: bool = False, is_awaited: bool = False
    ) -> None:
        registration = self.registrations[delivery.type]
        run = Run(
            self.context, delivery, registration, slot, may_be_suspect=may_be_suspect, is_awaited=is_awaited
        )
        run.is_shutting_down = self.is_stopping
        # An earlier run here may have lost its hold, and still be in its handler or writing its result. The
        # lock is free in that case, so it would not keep the two runs apart.
        same_lock = self._by_lock_key.setdefault(run.lock_key, [])
        if any(each.is_under_way for each in same_lock):
            run.decline()
        same_lock.append(run)
        task = asyncio.Task(run.work(), name="keyedlock-command-worker", context=self._contextvars.copy())
        self.runs[task] = run
        task.add_done_callback(self._on_run_done)

    async def _take(self) -> None:
        settings, available = self.context.settings, self.workers.available
        # Reserve the workers, or handlers that finish waiting could take them during the request.
        self.workers.acquire(available)
        try:
            taken = await self.context.store.take(self.registrations, available)
        except KeyedLockError as error:
            # If the store refuses the first request, the set-up is wrong. A later refusal may be transient.
            is_later_refusal = isinstance(error, BackendError) and self._has_reached_store
            if not (is_later_refusal or isinstance(error, BackendUnavailable)):
                raise settings.relabel(error, None) from error.__cause__
            if not self._is_failing:
                self._is_failing = True
                settings.report(settings.relabel(error, None))
            self._may_have_work = False
            self.on_ready(None, _RETRY_DELAY)
            return
        else:
            for delivery in taken.deliveries:
                if delivery not in self._quarantine.waiting:
                    self._start(delivery, WorkerSlot(self.workers))
        finally:
            self.workers.release(available)
        self._has_reached_store, self._is_failing = True, False
        if taken.more_in is not None:
            self.on_ready(None, taken.more_in)
        # Every `take` finds the same damage again if the store cannot remove it, so report only what is new.
        reported, self._last_damage = self._last_damage, taken.damage
        for text in taken.damage:
            if text not in reported:
                settings.report(settings.error(BackendError, None, text))

    def _on_run_done(self, task: asyncio.Task[None]) -> None:
        run = self.runs.pop(task)
        self._by_lock_key[run.lock_key].remove(run)
        if not self._by_lock_key[run.lock_key]:
            del self._by_lock_key[run.lock_key]
        self._quarantine.remove(run.slot)
        if run.is_awaited and run.handler is None:
            self._drain.put_off(run.delivery)
        run.slot.close()
        if run.suspect is not None:
            self._quarantine.waiting[run.delivery] = run.suspect
            if self.is_stopping:
                self._requeue_suspects()
        elif run.delivery.key is not None and run.handler is not None:
            self.on_ready(None, 0)  # Look for the key's next command now, ahead of the store's hint.
        self.note_end(task)

    def _on_dispatcher_done(self, task: asyncio.Task[None]) -> None:
        self._alarm.cancel()
        self._quarantine_alarm.cancel()
        self.stop()
        self.note_end(task)

    def note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.error = self.error or error
            self.stop()
        if self._dispatcher.done() and not self.runs:
            self._drain.close()
            if self._drain.task is None or self._drain.task.done():
                self.finished.set()


class QueueState:
    """One queue on one event loop: its replicas, and how far `aclose` has got."""

    def __init__(self, context: QueueContext, loop: asyncio.AbstractEventLoop) -> None:
        self.context = context
        self.loop = loop
        # More than one only while a `serve` that was cancelled winds down.
        self.replicas: list[Replica] = []
        self.is_closing = self.is_closed = False

    def callers_run(self) -> Run | None:
        """Return what `live_run` does, but only if that run is one of this queue's."""
        run = live_run()
        return run if run is not None and run.context is self.context else None

    async def wait_for(self, replica: Replica) -> None:
        """Wait until a replica that is stopping has finished, and warn if none of its runs ends for long."""

        def describe() -> str:
            tasks = [run.handler if run.handler and not run.handler.done() else task for task, run in runs]
            return f"the work of {self.context.settings.label} to end. It is held up by {whereabouts(tasks)}"

        runs = replica.runs.items()
        stalls = detector_of(self.loop).stalls
        await stalls.wait(replica.finished.wait(), self.context.log, describe, runs.__len__)

    def close(self) -> None:
        self.is_closing = self.is_closed = True
        self.context.completions.on_ended(None)

    def end(self) -> None:
        """Stop everything, now that another loop or backend takes over."""
        if not self.loop.is_closed():
            for replica in self.replicas:
                replica.error = replica.error or self.context.settings.error(Closed, None, LOOP_ENDED)
                replica.interrupt()
            self.close()
