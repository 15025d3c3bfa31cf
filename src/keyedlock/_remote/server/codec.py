"""A shard's batches as plain data, for the thread that applies them."""

from typing import Any, NamedTuple

from keyedlock._admission.stored import dump_terms
from keyedlock._api.status import this_process
from keyedlock._api.terms import Terms
from keyedlock._remote.client.batches import Batch, BatchReply, Lease, Operation
from keyedlock._remote.client.grant_timing import lead_for
from keyedlock._remote.client.timing import MICROSECONDS, ServerClock
from keyedlock._remote.server.store import id_of
from keyedlock._remote.server.thread import Handler, TransportRequest

# Microseconds. A shorter one is no more than a bucket may be backdated by, so it is not worth a booking.
_LEAST_COMMIT_DELAY = 10_000


class StepTerms(NamedTuple):
    """A step's terms. If their limits are live, `answered_at` is on the sender's clock."""

    text: str
    answered_at: float | None


class BatchStep(NamedTuple):
    """`key` is empty for an operation that is about no key. Any terms are the first of the `arguments`."""

    name: str
    number: str
    key: str
    key_id: str
    arguments: tuple[Any, ...]


class BatchRequest(NamedTuple):
    """See `BatchCodec.encode`. Times are in microseconds.

    `commit_delay` is how long after its reading of the clock the transaction is likely to commit, or 0.
    """

    shard: int
    session: str
    owner: str
    channel: str
    number: int
    deadline: int
    lease: int
    waiting: int
    steps: list[BatchStep]
    commit_delay: int


class BatchRequestCodec:
    """See `BatchCodec`."""

    def __init__(self, handler: Handler, shard: int, channel: str, lease: float) -> None:
        self._handler = handler
        self._shard = shard
        self._channel = channel
        self._lease = round(lease * MICROSECONDS)
        self._owner = ""

    def encode(
        self, batch: Batch, lease: Lease, deadline: int, waiting: int, clock: ServerClock
    ) -> TransportRequest:
        if not lease.confirmed:
            self._owner = this_process().encode("ascii", "backslashreplace").decode()
        steps = [
            BatchStep(name, number, key, id_of(key), _arguments(of)) for name, number, key, of in batch.steps
        ]
        sender = self._shard, lease.id, self._owner, self._channel
        # As long as last time, unless that was a stall: a lead is two transactions, and this is half of one.
        delay = min(round(clock.reading_age * MICROSECONDS), lead_for(clock) // 4)
        delay = delay if delay > _LEAST_COMMIT_DELAY else 0
        request = BatchRequest(*sender, lease.confirmed + 1, deadline, self._lease, waiting, steps, delay)
        return TransportRequest(self._handler, request)

    def decode(self, reply: BatchReply) -> BatchReply:
        return reply


def _arguments(detail: Terms | bool | Operation) -> tuple[Any, ...]:
    if isinstance(detail, Terms):
        return (_step_terms(detail),)
    if isinstance(detail, Operation):
        return detail.arguments if detail.terms is None else (_step_terms(detail.terms), *detail.arguments)
    return (detail,)


def _step_terms(terms: Terms) -> StepTerms:
    return StepTerms(dump_terms(terms), terms.limits.answered_at)
