"""PostgreSQL as a `Store`: each read and commit as a call of the schema's functions.

Those take and return only what a decision uses, so a column that is never read back is `None` here.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from keyedlock._admission.stored import to_json
from keyedlock._api.errors import BackendError, BackendUnavailable
from keyedlock._api.events import logger
from keyedlock._remote.server.listener import POLL_EVERY
from keyedlock._remote.server.rows import UNREADABLE
from keyedlock._remote.server.store import (
    CLAIMS,
    CURSORS,
    KEYS,
    PAGES,
    QUEUE_ORDER,
    SESSIONS,
    SHARDS,
    TICKETS,
    Changes,
    Connection,
    ConnectionOptions,
    Read,
    Row,
    Store,
    Transaction,
)
from keyedlock.postgres._address import Address, read_address
from keyedlock.postgres._connection import BlockingConnection
from keyedlock.postgres._database import Database
from keyedlock.postgres._failures import translate
from keyedlock.postgres._schema import quoted

_START = (-math.inf, 0)
_POOLED = (
    "%s is behind a pooler such as PgBouncer, through which LISTEN may not work. Give PostgresBackend a "
    "listen_url that reaches the server directly. Meanwhile, waiters ask every %s seconds."
)


class PostgresStore(Store):
    def __init__(self, url: str, schema: str, listen_url: str | None = None) -> None:
        self._name = read_address("url", url).name
        self._url = url
        self._schema = schema
        self._listen_address = None if listen_url is None else read_address("listen_url", listen_url)

    def __str__(self) -> str:
        return self._name

    def connection(self, options: ConnectionOptions) -> Connection:
        address = read_address("url", self._url, is_read_only=options.is_read_only)
        return _PostgresConnection(address, self._listen_address, self._schema, options)

    def translate(self, error: Exception) -> BackendUnavailable | BackendError:
        return error if isinstance(error, BackendUnavailable | BackendError) else translate(self._name, error)


class _PostgresConnection(Connection):
    def __init__(
        self, address: Address, listen_address: Address | None, schema: str, options: ConnectionOptions
    ) -> None:
        self._connection = BlockingConnection(address)
        self._connection.on_answer = options.on_progress
        self._database = Database(self._connection, schema, options)
        self._listen_address = listen_address
        # The tickets that came with their keys, by the match and the limit of the read that asks for them.
        self._read_ahead: dict[tuple[Any, ...], list[Any]] = {}
        self._mail_lengths: dict[str, int] = {}

    def open(self) -> None:
        self._database.open()

    def close(self) -> None:
        self._connection.close()

    def abort(self) -> None:
        self._connection.abort()

    def transact(self, transaction: Transaction) -> None:
        database, reads = self._database, transaction.reads
        is_on_queues = bool(reads) and reads[0].table is SHARDS

        def decide(found: Any, has_standby: bool = False) -> tuple[str, Sequence[Sequence[str]]] | None:
            now, revisions, *answers = found
            self._read_ahead = {}
            if is_on_queues:
                rows = self._queue_rows(transaction, revisions, *answers)
            else:
                rows = list(map(self._rows, reads, answers))
            try:
                changes = transaction.decide(now, rows)
            except UNREADABLE:
                # The rows may only be inconsistent because another transaction committed between two reads.
                # If so, this call raises a conflict, and they are read again.
                database.call("advance", shards=revisions)
                raise
            if changes is None:
                return None
            # A commit whose wait for the standby is cancelled would still notify, and so admit a waiter.
            if has_standby or SESSIONS not in changes.put:
                return self._write(transaction, changes, now, revisions, []), changes.messages
            return self._write(transaction, changes, now, revisions, changes.messages), []

        if is_on_queues:
            shards, _, keys, tickets = reads
            first = database.expression(
                "read_queues",
                shards=[shard for (shard,) in shards.matches],
                batches=transaction.senders,
                keys=_with_counts(keys),
                tickets=tickets.matches,
            )
        else:
            clock = [database.expression("now"), database.expression("revisions", shards=transaction.shards)]
            first = f"pg_catalog.json_build_array({', '.join([*clock, *map(self._expression, reads)])})"
        if transaction.is_read_only:
            begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {database.begin([])}"
            decide(self._connection.run(f"{begin}; SELECT {first}"))
            self._connection.run("ROLLBACK")
        else:
            database.transact(list(transaction.shards), first, decide)

    def read(self, reads: Sequence[Read]) -> list[list[Row]]:
        first = reads[0]
        if first.after == _START and (name := (*first.matches[0], first.limit)) in self._read_ahead:
            return [self._rows(first, self._read_ahead.pop(name))]
        return list(map(self._rows, reads, self._database.call_together(list(map(self._expression, reads)))))

    def listen(self, channel: str) -> Iterator[str | None]:
        connection = self._connection
        connection.address = self._listen_address or connection.address
        try:
            connection.open()
            # A pooled connection would go on listening for the pool's other clients.
            if self._listen_address is None and connection.is_pooled():
                logger.warning(_POOLED, connection.address.name, POLL_EVERY)
                return
            connection.run(f"LISTEN {quoted(channel)}")
            while True:
                yield None
                yield from connection.messages(1)
        except Exception as error:
            raise translate(connection.address.name, error) from None

    def scan_keys(self, shard: int, prefixes: Sequence[str], after: str, limit: int) -> list[Row]:
        call = self._database.call_alone
        return list(call("scan_keys", of_shard=shard, openings=prefixes, after=after, most=limit))

    def claim_names(self) -> list[str]:
        return list(self._database.call_alone("names_with_claims"))

    def _expression(self, read: Read) -> str:
        """Return the call that answers any read but the first of a transaction on queues."""
        call, table, most = self._database.expression, read.table, read.limit
        if table is KEYS:
            return call("read_keys", keys=_with_counts(read))
        first = read.matches[0]
        if read.by is QUEUE_ORDER:
            rank, place = read.after or _START
            return call(
                "read_tickets", of_key=first[0], held=first[1], after_rank=rank, after_place=place, most=most
            )
        if table is TICKETS:
            return call("read_tickets_of", sessions=[session for (session,) in read.matches], most=most)
        if table is PAGES:
            return call("read_pages", of_key=first[0], of_rate=first[1], after=read.after[0], most=most)
        if table is CURSORS:
            return call("cursor", of_name=first[0])
        if read.after:
            return call("page_of_claims", of_name=first[0], after=read.after[0], most=most)
        return call("read_claims", shards=[], claims=read.matches)

    def _rows(self, read: Read, found: Any) -> list[Row]:
        if read.table is KEYS:
            return self._key_rows(read, found)
        if read.by is QUEUE_ORDER:
            return [
                (s, n, *read.matches[0], None, place, terms, *rest) for s, n, terms, place, *rest in found
            ]
        if read.table is TICKETS:
            return [(s, n, key, None, None, place, terms, *rest) for key, s, n, terms, place, *rest in found]
        if read.table is PAGES:
            return [(*read.matches[0], time, to_json(entries)) for time, entries in sorted(found)]
        if read.table is CURSORS:
            return [(*read.matches[0], found)] if found else []
        return [(name_id, key_id, None, None, *claim, None) for name_id, key_id, *claim in found[-1]]

    def _key_rows(self, read: Read, found: dict[str, list[Any]]) -> list[Row]:
        rows: list[Row] = []
        for (key_id,), count in zip(read.matches, read.ahead, strict=True):
            if key_id in found:
                key, state, holders, timed_holders, waiters, first_holders, first_waiters = found[key_id]
                rows.append((key_id, None, key, holders, timed_holders, waiters, state, None))
                if first_holders:
                    self._read_ahead[key_id, True, count] = first_holders
                if first_waiters:
                    self._read_ahead[key_id, False, count] = first_waiters
        return rows

    def _queue_rows(
        self, transaction: Transaction, revisions: Any, sessions: Any, keys: Any, tickets: Any
    ) -> list[list[Row]]:
        """Only a sender's answer or mail is fetched. Any other mail is blanks, as only its length is used."""
        session_rows: list[Row] = []
        self._mail_lengths = {}
        for *lease, batch, length, unsent in sessions:
            self._mail_lengths[lease[1]] = length
            is_mail = transaction.senders.get(lease[1]) == batch + 1
            session_rows.append((*lease, batch, *(("", unsent) if is_mail else (unsent or "", " " * length))))
        return [
            [(shard, last_token) for shard, _, last_token in revisions],
            session_rows,
            self._key_rows(transaction.reads[2], keys),
            self._rows(transaction.reads[3], tickets),
        ]

    def _write(
        self, transaction: Transaction, changes: Changes, now: int, revisions: Any, messages: Sequence[Any]
    ) -> str:
        select, put, delete = self._database.select, changes.put, changes.delete
        most = max((count for each in changes.forget.values() for _, count in each), default=0)
        if SESSIONS in put:
            rows = self._queue_writes(transaction, changes, revisions)
            if messages:  # Earlier editions publish them only if `mails` is given.
                rows |= {"mails": rows["mails"] or [], "messages": messages}
            return select("write_queues", as_of=now, most_forgotten=most, **rows)
        if transaction.shards:
            claims = {"claims": put[CLAIMS], "dropped_claims": delete[CLAIMS]}
            return select("write_claims", shards=revisions, as_of=now, most_forgotten=most, **claims)
        cursors = [*put[CURSORS], *((name_id, "") for (name_id,) in delete[CURSORS])]
        return "; ".join(select("cursor", of_name=name_id, moved_to=key_id) for name_id, key_id in cursors)

    def _queue_writes(self, transaction: Transaction, changes: Changes, revisions: Any) -> dict[str, Any]:
        put, delete = changes.put, changes.delete
        tokens = {row[0]: row[1] for row in put[SHARDS]}
        shards = [(shard, revision, tokens.get(shard, token)) for shard, revision, token in revisions]
        # Naming a shard has its expired rows deleted. Those of records have no revision to check.
        shards += [(shard, 0, 0) for shard, _ in changes.forget[KEYS] if shard not in transaction.shards]
        sessions, mails = [], []
        for shard, session, owner, channel, expires_at, is_abandoned, batch, answer, mail in put[SESSIONS]:
            if session in transaction.senders:
                sessions.append((shard, session, owner, channel, expires_at, batch, answer))
            else:
                mails.append((shard, session, mail[self._mail_lengths[session] :], bool(is_abandoned)))
        # A page is replaced by dropping it first.
        pages = [*delete[PAGES], *(row[:3] for row in put[PAGES])]
        rows = {
            "shards": shards,
            "sessions": sessions,
            "mails": mails,
            "messages": None,
            "dropped_sessions": delete[SESSIONS],
            "keys": put[KEYS],
            "dropped_keys": [key_id for (key_id,) in delete[KEYS]],
            "tickets": put[TICKETS],
            "dropped_tickets": delete[TICKETS],
            "pages": put[PAGES],
            "dropped_pages": [
                (*ids[:2], *(ids[2:] * 2 or ("-Infinity", "Infinity"))) for ids in map(tuple, pages)
            ],
        }
        # The server parses a NULL faster than it fills in a default.
        return {name: each or None for name, each in rows.items()}


def _with_counts(keys: Read) -> list[tuple[str, int]]:
    return [(key_id, count) for (key_id,), count in zip(keys.matches, keys.ahead, strict=True)]
