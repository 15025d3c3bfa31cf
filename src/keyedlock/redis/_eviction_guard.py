"""Refusing what must not vanish, on a Redis that may evict any key.

The refusal is decided as a request is written, because only then is the policy sure to have been read. It
covers only new work: what Redis has accepted can still finish.
"""

import asyncio
import functools
import math
import re
from collections.abc import Callable
from typing import Any, cast

from keyedlock._admission.stored import to_json
from keyedlock._api.errors import BackendUnavailable, KeyedLockError
from keyedlock._api.rates import Rate, Reservoir
from keyedlock._api.terms import Terms
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.client.batches import SHARDS, Batch
from keyedlock._remote.client.link import Link
from keyedlock._remote.client.timing import Timing
from keyedlock._remote.client.transport import Sender
from keyedlock.redis._connection.eviction import POLICY_SCRIPT, Source
from keyedlock.redis._connection.scripts import ScriptCall, redis_key
from keyedlock.redis._connection.settings import ServerSettings
from keyedlock.redis._connection.transport import RedisTransport

_REREAD_AFTER = 5.0  # Seconds.
# Accepted commands and claims need these locks to end. Their stores refuse the new ones.
_LOCK_OF_A_STORE = re.compile(r"\(.\$(commands|unique|reaper):")


class GuardedTransport(RedisTransport):
    """Keeps the policy of each shard's master up to date while it is in use, and sends nothing while idle."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: ServerSettings,
        prefix: str,
        timing: Timing,
        *,
        is_read_only: bool,
        allow_eviction: bool,
    ) -> None:
        super().__init__(loop, settings, prefix, timing, is_read_only=is_read_only)
        self._policy = self.server.eviction
        self._fresh_until = [math.inf if is_read_only else -math.inf] * SHARDS
        self._allows_eviction = allow_eviction
        # A holder sends something in every lease, so its renewals never have to wait for a reading.
        self._trusted_for = _REREAD_AFTER + timing.lease
        self._next_reread: dict[Source, float] = {}  # So that a burst of senders shares one reading.

    def refusal(self, shard: int) -> str | None:
        """Return why the shard takes nothing new that must not vanish, if that is so."""
        if self._allows_eviction or not self._policy.evicting_any_key:
            return None
        own = self._source_of(shard)
        for source, policy in self._policy.evicting_any_key.items():
            # Another master counts only while it is in use, as nothing else would show that it was put right.
            if source == own or (source is not None and self._policy.age(source) < 2 * _REREAD_AFTER):
                return (
                    f"maxmemory-policy {policy} lets Redis drop any key, so it is given no new holds, "
                    "claims, commands or prepaid credit. Set maxmemory-policy noeviction, or accept their "
                    "loss with RedisBackend(..., allow_eviction=True)"
                )
        return None

    def submit(self, sender: Sender) -> None:
        if real_monotonic() < self._fresh_until[sender.shard]:
            super().submit(sender)
        elif (age := self._policy.age(source := self._source_of(sender.shard))) < _REREAD_AFTER:
            self._fresh_until[sender.shard] = real_monotonic() + _REREAD_AFTER - age
            super().submit(sender)
        elif age >= self._trusted_for:
            super().submit(_PolicyReader(self, sender, then_sends=True))
        else:
            if real_monotonic() >= self._next_reread.get(source, 0):
                self._next_reread[source] = real_monotonic() + _REREAD_AFTER / 5
                super().submit(_PolicyReader(self, sender, then_sends=False))
            super().submit(sender)

    # Called by `_PolicyReader`.

    def policy_request(self, shard: int) -> ScriptCall | None:
        """Return the call that reads the shard's policy, unless that has just been read."""
        if self._policy.age(self._source_of(shard)) < _REREAD_AFTER:
            return None
        return ScriptCall(POLICY_SCRIPT, (redis_key(self._prefix, shard, "kept"),), ())

    def note_policy(self, shard: int, reply: object) -> None:
        self._policy.read(reply, self._source_of(shard))

    def submit_unchecked(self, sender: Sender) -> None:
        super().submit(sender)

    def _source_of(self, shard: int) -> Source:
        return None if self.server_of(shard) is None else shard


class _PolicyReader:
    """Reads the policy over the connection that `sender` uses, and may then send its request. See `Sender`.

    If opening that connection has read the policy, the request goes in the reading's place.
    """

    def __init__(self, transport: GuardedTransport, sender: Sender, *, then_sends: bool) -> None:
        self.shard, self.renews_a_lease = sender.shard, sender.renews_a_lease
        self._transport = transport
        self._waiting = sender if then_sends else None
        self._is_reading = False

    def take_request(self, now: float) -> Any:
        request = self._transport.policy_request(self.shard)
        self._is_reading = request is not None
        return self._waiting.take_request(now) if request is None and self._waiting else request

    def on_reply(self, reply: Any, sent_at: float, now: float) -> None:
        if self._is_reading:
            self._end_reading(reply)
        elif self._waiting:
            self._waiting.on_reply(reply, sent_at, now)

    def on_failure(self, error: KeyedLockError) -> None:
        if self._is_reading and not isinstance(error, BackendUnavailable):
            self._end_reading(error)
        elif self._waiting:
            self._waiting.on_failure(error)

    def _end_reading(self, reply: object) -> None:
        self._transport.note_policy(self.shard, reply)
        if self._waiting:
            self._transport.submit_unchecked(self._waiting)


def refusal_on(link: Link, shard: int) -> Callable[[], str | None]:
    """Return `GuardedTransport.refusal` for a store's codec."""
    return functools.partial(cast(GuardedTransport, link.connection_state.transport).refusal, shard)


def refuse(batch: Batch, reason: str) -> str:
    """Remove the steps that must not vanish, and return the notices with which a server would refuse them."""
    refused = [number for name, number, key, detail in batch.steps if _must_not_vanish(name, key, detail)]
    batch.steps = [step for step in batch.steps if step[1] not in refused]
    return "".join(f",{to_json(['refused', number, reason])}" for number in refused)


def _must_not_vanish(step: str, key: str, detail: object) -> bool:
    if not isinstance(detail, Terms):
        return step in ("add", "add_once")
    if detail.limits.slots is not None:
        return not _LOCK_OF_A_STORE.match(key)
    return any(map(_is_never_forgotten, detail.limits.rates.values()))


def _is_never_forgotten(rate: Rate) -> bool:
    return isinstance(rate, Reservoir) and (rate.every is None or rate.refill != rate.n)
