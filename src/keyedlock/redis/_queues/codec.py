"""A shard's batches as calls of `batch.lua`."""

from json.encoder import encode_basestring_ascii as quote

from keyedlock._api.status import this_process
from keyedlock._api.terms import Terms
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.batches import Batch, BatchReply, Lease
from keyedlock._remote.entries import Operation
from keyedlock._remote.timing import MICROSECONDS
from keyedlock.redis._connection.keys import to_json
from keyedlock.redis._connection.scripts import Script, ScriptCall
from keyedlock.redis._connection.server import Server
from keyedlock.redis._queues.layout import encode_terms

BATCH_SCRIPT = Script(__package__, "batch")


class QueueCodec:
    """See `BatchCodec`."""

    def __init__(self, server: Server, keys: tuple[str, ...], channel: str, lease: float) -> None:
        self._server = server
        self._keys = keys
        self._channel = channel
        self._lease = round(lease * MICROSECONDS)

    def encode(self, batch: Batch, lease: Lease, deadline: int, waiting: int) -> ScriptCall:
        steps = []
        positions: dict[Terms, int] = {}
        texts: dict[str, int] = {}  # Positions in ARGV, where terms follow the batch itself.

        def refer_to(terms: Terms) -> str:
            if terms not in positions:
                positions[terms] = texts.setdefault(encode_terms(terms, batch.server_time), len(texts) + 2)
            if (answered_at := terms.limits.answered_at) is None:
                return str(positions[terms])
            age = real_monotonic() - answered_at
            return f"[{positions[terms]},{answered_at * MICROSECONDS:.0f},{age * MICROSECONDS:.0f}]"

        for name, number, key, detail in batch.steps:
            if isinstance(detail, Terms):
                steps.append(f'["enter","{number}",{quote(key)},{refer_to(detail)}]')
            elif isinstance(detail, Operation):
                terms = [] if detail.terms is None else [refer_to(detail.terms)]
                start, rest = to_json((name, number, key))[:-1], map(to_json, detail.arguments)
                steps.append(",".join([start, *terms, *rest]) + "]")
            else:
                steps.append(f'["leave","{number}",{quote(key)},{"true" if detail else "false"}]')
        header = f'"{lease.id}",{lease.confirmed + 1},{deadline},{self._lease},{waiting}'
        opening = "" if lease.confirmed else self._opening()
        arguments = [f"[{header},[{','.join(steps)}]{opening}]", *texts]
        return ScriptCall(BATCH_SCRIPT, self._keys, arguments)

    def decode(self, reply: bytes) -> BatchReply:
        # A byte is a character, as Redis counts a session's mail in bytes.
        outcome, now, look_at, notices = reply.decode("latin-1").split(" ", 3)
        if notices.startswith(',["evictable"'):
            self._server.warn_of_expiry()
        return BatchReply(outcome, int(now), int(look_at), notices)

    def _opening(self) -> str:
        owner = this_process().encode("ascii", "backslashreplace").decode()
        return f",{to_json(owner)},{to_json(self._channel)},{to_json(self._server.may_evict)}"
