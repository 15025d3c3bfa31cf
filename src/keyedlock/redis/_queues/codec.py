"""A shard's batches as calls of `batch.lua`.

The names of the Redis keys and the JSON of the terms are stored, so they cannot change.
"""

import functools
import struct
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quote

from keyedlock._admission.stored import to_json
from keyedlock._api.rates import Bucket, Period, Quota, Rate, Window, period_around
from keyedlock._api.status import this_process
from keyedlock._api.terms import JOB_ID_TERMS, Terms
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.client.batches import Batch, Lease, Operation
from keyedlock._remote.client.timing import MICROSECONDS, ServerClock
from keyedlock.redis._connection.eviction import EvictionPolicy
from keyedlock.redis._connection.scripts import Script, ScriptCall, redis_key
from keyedlock.redis._eviction_guard import refuse

_CALENDAR_STEP = 900 * MICROSECONDS

BATCH_SCRIPT = Script(__package__, "batch")


def queue_keys(prefix: str, shard: int) -> tuple[str, ...]:
    """Return the Redis keys that `batch.lua` takes."""
    return tuple(redis_key(prefix, shard, part) for part in ("state", "order", "leases", "idle", "kept"))


def wake_channel(prefix: str, link_id: str) -> str:
    return f"{prefix}:v1:wake:{link_id}"


