"""Deciding which idle replica answers a hint, as otherwise all of them would ask Redis for one command.

The replica that last asked for work and still had room is *on call*, and answers at once. The others stand by
for a moment, and stay out of it if they hear by then that nothing is left.
"""

import asyncio
import random
import secrets
from collections.abc import Callable, Collection

from keyedlock._loop.timers import Alarm

# Seconds. The least covers a round trip, and the spread lets the first who steps in be heard by the others.
_STAND_BY = (0.05, 0.3)

_random = random.SystemRandom()  # Forked workers share the usual generator's state.


class Rota:
    """One store's view of who is on call for each type. `announce` passes a hint on to its replicas."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, announce: Callable[[str | None, float], None]
    ) -> None:
        self.id = secrets.token_urlsafe(6)
        self._loop = loop
        self._announce = announce
        self._on_call: dict[str | None, str] = {}
        self._step_in_at: dict[str | None, float] = {}
        self._alarm = Alarm(loop, self._step_in)

    def has_vacancy(self, types: Collection[str]) -> bool:
        return any(each not in self._on_call for each in types)

    def on_ready(self, command_type: str | None, delay: float) -> None:
        if self._on_call.get(command_type, self.id) == self.id:
            self._announce(command_type, delay)
        else:
            self._stand_by(command_type, delay)

    def on_taken(self, command_type: str | None, due_in: float | None, taker: str) -> None:
        """Hear of a `take`: when more is due, and who is on call now. `taker` is empty if nobody is."""
        self._step_in_at.pop(command_type, None)
        if taker:
            self._on_call[command_type] = taker
        else:
            self._on_call.pop(command_type, None)
        if due_in == 0:
            self._announce(command_type, 0)
        elif not taker:
            self._stand_by(command_type, 0)  # Whoever looks first takes the post.
        elif due_in is not None:
            self.on_ready(command_type, due_in)

    def forget(self) -> None:
        self._on_call.clear()
        self._step_in_at.clear()
        self._alarm.cancel()

    def _stand_by(self, command_type: str | None, delay: float) -> None:
        when = self._loop.time() + delay + _random.uniform(*_STAND_BY)
        self._step_in_at[command_type] = when = min(when, self._step_in_at.get(command_type, when))
        self._alarm.ring_by(when)

    def _step_in(self) -> None:
        now = self._loop.time()
        for command_type, when in list(self._step_in_at.items()):
            if when > now:
                self._alarm.ring_by(when)
            else:
                # Whoever was on call did not answer, so this look says what it finds.
                del self._step_in_at[command_type]
                self._on_call.pop(command_type, None)
                self._announce(command_type, 0)
