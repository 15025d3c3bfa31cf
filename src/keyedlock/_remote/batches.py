"""A lease, the numbered batches that are sent under it, and how a backend writes them down."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keyedlock._api.terms import Terms
from keyedlock._remote.entries import Entry, Operation
from keyedlock._remote.outbox import Outbox

SHARDS = 16
# Keeps the server's work on one batch to a few milliseconds.
MAX_OPERATIONS = 200
MAX_KEY_BYTES = 100_000


def shard_of(text: str) -> int:
    """Stored data depends on this, so it cannot change."""
    return zlib.crc32(text.encode("ascii")) % SHARDS


class Lease:
    """Covers all of this process's tickets on one shard. The server knows it as a *session*.

    The server applies a session's batches once each and in order. Any gap means that it has lost data.
    """

    def __init__(self, session_id: str, clock: Callable[[], float]) -> None:
        self.id = session_id
        self._clock = clock
        self.confirmed = 0
        self.renew_at = self.ends_at = math.inf
        self.was_seen_expired = False
        # Notices that were pushed since the last reply. The next reply must start with the same ones.
        self.pushed = ""

    def expired(self) -> bool:
        if self._clock() < self.ends_at:
            return False
        self.was_seen_expired = True
        return True


class Batch:
    """What was at the front of an outbox. It is sent unchanged until it is answered.

    Each of `steps` is a name, a number, a key's text, and what goes with them: the `Terms` of an "enter",
    whether a "leave" had started, or else the `Operation`.
    """

    __slots__ = ("attempts", "early_pushes", "leaving", "operations", "server_time", "steps", "was_late")

    def __init__(self, outbox: Outbox) -> None:
        self.attempts = 0
        self.server_time = 0  # No later than when it was last sent, or 0 if that is not known.
        self.was_late = False
        self.steps: list[tuple[str, str, str, Terms | bool | Operation]] = []
        self.leaving: list[Entry] = []
        self.operations: list[Operation] = []
        # Pushed notices that follow this batch's reply, and overtook it.
        self.early_pushes: list[tuple[int, str]] = []
        steps, size = self.steps, 0
        for item in outbox.take(MAX_OPERATIONS):
            if isinstance(item, Operation):
                if item.is_dropped:
                    continue
                self.operations.append(item)
                steps.append((item.name, item.number, item.key, item))
            elif item.ticket is None:
                continue
            elif item.state == "unsent":
                item.state = "waiting"
                steps.append(("enter", item.number, item.key, item.ticket.terms))
            else:
                self.leaving.append(item)
                steps.append(("leave", item.number, item.key, item.ticket.started))
            size += len(item.key)
            if len(steps) == MAX_OPERATIONS or size >= MAX_KEY_BYTES:
                break


class BatchReply(NamedTuple):
    """The server's answer to a batch. Times are microseconds on its clock.

    Attributes:
        outcome: "ok" if it was applied, now or before; "late" if it was past its deadline; or "gone" if the
            session has expired or has lost batches.
        look_at: When to send the next batch at the latest, as another's lease may run out then; or 0.
        notices: The session's mail and then this batch's own notices, each a comma and a JSON array.
    """

    outcome: str
    now: int
    look_at: int
    notices: str


class BatchCodec(Protocol):
    """One shard's batches in a backend's own terms."""

    def encode(self, batch: Batch, lease: Lease, deadline: int, waiting: int) -> Any:
        """Return the request for the lease's next batch. `waiting` counts its tickets not yet granted."""

    def decode(self, reply: Any) -> BatchReply: ...
