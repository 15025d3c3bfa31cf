"""What a thread is given while it has a key."""

import functools
from typing import Generic

import keyedlock
from keyedlock._core.keys import K
from keyedlock.blocking._calls import Call, ask
from keyedlock.blocking._portal import Portal


class Hold(Generic[K]):
    """As `keyedlock.Hold`. Any thread may use it, and it renews itself whatever that thread is doing."""

    __slots__ = ("_hold", "_label", "_portal")

    def __init__(self, label: str, portal: Portal, hold: keyedlock.Hold[K]) -> None:
        self._label = label
        self._portal = portal
        self._hold = hold

    def __repr__(self) -> str:
        return repr(self._hold)

    @property
    def key(self) -> K:
        """The key that is held."""
        return self._hold.key

    @property
    def fencing_token(self) -> int:
        """A number greater than that of every earlier hold on this key."""
        return self._hold.fencing_token

    @property
    def lost(self) -> bool:
        """Whether the hold was taken away. A thread cannot be interrupted, so this is the only sign."""
        return self._hold.lost

    def release(self) -> None:
        """Give the key back. Doing so twice, after a loss, or in a forked child changes nothing."""
        Call(self._portal, self._hold.release).finish()

    def settle(self, cost: int) -> None:
        """Replace the cost that a `Limiter` charged with the real one, once, before or after the release."""
        ask(self._label, functools.partial(self._hold.settle, cost))
