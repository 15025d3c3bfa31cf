"""How the requests for one key take turns with other keys at an outer primitive.

Only `share` of them wait at the outer, and the rest wait here, having taken nothing. So the outer's queue,
which is first come first served, gives each key its share of the turns.

With so few on their way at once, round trips would cap a key's rate. So more are sent ahead: extra ones while
the outer keeps up, and one for each slot that the key gives back. As soon as the outer makes more than
`share` wait, all but those are recalled, and get their cost back.

In a flood, the request whose turn comes is always about to time out, and so never gets through the outer's
queue. Once that is seen to happen, those that have too little time left are passed over.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from keyedlock._api.terms import Terms
from keyedlock._holds.compound.news import LimitNews

_FIRST_EXTRA = 16
_MOST_EXTRA = 256
# After the slots that a key gave back went to others, it lets this many go before it sends for one again.
_RELEASES_TO_SKIP = 4
# So many in a row time out soon after their turn came before it counts as a flood.
_MISSES_IN_A_FLOOD = 2
# Each admission lowers the time that a request must have left, so that nobody is passed over for long after.
_EASING = 0.95


class Passenger(Protocol):
    """A request, as its turnstile sees it."""

    @property
    def terms(self) -> Terms: ...

    @property
    def destination(self) -> object:
        """Equal for requests that will be in the same queues, and so cannot overtake one another."""

    def pass_over(self, unless_left: float) -> bool:
        """Leave the turnstile and wait out the timeout, unless it has that many seconds, or half, left."""

    def set_out(self) -> None:
        """Ask the backend for the key."""

    def turn_back(self) -> None:
        """Give up whatever was asked for or granted since `set_out`."""

    def held_back(self) -> None:
        """Hear that a request ahead has to wait, and so this one has to."""


class Turnstile:
    """One key's waiters in this process, by priority and then arrival.

    Attributes:
        sent: Those that are on their way, each with its place in the order.
        stuck: Those of `sent` that some level has told to wait, and whether it is an outer level.
        behind: The others, each with its item in the heap.
        last_obstacle: What the last of them to wait was waiting for.
    """

    __slots__ = (
        "_arrivals",
        "_extra",
        "_freed",
        "_heap",
        "_is_busy",
        "_misses",
        "_on_empty",
        "_steps",
        "_time_needed",
        "_to_skip",
        "_untold",
        "behind",
        "last_obstacle",
        "news",
        "outage",
        "sent",
        "share",
        "stuck",
    )

    def __init__(self, on_empty: Callable[[], object]) -> None:
        self.share = 1
        self.last_obstacle: Any = None
        self.outage: Any = None
        self.news = LimitNews()
        self.sent: dict[Passenger, tuple[float, int]] = {}
        self.stuck: dict[Passenger, bool] = {}
        self.behind: dict[Passenger, list[Any]] = {}
        # Of [priority, arrival, request], with `None` for a request that has left.
        self._heap: list[list[Any]] = []
        self._untold: deque[list[Any]] = deque()
        self._arrivals = itertools.count()
        self._extra = _FIRST_EXTRA
        self._freed = self._to_skip = self._misses = 0
        self._time_needed = 0.0
        self._steps: deque[Callable[[], object]] = deque()
        self._is_busy = False
        self._on_empty = on_empty

    def join(self, request: Passenger) -> None:
        item = self._put_behind(request, (request.terms.priority, next(self._arrivals)))
        self._untold.append(item)
        if self._heap[0] is item and (self.stuck or not self._may_send()):
            self.run(self._let_overtake)
        else:
            self.run()

    def remove(self, request: Passenger) -> None:
        """Forget a request. Call `run` once it has given up what it had."""
        if (item := self.behind.pop(request, None)) is None:
            del self.sent[request]
            self.stuck.pop(request, None)
            return
        item[2] = None
        if len(self._heap) > 2 * len(self.behind) + 8:
            self._heap = sorted(self.behind.values())

    def note_blocked(self, request: Passenger, is_at_outer: bool) -> None:
        if not self.stuck and self._untold:
            # Those sent after it must hear first, or `max_waiters` would turn them away and keep later ones.
            later = [r for r, place in self.sent.items() if place > self.sent[request] and r.terms.wait]
            self._untold.extendleft([0, 0, r] for r in later[::-1] if r.destination == request.destination)
        self.stuck[request] = is_at_outer
        if is_at_outer and sum(self.stuck.values()) > self.share:
            self.narrow()

    def note_admitted(self, request: Passenger) -> None:
        if self._freed:
            self._freed -= 1
        elif request not in self.stuck:
            self._extra = min(self._extra + 1, _MOST_EXTRA)
        self.remove(request)
        self._misses = 0
        if self._time_needed:
            self._time_needed *= _EASING
            self._pass_over(self._time_needed)

    def note_miss(self, time_needed: float, closed_for: float) -> None:
        """Hear that a request timed out soon after it was sent. A rate or a pause may add to its need."""
        self._misses += 1
        if self._misses >= _MISSES_IN_A_FLOOD:
            self._time_needed = time_needed
            self._pass_over(time_needed + closed_for)

    def note_release(self) -> None:
        if self._to_skip:
            self._to_skip -= 1
        elif self.behind:
            self._freed += 1
            self.run()

    def narrow(self) -> None:
        """Recall all but `share` requests, as the outer does not keep up."""
        if self._freed and not self._extra:
            self._freed, self._to_skip = 0, _RELEASES_TO_SKIP
        self._extra = 0
        if len(self.sent) > self.share:
            # Last first, so that recalling one does not admit the one behind it.
            for request in sorted(self.sent, key=self.sent.__getitem__)[: self.share - 1 : -1]:
                self._recall(request)

    def run(self, step: Callable[[], object] | None = None) -> None:
        """Take `step`, and send whoever may go. Inside another step, wait for that one to end.

        Each step can set off the next, and calling them from one another would overflow the stack.
        """
        steps = self._steps
        if step is not None:
            steps.append(step)
        if self._is_busy:
            return
        self._is_busy = True
        try:
            while True:
                if steps:
                    steps.popleft()()
                elif self.behind and self._may_send():
                    priority, arrival, request = self._first()
                    heapq.heappop(self._heap)[2] = None
                    del self.behind[request]
                    self.sent[request] = priority, arrival
                    request.set_out()
                elif self._untold and (self.stuck or self._untold[0][2] is None):
                    if (request := self._untold.popleft()[2]) is not None:
                        request.held_back()
                else:
                    break
        finally:
            self._is_busy = False
        if not self.sent:
            self._on_empty()

    def _pass_over(self, unless_left: float) -> None:
        while len(self.behind) > 1 and (request := self._first()[2]).pass_over(unless_left):
            self.remove(request)

    def _may_send(self) -> bool:
        if len(self.sent) < self.share:
            return True
        has_room = len(self.sent) < self.share + self._extra + self._freed
        return has_room and self._first()[2].destination == next(reversed(self.sent)).destination

    def _first(self) -> list[Any]:
        while self._heap[0][2] is None:
            heapq.heappop(self._heap)
        return self._heap[0]

    def _let_overtake(self) -> None:
        if self.behind and self.sent:
            priority = self._first()[0]
            outranked = [request for request, place in self.sent.items() if place[0] > priority]
            # One that waits at the outer may have the very slot that the newcomer needs.
            if not self._may_send() or any(map(self.stuck.get, outranked)):
                for request in sorted(outranked, key=self.sent.__getitem__, reverse=True):
                    self._recall(request)

    def _recall(self, request: Passenger) -> None:
        if request in self.sent:
            self.stuck.pop(request, None)
            self._untold.appendleft(self._put_behind(request, self.sent.pop(request)))
            request.turn_back()

    def _put_behind(self, request: Passenger, place: tuple[float, int]) -> list[Any]:
        item = self.behind[request] = [*place, request]
        heapq.heappush(self._heap, item)
        return item
