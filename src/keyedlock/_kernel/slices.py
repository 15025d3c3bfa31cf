"""Long work that must not hold up the loop."""

import asyncio
from collections import deque
from collections.abc import Generator
from contextvars import Context
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# It yields after each small step, and yields `END_TURN` to let the loop run.
Steps: TypeAlias = Generator[bool | None, None, T]

END_TURN = True
_STEPS_PER_TURN = 400


class Slices:
    """Runs generators one after another, a few hundred steps in each turn of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: deque[Steps[None]] = deque()

    def run(self, steps: Steps[None]) -> None:
        if not self._work:
            self._loop.call_soon(self._turn, context=Context())
        self._work.append(steps)

    def _turn(self) -> None:
        is_over = True
        try:
            for count, step in enumerate(self._work[0], 1):
                if step is END_TURN or count == _STEPS_PER_TURN:
                    is_over = False
                    break
        finally:
            if is_over:
                self._work.popleft()
            if self._work:
                self._loop.call_soon(self._turn, context=Context())
