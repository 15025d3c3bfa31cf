"""Waiting for a command to end: lending out a handler's worker, and warning of a wait that lasts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from keyedlock._api.errors import Closed, Deadlock, KeyedLockError, show_key
from keyedlock._kernel.blocks import caller
from keyedlock._kernel.long_waits import LONG_WAIT, SUSPECT_WAIT, has_waited_long
from keyedlock._kernel.request import enclosing_requests
from keyedlock.commands import _codec
from keyedlock.commands._replica import QueueState
from keyedlock.commands._run import Run, live_run
from keyedlock.commands._store import UNFINISHED, CommandRecord, Details
from keyedlock.commands._workers import WorkerSlot


class ResultWait:
    """One call of `result`. It reads the command's record at each hint that the command may have ended."""

    def __init__(self, queue_state: QueueState, command_id: str, timeout: float | None) -> None:
        self._queue_state = queue_state
        self._context = queue_state.context
        self._command_id = command_id
        self._timeout = timeout
        self._hint = asyncio.Event()
        self._lent_slot: WorkerSlot | None = None
        self._warning_timer: asyncio.TimerHandle | None = None
        self._opening = ""  # Of the warning, once that is due.
        self._was_put_off = False

    async def last_record(self, read: Callable[[], Awaitable[CommandRecord]]) -> CommandRecord | None:
        """Wait until the command ends or the time is up, and return its record as it was last read."""
        state, run, record = self._queue_state, live_run(), None
        if run is not None and run.context.identity != self._context.identity:
            run = None
        try:
            async with asyncio.timeout(self._timeout):
                with self._context.completions.watching(self._command_id, self._hint.set):
                    while True:
                        was_closed = state.is_closed or (run is not None and run.is_forced_to_stop)
                        self._hint.clear()
                        if (record := await read()).state not in UNFINISHED:
                            break
                        if was_closed:
                            text = "the queue was closed before it ended"
                            raise self._context.settings.error(Closed, self._command_id, text)
                        if run is None:
                            await self._warn_if_due()
                        elif self._lent_slot is None:
                            self._begin_in_handler(run, record)
                        await self._hint.wait()
                # A caller that holds a lock does not wait for a free worker, since the handlers that have
                # the workers may be waiting for that lock.
                if self._lent_slot is not None and not any(enclosing_requests(own=True)):
                    await self._lent_slot.wait_for_free_worker()
        except TimeoutError:
            pass
        finally:
            if self._warning_timer is not None:
                self._warning_timer.cancel()
            if self._lent_slot is not None:
                self._lent_slot.end_wait(self._command_id)
        return record

    def _begin_in_handler(self, run: Run, record: CommandRecord) -> None:
        settings, command_id, own = self._context.settings, self._command_id, run.delivery
        key = None if record.key is None else show_key(_codec.key_of(record.key))
        if key and record.key == own.key and command_id != own.id and live_run() is run:
            text = f"it is behind the caller, {own.id!r}, on the key {key}, so it cannot start"
            raise settings.error(Deadlock, command_id, text)
        self._lent_slot = run.slot
        run.slot.begin_wait(command_id)
        if self._timeout is None:  # A longer circle may span replicas, so it cannot be proven here.
            text = f"it has waited {SUSPECT_WAIT:g} seconds for command {command_id!r}"
            text += f", which has the key {key}" if key else ""
            message = "%s: %s. If that command needs this one to end first, this is a deadlock."
            args = "long waits inside a handler", message, settings.about(own.id), text
            self._warning_timer = self._queue_state.loop.call_later(
                SUSPECT_WAIT, self._context.log.warn, *args
            )

    async def _warn_if_due(self) -> None:
        """Only the store knows what is in the way, so the timer wakes the waiter to ask it."""
        if self._timeout is None and self._warning_timer is None:
            self._wake_to_warn_in(LONG_WAIT)
        elif opening := self._opening:
            self._opening, found = "", await self._command_and_head()
            delay = max((each.due_in or 0 for each in found if not each.attempt), default=0)
            if delay and not self._was_put_off:  # Only once, as `replace` may keep renewing the delay.
                self._was_put_off = True
                self._wake_to_warn_in(delay + LONG_WAIT)
            else:
                about = self._context.settings.about(self._command_id)
                self._context.log.warn("long waits", "%s for %s.%s", opening, about, _describe(found))

    def _wake_to_warn_in(self, seconds: float) -> None:
        owner = caller()

        def wake() -> None:
            self._opening = has_waited_long(owner)
            self._hint.set()

        self._warning_timer = self._queue_state.loop.call_later(seconds, wake)

    async def _command_and_head(self) -> list[Details]:
        """Return the command, and then its key's first if it is behind that, as far as they are known."""
        store, found = self._context.store, []
        with contextlib.suppress(KeyedLockError):  # A warning must not end the wait.
            if (own := await store.details(self._command_id)) is not None:
                found.append(own)
                if own.behind is not None and (head := await store.details(own.behind)) is not None:
                    found.append(head)
        return found


def _describe(found: list[Details]) -> str:
    if not found:
        return ""
    head, who = found[-1], "It"
    if len(found) > 1:
        who = f"It is behind command {head.id!r} on the key {show_key(_codec.key_of(head.key))}, which"
    state: str = head.state
    if state == "queued" and head.due_in:
        state = f"due in {head.due_in:.0f} seconds"
    elif state == "queued":
        state = "queued. Check that a replica serves that type, and has a free worker"
    return f" {who} has the type {head.type!r}, and is {state}."
