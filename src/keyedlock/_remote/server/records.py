"""Small records that expire: the id of an `add`, and the charge of a holder that was taken away.

They are rows of the table of keys, so a store needs no other. They have shard numbers of their own,
where no version's inspector looks for keys.
"""

import json
from typing import Any

from keyedlock._admission.stored import to_json
from keyedlock._remote.server.codec import BatchRequest
from keyedlock._remote.server.store import Changes
from keyedlock._remote.server.tables import KEYS, Row, id_of

_FIRST_SHARD = 32  # After those of the queues and the claims.
_SWEEP_EVERY = 32  # Batches of one session, starting with its first.
_STATE = list(KEYS.columns).index("state")


def added_id(digest: str) -> str:
    return f"added {digest}"


def charge_of(session: str, number: str) -> str:
    return f"charge {session}:{number}"


class Records:
    """One shard's records during a transaction. `rows` has those that were read, by id."""

    def __init__(self, rows: dict[str, Row], now: int) -> None:
        self._rows = rows
        self._now = now
        self._changed: dict[str, tuple[int, Any] | None] = {}

    def get(self, name: str) -> Any:
        """Return the value of a record that was read or put, or `None` if there is none or it has expired."""
        if name in self._changed:
            record = self._changed[name]
        else:
            row = self._rows.get(id_of(name))
            record = json.loads(row[_STATE]) if row else None
        return record[1] if record and record[0] > self._now else None

    def put(self, name: str, value: Any, expires_at: int) -> None:
        if expires_at > self._now:
            self._changed[name] = expires_at, value

    def drop(self, name: str) -> None:
        self._changed[name] = None

    def save(self, batch: BatchRequest, changes: Changes, most_forgotten: int) -> None:
        shard = _FIRST_SHARD + batch.shard
        for name, record in self._changed.items():
            if record is None:
                changes.delete[KEYS].append((id_of(name),))
            else:
                changes.put[KEYS].append((id_of(name), shard, name, 0, 0, 0, to_json(record), record[0]))
        if self._changed or batch.number % _SWEEP_EVERY == 1:
            changes.forget[KEYS].append((shard, most_forgotten))
