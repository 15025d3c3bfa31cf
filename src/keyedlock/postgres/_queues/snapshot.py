"""What a transaction reads before it decides.

Other processes wait for their turn meanwhile, so the number of round trips must not grow with the number of
shards or keys. It is one, and up to two more if there are dead sessions to sweep or holders to list.
"""

from collections import Counter, defaultdict
from typing import Any

from keyedlock.postgres._connection.database import Database
from keyedlock.postgres._queues.codec import BatchRequest
from keyedlock.postgres._queues.sessions import StoredSession

MOST_REAPED = 400
# Besides one for each ticket that may leave, which may admit one.
_SPARE_WAITERS = 3
_HOLDERS_AT_FIRST = 100
_HOLDER_COUNT, _FIRST_HOLDERS = 2, 5  # In an entry of `keyedlock_read_keys`.


def first_read(database: Database, batches: list[BatchRequest]) -> str:
    """Return the statement whose rows make a `Snapshot`."""
    return database.select(
        "read_queues",
        shards=[batch.shard for batch in batches],
        batches={batch.session: batch.number for batch in batches},
        keys=[(key_id, steps + _SPARE_WAITERS) for key_id, steps in _steps_by_key(batches).items()],
        tickets=[(batch.session, number) for batch in batches for number in _tickets_named(batch)],
    )


class Snapshot:
    """The rows of `first_read`, and what they show that the batches will need too.

    Attributes:
        call: Reads what a decision reaches beyond all that.
        dead_tickets: By shard, up to `MOST_REAPED` rows of sessions that have ended or are being abandoned.
    """

    def __init__(self, database: Database, batches: list[BatchRequest], rows: list[Any]) -> None:
        now, shards, sessions, keys, tickets = rows
        self.call = database.call
        self.now: int = now
        self.shards = {shard: (revision, last_token) for shard, revision, last_token in shards}
        self.sessions: defaultdict[int, dict[str, StoredSession]] = defaultdict(dict)
        for row in sessions:
            self.sessions[row[0]][row[1]] = StoredSession(*row)
        self.keys: dict[str, list[Any]] = keys
        self.tickets = by_key(tickets)
        self.dead_tickets = self._read_dead_tickets(database, batches)
        self._read_keys_and_holders(database, batches)

    def _read_dead_tickets(self, database: Database, batches: list[BatchRequest]) -> dict[int, list[Any]]:
        reads = {}
        for batch in batches:
            dead = [each.id for each in self.sessions[batch.shard].values() if not each.is_alive(self.now)]
            if dead := list({*dead, *abandoned_by(batch)}):
                reads[batch.shard] = database.expression("read_tickets_of", sessions=dead, most=MOST_REAPED)
        return dict(zip(reads, database.call_together(list(reads.values())), strict=True))

    def _read_keys_and_holders(self, database: Database, batches: list[BatchRequest]) -> None:
        listed = {step.key_id for each in batches for step in each.steps if step.name in ("status", "evict")}
        held = [key_id for key_id in listed if key_id in self.keys and self.keys[key_id][_HOLDER_COUNT]]
        from_the_start = {"after_rank": "-Infinity", "after_place": 0, "most": _HOLDERS_AT_FIRST}
        reads = [database.expression("read_tickets", of_key=key, held=True, **from_the_start) for key in held]
        if leaving := Counter(row[0] for rows in self.dead_tickets.values() for row in rows):
            steps = _steps_by_key(batches)
            wanted = [(key_id, count + steps[key_id] + _SPARE_WAITERS) for key_id, count in leaving.items()]
            reads.append(database.expression("read_keys", keys=wanted))
        pages = database.call_together(reads)
        if leaving:
            self.keys |= pages.pop()
        for key_id, page in zip(held, pages, strict=True):
            if key_id in self.keys:
                self.keys[key_id][_FIRST_HOLDERS] = page


def abandoned_by(batch: BatchRequest) -> list[str]:
    """Return the earlier sessions of its own that the sender has given up on."""
    return [step.arguments[0] for step in batch.steps if step.name == "abandon"]


def by_key(tickets: list[list[Any]]) -> dict[str, list[list[Any]]]:
    grouped = defaultdict(list)
    for key_id, *row in tickets:
        grouped[key_id].append(row)
    return grouped


def _steps_by_key(batches: list[BatchRequest]) -> Counter[str]:
    return Counter(step.key_id for batch in batches for step in batch.steps if step.key)


def _tickets_named(batch: BatchRequest) -> list[str]:
    leaving = [step.number for step in batch.steps if step.name == "leave"]
    return leaving + [step.arguments[0] for step in batch.steps if step.name in ("give_back", "withdraw")]
