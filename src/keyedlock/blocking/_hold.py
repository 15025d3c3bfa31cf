"""What a thread is given while it has a key."""

from typing import Generic

import keyedlock
from keyedlock._api.keys import K
from keyedlock.blocking._calls import PortalCall, ask
from keyedlock.blocking._face import with_linked_docs
from keyedlock.blocking._portal import Portal


@with_linked_docs
class Hold(Generic[K]):
    """A [keyedlock.Hold][] that any thread may use. It renews itself whatever that thread is doing."""

    __slots__ = ("_hold", "_label", "_portal", "_waits_for_release")

    def __init__(self, label: str, waits_for_release: bool, portal: Portal, hold: keyedlock.Hold[K]) -> None:
        self._label = label
        self._waits_for_release = waits_for_release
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
        """Pass this to what you write to, so that it can refuse a holder that stalled."""
        return self._hold.fencing_token

    @property
    def lost(self) -> bool:
        """As [keyedlock.Hold.lost][]. A thread cannot be interrupted, so this is the only sign of a loss."""
        return self._hold.lost

    @property
    def is_fallback(self) -> bool:
        """As [keyedlock.Hold.is_fallback][]."""
        return self._hold.is_fallback

    def release(self) -> None:
        """As [keyedlock.Hold.release][]. In a forked child it changes nothing."""
        PortalCall(self._portal, self._hold.release).finish(self._waits_for_release)

    def settle(self, cost: int) -> None:
        """As [keyedlock.Hold.settle][]."""
        ask(self._label, lambda: self._hold.settle(cost))
