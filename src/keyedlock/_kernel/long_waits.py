"""Warnings about waits that may last long, or for ever, though no deadlock can be proven."""

import asyncio
import contextlib
from collections.abc import Hashable, Iterable, Sequence
from contextvars import Context
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from keyedlock._api.capabilities import obstacle_of
from keyedlock._api.rates import Bucket, Reservoir, Window
from keyedlock._api.status import Holder
from keyedlock._kernel.blocks import open_from
from keyedlock._kernel.local_queue import LocalQueue
from keyedlock._kernel.request import WAITING, LoopState, Obstacle, Request
from keyedlock._kernel.slices import Slices, Steps
from keyedlock._kernel.waits import NestedWait, layer_of, listed, name_of, names_of, place_of, whole_of
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.timers import Alarm

LONG_NESTED_WAIT = 30.0
_LONG_RATE_WAIT = 600.0
_RATE_CHECK_INTERVAL = 5.0
_STATUS_TIMEOUT = 2.0
_WAITS_ASKED_ABOUT = 5


class LongWaits:
    """The warnings of one loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, states: Iterable[LoopState], slices: Slices, log: BurstLog
    ) -> None:
        self._states = states
        self._loop = loop
        self._slices = slices
        self._log = log
        self._asking: set[asyncio.Task[None]] = set()
        self._rate_limited: WeakKeyDictionary[LoopState, None] = WeakKeyDictionary()
        self._alarm = Alarm(loop, lambda: slices.run(self._check_rates()))

    # Waits inside a block.

    def warn_of_nested(self, waits: Sequence[NestedWait]) -> None:
        task = asyncio.Task(self._ask_and_warn(waits), loop=self._loop, name="keyedlock", context=Context())
        self._asking.add(task)
        task.add_done_callback(self._asking.discard)

    async def _ask_and_warn(self, waits: Sequence[NestedWait]) -> None:
        """Ask the backends who has the keys, but only for as many waits as the log is going to show."""
        holders: dict[NestedWait, Sequence[Holder]] = {}
        with contextlib.suppress(Exception):  # The warning matters most when a backend does not answer.
            async with asyncio.timeout(_STATUS_TIMEOUT):
                for wait in waits[:_WAITS_ASKED_ABOUT]:
                    obstacle = wait.acquisition.obstacle()
                    if obstacle is not None and not (there := obstacle.request.loop_state).is_in_memory:
                        holders[wait] = (await there.keyspace.status(obstacle.request.key)).holders
        self._slices.run(self._warn_of_each(waits, holders))

    def _warn_of_each(
        self, waits: Sequence[NestedWait], holders: dict[NestedWait, Sequence[Holder]]
    ) -> Steps[None]:
        topic = "long waits inside a block"
        for wait in waits:
            yield None
            if wait.timer is not None and (obstacle := wait.acquisition.obstacle()) is not None:
                is_shown = self._log.would_show(topic)
                text = _describe(wait, obstacle, self._states, holders.get(wait, ())) if is_shown else ""
                self._log.warn(topic, "%s", text)

    # Waits for a rate.

    def watch_rates(self, request: Request[Any]) -> None:
        """Hear that a request with rates has to wait."""
        here = request.loop_state
        if here not in self._rate_limited:
            self._rate_limited[here] = None
            self._alarm.ring_by(self._loop.time() + _RATE_CHECK_INTERVAL)
        # Asking costs as much as the whole request, so rates with short periods are left to the alarm.
        for rate in request.terms.limits.rates.values():
            if not isinstance(rate, Bucket | Window) or rate.per > _LONG_RATE_WAIT:
                _check_rate(here, request.key, [request])
                return

    def _check_rates(self) -> Steps[None]:
        """Look again, as those ahead of a waiter may have spent what was left when it came."""
        states, self._rate_limited = list(self._rate_limited), WeakKeyDictionary()
        for here in states:
            for key in list(here.queues):
                yield None
                found = here.queues.get(key)
                waiters = found.waiters if isinstance(found, LocalQueue) else [found] if found else []
                if _check_rate(here, key, waiters):
                    self._rate_limited[here] = None
        if self._rate_limited:
            self._alarm.ring_by(self._loop.time() + _RATE_CHECK_INTERVAL)


def _check_rate(here: LoopState, key: Hashable, waiters: Iterable[Request[Any]]) -> bool:
    """Warn if the first of the key's `waiters` has long to wait. Return whether to look again later."""
    found, request = here.queues.get(key), next(iter(waiters), None)
    if (
        request is None
        or request.state is not WAITING
        or (isinstance(found, LocalQueue) and found.is_reported)
    ):
        return False
    timeout, obstacle = whole_of(request).request.terms.timeout, (layer_of(request) or request).obstacle()
    if (timeout is not None and timeout <= _LONG_RATE_WAIT) or obstacle is None:
        return True
    if obstacle.request.loop_state is not here:
        return True  # The outer primitive speaks for its own rates.
    rate, seconds = obstacle_of(here.keyspace, obstacle.ticket), obstacle.retry_after()
    if seconds is not None and seconds > _LONG_RATE_WAIT:
        reason = f"{timedelta(seconds=round(seconds))} for {rate or 'a pause to end'}"
    elif seconds is None and isinstance(rate, Reservoir) and rate.every is None:
        reason = f"until add() refills {rate}"
    else:
        return True
    here.queue(key).is_reported = True
    message = "%s: a request has to wait %s. Give it a timeout to have it fail instead."
    here.report.log.warn("long waits for a rate", message, here.subject.about(key), reason)
    return False


def _describe(
    wait: NestedWait, obstacle: Obstacle, states: Iterable[LoopState], everywhere: Sequence[Holder]
) -> str:
    there, key = obstacle.request.loop_state, obstacle.request.key
    local = [each for peer in list(states) if peer.scope == there.scope for each in peer.holders(key)]
    tokens = {request.fencing_token for request, _ in local}
    owners = [block.owner for _, block in local if block is not None and block.owner is not None]
    processes = list(
        {f"process {each.owner}": None for each in everywhere if each.fencing_token not in tokens}
    )
    holders = [names_of(owners)] if owners else []
    holders += ["a caller of acquire()"] if len(owners) < len(local) else []
    holders += [listed(processes, len(processes))] if processes else []
    if (outage := obstacle.outage()) is not None:
        reason = f", as {outage}"
    elif (rate := obstacle_of(there.keyspace, obstacle.ticket)) is not None:
        reason = f", which is held back by {rate}"
    else:
        reason = f", which is held by {' and '.join(holders)}" if holders else ""
    inside = next((block.hold for block in open_from(wait.blocks)), None)
    if isinstance(inside, Request):
        hint = f" It waits inside {inside.loop_state.subject.about(inside.key)}, so this may be a deadlock."
    elif wait.blocks is None:
        hint = " Only the task that acquired a hold can enter it again, and that task has ended."
    else:
        hint = ""
    return (
        f"{name_of(wait.owner)} has waited {LONG_NESTED_WAIT:g} seconds{place_of(wait.owner)} "
        f"for {there.subject.about(key)}{reason}.{hint}"
    )