def encode_terms(terms: Terms, server_time: int = 0) -> str:
    """Return the JSON of `terms`. The time, in microseconds, says which of a quota's periods to name."""
    return _encode_terms(terms, server_time // _CALENDAR_STEP)


@functools.lru_cache(maxsize=64)
def _encode_terms(terms: Terms, step: int) -> str:
    limits, moment = terms.limits, step * _CALENDAR_STEP // MICROSECONDS
    # The fields that live limits replace must all come before "weight", where the script splits the text.
    rates = [_encode_rate(*each, moment) for each in limits.rates.items()]
    fields: dict[str, object] = {"rates": [rate for rate in rates if rate["kind"] != "quota"]}
    if quotas := [rate | {"position": at} for at, rate in enumerate(rates, 1) if rate["kind"] == "quota"]:
        fields["quotas"] = quotas
    if limits.slots is not None:
        fields["slots"] = limits.slots
    if limits.answered_at is not None:
        fields["live"] = True
    fields.update(
        weight=terms.weight,
        cost=terms.cost,
        priority=terms.priority,
        rank=_rank(terms.priority),
        wait=terms.wait,
    )
    if limits.max_hold is not None:
        fields["max_hold"] = round(limits.max_hold * MICROSECONDS)
    if terms is JOB_ID_TERMS:
        fields["is_job_id"] = True
    if terms.label is not None:
        fields["label"] = to_json(terms.label)  # Encoded twice, so that the script can return it unchanged.
    return to_json(fields)


def _encode_rate(state_id: str, rate: Rate, moment: int) -> dict[str, object]:
    fields: dict[str, object] = {"id": state_id, "n": rate.n, "per_call": rate.per_call}
    if isinstance(rate, Window):
        fields.update(kind="window", per=_period(rate.per))
    elif isinstance(rate, Bucket):
        fields.update(kind="bucket", per=_period(rate.per), burst=rate.burst)
    elif isinstance(rate, Quota):
        fields.update(kind="quota", bounds=_bounds(rate.per, rate.tz, moment))
    elif rate.every is None:
        fields.update(kind="reservoir")
    else:
        fields.update(kind="reservoir", every=_period(rate.every), refill=rate.refill)
    return fields


@functools.lru_cache(maxsize=1024)
def _bounds(per: Period, zone: str, moment: int) -> list[int]:
    """Return the start of the period around `moment`, its end, and the ends of the next two."""
    bounds = list(period_around(moment, per, zone))
    for _ in range(2):
        bounds.append(period_around(bounds[-1], per, zone)[1])
    return [bound * MICROSECONDS for bound in bounds]


def _period(seconds: float) -> int:
    return max(1, round(seconds * MICROSECONDS))


def _rank(priority: float) -> str:
    """Return 16 hexadecimal digits that sort as the priorities do."""
    (bits,) = struct.unpack(">Q", struct.pack(">d", priority + 0.0))  # Adding turns -0.0 into 0.0.
    return f"{bits ^ (2**64 - 1 if priority < 0 else 2**63):016x}"


def _argument_of(
    detail: Terms | Operation | bool, texts: dict[str, int], server_time: int, clock: ServerClock
) -> str:
    """Return a step's JSON. `texts` gains the terms that it refers to, with their positions in ARGV."""
    if isinstance(detail, Terms):
        position = texts.setdefault(encode_terms(detail, server_time), len(texts) + 2)
        if (answered_at := detail.limits.answered_at) is None:
            return str(position)
        age = real_monotonic() - answered_at
        sent_by = server_time + clock.uncertainty if server_time else "false"
        return f"[{position},{answered_at * MICROSECONDS:.0f},{age * MICROSECONDS:.0f},{sent_by}]"
    if isinstance(detail, bool):
        return to_json(detail)
    terms = [] if detail.terms is None else [_argument_of(detail.terms, texts, server_time, clock)]
    return f"[{','.join([*terms, *map(to_json, detail.arguments)])}]"


class QueueCodec:
    """See `BatchCodec`. `refusal` says why the shard takes nothing new that must not vanish, if so."""

    def __init__(
        self,
        eviction: EvictionPolicy,
        refusal: Callable[[], str | None],
        keys: tuple[str, ...],
        channel: str,
        lease: float,
    ) -> None:
        self._eviction = eviction
        self._refusal = refusal
        self._keys = keys
        self._channel = channel
        self._lease = str(round(lease * MICROSECONDS))
        self._refused = ""

    def encode(
        self, batch: Batch, lease: Lease, deadline: int, waiting: int, clock: ServerClock
    ) -> ScriptCall:
        # Decide once for each batch: Redis may have applied an attempt that it did not answer.
        if batch.attempts == 1 and not batch.was_late:
            reason = self._eviction.evicting_any_key and self._refusal()
            self._refused = refuse(batch, reason) if reason else ""
        steps = []
        texts: dict[str, int] = {}
        last_detail, argument = None, ""
        for name, number, key, detail in batch.steps:
            if detail is True:
                steps.append(f'"leave","{number}",{quote(key)},true')
                continue
            if detail is not last_detail:  # Most steps that enter have the terms of the one before.
                last_detail, argument = detail, _argument_of(detail, texts, batch.server_time, clock)
            steps.append(f'"{name}","{number}",{quote(key)},{argument}')
        evicts = "true" if self._eviction.may_evict else "false"
        header = f'"{lease.id}",{lease.confirmed + 1},{deadline},{self._lease},{waiting},{evicts}'
        first_batch_fields = "" if lease.confirmed else self._first_batch_fields(batch)
        arguments = [f"[{header},[{','.join(steps)}]{first_batch_fields}]", *texts]
        return ScriptCall(BATCH_SCRIPT, self._keys, arguments, batch.replicas_to_await)

    def decode(self, reply: bytes) -> tuple[str, int, int, str, float]:
        # Decode as Latin-1, so that our offsets into the pending notices match Redis's, which count bytes.
        outcome, now, recheck_at, notices = reply.decode("latin-1").split(" ", 3)
        if ',["evictable",""]' in notices:
            self._eviction.warn_of_expiry()
        return outcome, int(now), int(recheck_at), notices + self._refused, 0.0

    def _first_batch_fields(self, batch: Batch) -> str:
        owner = this_process().encode("ascii", "backslashreplace").decode()
        return "," + to_json([owner, self._channel, batch.first_contact])[1:-1]
