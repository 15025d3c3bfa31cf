"""Warning of a long wait for a command's result, outside any handler."""

import contextlib
from collections.abc import Callable

from keyedlock._api.errors import KeyedLockError, show_key
from keyedlock._kernel.blocks import caller
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.long_waits import Stalls, has_waited_long
from keyedlock.commands import _codec
from keyedlock.commands._replica import QueueState
from keyedlock.commands._store import Details


class ResultWatch:
    """One such wait. Only the store knows what is in the way, so the waiter is woken to `report` it."""

    def __init__(self, queue_state: QueueState, command_id: str, wake: Callable[[], None]) -> None:
        self._queue_state = queue_state
        self._command_id = command_id
        self._wake = wake
        self._owner = caller()
        self._opening = ""  # Of the warning, once that is due.
        self._delay_ends: float | None = None
        self._stalls = detector_of(queue_state.loop).stalls
        self._stalls.watch(self, self._find_stalls)

    def cancel(self) -> None:
        self._stalls.forget(self)

    async def report(self) -> None:
        """Log the warning if it is due. A delay puts it off once, as `replace` may keep renewing it."""
        if not self._opening:
            return
        opening, self._opening, state = self._opening, "", self._queue_state
        found = await self._command_and_head()
        delay = max((each.due_in or 0 for each in found if not each.attempt), default=0)
        if delay and self._delay_ends is None:
            self._delay_ends = state.loop.time() + delay
            return
        self.cancel()
        about = state.context.settings.about(self._command_id)
        state.context.log.warn("long waits", "%s for %s.%s", opening, about, _describe(found))

    def _find_stalls(self) -> Stalls:
        is_delayed = self._delay_ends is not None and self._queue_state.loop.time() < self._delay_ends
        return {} if is_delayed else {self._delay_ends: self._fall_due}

    def _fall_due(self) -> None:
        self._opening = has_waited_long(self._owner)
        self._wake()

    async def _command_and_head(self) -> list[Details]:
        """Return the command, and then its key's first if it is behind that, as far as they are known."""
        store, found = self._queue_state.context.store, []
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
