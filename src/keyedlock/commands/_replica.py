"""Serving a queue on one event loop: taking as many commands as there are free workers, and stopping."""

import asyncio
import contextvars
import math
from collections.abc import Hashable, Mapping

from keyedlock._api.errors import LOOP_ENDED, BackendError, BackendUnavailable, Closed, KeyedLockError
from keyedlock._loop.timers import Alarm
from keyedlock.commands._command import Registration
from keyedlock.commands._context import QueueContext
from keyedlock.commands._run import Run, live_run
from keyedlock.commands._store import Delivery
from keyedlock.commands._workers import Quarantine, Seat, Workers

_RETRY_DELAY = 0.5
# How long a replica that is stopping waits for an answer to `take`, in order to hand those commands back.
_LAST_TAKE = 1.0


class Replica:
    """Starts at once. `finished` is set when it has stopped and every run has ended."""

    def __init__(
        self, place: QueueContext, registrations: Mapping[str, Registration], concurrency: int
    ) -> None:
        self.runs: dict[asyncio.Task[None], Run] = {}
        self.finished = asyncio.Event()
        self.is_stopping = False
        self.error: BaseException | None = None
        self._place = place
        self._registrations = registrations
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._wake = asyncio.Event()
        self._workers = Workers(concurrency, self._wake.set)
        self._quarantine = Quarantine()
        self._probation = Alarm(self._loop, self._wake.set)
        self._may_have_work = True
        self._has_reached_store = self._is_failing = False
        self._alarm = Alarm(self._loop, lambda: self.on_ready(None, 0))
        self._by_lock_key: dict[Hashable, list[Run]] = {}
        self._last_damage: list[str] = []
        self._dispatcher = asyncio.Task(self._dispatch(), name="keyedlock-commands")
        self._dispatcher.add_done_callback(self._on_dispatcher_done)

    def stop(self) -> None:
        """Take no more commands, and let the running ones end."""
        if not self.is_stopping:
            self.is_stopping = True
            self._wake.set()
            deadline = self._loop.call_later(_LAST_TAKE, self._dispatcher.cancel)
            self._dispatcher.add_done_callback(lambda _: deadline.cancel())
            for run in self.runs.values():
                run.is_leaving = True
            self._hand_back_suspects()

    def interrupt(self) -> int:
        """Stop, and cancel the running handlers. Return how many there were."""
        self.stop()
        return sum(run.stop() for run in self.runs.values())

    def on_ready(self, command_type: str | None, delay: float) -> None:
        if self.is_stopping or (command_type is not None and command_type not in self._registrations):
            return
        if delay <= 0:
            self._may_have_work = True
            self._wake.set()
        else:
            self._alarm.ring_by(self._loop.time() + delay)

    def on_ended(self, command_id: str | None) -> None:
        """Do nothing: each run watches its own command."""

    async def _dispatch(self) -> None:
        unwatch = self._place.store.watch(self)
        try:
            while not self.is_stopping:
                self._try_suspects()
                if self._may_have_work and self._workers.room > 0:
                    self._may_have_work = False
                    await self._take()
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            unwatch()

    def _try_suspects(self) -> None:
        while self._workers.room > 0 and (when := self._quarantine.next_at()) < math.inf:
            if when > (now := self._loop.time()):
                self._probation.ring_by(when)
                return
            seat = Seat(self._workers)
            self._start(self._quarantine.admit(seat, now), seat, may_be_suspect=True)

    def _hand_back_suspects(self) -> None:
        while self._quarantine.waiting:
            self._start(self._quarantine.waiting.popitem()[0], Seat(self._workers))

    def _start(self, delivery: Delivery, seat: Seat, *, may_be_suspect: bool = False) -> None:
        run = Run(
            self._place, delivery, self._registrations[delivery.type], seat, may_be_suspect=may_be_suspect
        )
        run.is_leaving = self.is_stopping
        # The lock does not show a run that has lost its hold, and is slow to end or has a result to record.
        rivals = self._by_lock_key.setdefault(run.lock_key, [])
        if any(each.is_under_way for each in rivals):
            run.decline()
        rivals.append(run)
        task = asyncio.Task(run.work(), name="keyedlock-command-worker", context=self._context.copy())
        self.runs[task] = run
        task.add_done_callback(self._on_run_done)

    async def _take(self) -> None:
        settings, room = self._place.settings, self._workers.room
        self._workers.take(room)  # Or a handler could take its worker back meanwhile.
        try:
            taken = await self._place.store.take(self._registrations, room)
        except KeyedLockError as error:
            # A refusal from the start is a mistake in the set-up. A later one may pass.
            is_refusal = isinstance(error, BackendError) and self._has_reached_store
            if not (is_refusal or isinstance(error, BackendUnavailable)):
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
                    self._start(delivery, Seat(self._workers))
        finally:
            self._workers.give_back(room)
        self._has_reached_store, self._is_failing = True, False
        if taken.more_in is not None:
            self.on_ready(None, taken.more_in)
        # Damage that cannot be cleared away is found again by every look.
        reported, self._last_damage = self._last_damage, taken.damage
        for text in taken.damage:
            if text not in reported:
                settings.report(settings.error(BackendError, None, text))

    def _on_run_done(self, task: asyncio.Task[None]) -> None:
        run = self.runs.pop(task)
        self._by_lock_key[run.lock_key].remove(run)
        if not self._by_lock_key[run.lock_key]:
            del self._by_lock_key[run.lock_key]
        self._quarantine.discharge(run.seat)
        run.seat.leave()
        if run.suspect is not None:
            self._quarantine.waiting[run.delivery] = run.suspect
            if self.is_stopping:
                self._hand_back_suspects()
        elif run.delivery.key is not None and run.handler is not None:
            self.on_ready(None, 0)  # The key's next command need not wait for the hint to come round.
        self._note_end(task)

    def _on_dispatcher_done(self, task: asyncio.Task[None]) -> None:
        self._alarm.cancel()
        self._probation.cancel()
        self.stop()
        self._note_end(task)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.error = self.error or error
            self.stop()
        if self._dispatcher.done() and not self.runs:
            self.finished.set()


class QueueState:
    """Knows the queue's replicas, and how far `aclose` has got."""

    def __init__(self, place: QueueContext, loop: asyncio.AbstractEventLoop) -> None:
        self.place = place
        self.loop = loop
        # More than one only while a `serve` that was cancelled winds down.
        self.replicas: list[Replica] = []
        self.is_closing = self.is_closed = False

    def callers_run(self) -> Run | None:
        """Return the unfinished run of this queue's that the calling task belongs to, or was started by."""
        run = live_run()
        return run if run is not None and run.place is self.place else None

    def close(self) -> None:
        self.is_closing = self.is_closed = True
        self.place.endings.on_ended(None)

    def end(self) -> None:
        """Stop everything, now that another loop or backend takes over."""
        if not self.loop.is_closed():
            for replica in self.replicas:
                replica.error = replica.error or self.place.settings.error(Closed, None, LOOP_ENDED)
                replica.interrupt()
            self.close()
