"""The claims of unique jobs. A claim's position is its key's id, whose first digit picks its shard."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from keyedlock._api.errors import BackendError
from keyedlock._api.portable import encode_key
from keyedlock._remote.client.batches import SHARDS
from keyedlock._remote.client.link import Link, StoreBatchers
from keyedlock._remote.client.stored_claim import StoredClaim
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._remote.server.store import CLAIMS, CURSORS, Changes, Connection, Read, Row, Transaction, id_of
from keyedlock._remote.server.thread import OperationCodec, Query, commit, run_queries
from keyedlock._unique.store import Page, Record

FIRST_CLAIM_SHARD = SHARDS

_CLAIMS_PER_CALL = 1000


class _Change(NamedTuple):
    """`apply` takes the claim and the time, and returns the claim to keep and the answer. A read has none."""

    name: str
    claim_id: tuple[str, str]
    apply: Callable[[StoredClaim | None, int], tuple[StoredClaim | None, Any]] | None


class StoreClaims:
    """See `ClaimStore`."""

    def __init__(self, get_link: Callable[[], Link], name: str) -> None:
        self._name = ascii(str.__str__(name))
        self._name_id = id_of(self._name)
        self._changes: StoreBatchers[_Change] = StoreBatchers(
            get_link, lambda shard: OperationCodec(_apply_changes)
        )
        self._queries: StoreBatchers[Query] = StoreBatchers(
            get_link, lambda shard: OperationCodec(run_queries)
        )

    def take(
        self, key: Hashable, job_id: Hashable, *, ttl: float | None, run: int, ended_run: int
    ) -> asyncio.Future[Record]:
        text, job = encode_key(key), encode_key(job_id)
        ttl_us = 0 if ttl is None else max(1, round(ttl * MICROSECONDS))

        def read(answer: tuple[int, StoredClaim]) -> Record:
            now, claim = answer
            return claim.record(id_of(text), now, {job: job_id, text: key})

        take = functools.partial(_take, text, job, ttl_us, run, ended_run)
        return self._change(text, take, read=read, wait=False)

    async def read(self, key: Hashable) -> Record | None:
        text = encode_key(key)
        now, claim = await self._change(text, None)
        return None if claim is None else claim.record(id_of(text), now, {text: key})

    async def remove(self, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0) -> bool:
        removal = functools.partial(_remove, encode_key(job_id), version, run)
        return bool((await self._change(encode_key(key), removal))[1])

    async def page(self, cursor: str, limit: int) -> Page:
        records: list[Record] = []
        damaged: list[str] = []
        while limit:
            wanted = min(limit, _CLAIMS_PER_CALL)
            now, rows = await self._read(
                Read(CLAIMS, CLAIMS.primary_key, [(self._name_id,)], (cursor,), wanted)
            )
            for row in rows:
                cursor = row[1]
                try:
                    records.append(_claim_of(row).record(cursor, now, {}))
                except BackendError:
                    damaged.append(f"{self._name} {cursor}")
            if len(rows) < wanted:
                return Page(records, "", damaged)
            limit -= wanted
        return Page(records, cursor, damaged)

    async def load_cursor(self) -> str:
        _, rows = await self._read(Read(CURSORS, CURSORS.primary_key, [(self._name_id,)]))
        return str(rows[0][1]) if rows else ""

    async def save_cursor(self, cursor: str) -> None:
        changes = Changes()
        if cursor:
            changes.put[CURSORS].append((self._name_id, cursor))
        else:
            changes.delete[CURSORS].append((self._name_id,))
        await self._queries.for_shard(0).ask(functools.partial(commit, [], changes))

    def _change(self, key: str, apply: Any, **options: Any) -> asyncio.Future[Any]:
        change = _Change(self._name, (self._name_id, id_of(key)), apply)
        return self._changes.for_shard(_shard_of(change.claim_id)).ask(change, **options)

    def _read(self, read: Read) -> Awaitable[tuple[int, list[Row]]]:
        return self._queries.for_shard(0).ask(functools.partial(_read_alone, read))


def _read_alone(read: Read, connection: Connection) -> tuple[int, list[Row]]:
    """Return the time and the rows."""
    found: list[tuple[int, list[Row]]] = []
    connection.transact(
        Transaction([], [read], lambda now, rows: found.append((now, rows[0])), is_read_only=True)
    )
    return found[-1]


def _claim_of(row: Row) -> StoredClaim:
    return StoredClaim(*row[4:10])


def _take(
    key: str, job_id: str, ttl: int, run: int, ended_run: int, claim: StoredClaim | None, now: int
) -> tuple[StoredClaim, StoredClaim]:
    if claim is not None:
        # One job has one hold at a time, so a later run proves that the earlier one has ended.
        has_ended = claim.run in (0, ended_run) or (claim.job_id == job_id and run > claim.run)
        if has_ended and 0 < claim.expires_at <= now:
            claim = None
        elif claim.job_id != job_id:
            return claim, claim
    claim = claim or StoredClaim(key, job_id, 0, now, 0, 0)
    claim = claim._replace(
        version=max(now, claim.version + 1),
        expires_at=now + ttl if ttl else claim.expires_at if run else 0,
        run=max(run, 0 if claim.run == ended_run else claim.run),
    )
    return claim, claim


def _remove(
    job_id: str, version: int, run: int, claim: StoredClaim | None, now: int
) -> tuple[StoredClaim | None, bool]:
    if claim is not None and claim.job_id == job_id and (claim.version == version or claim.run == run > 0):
        return None, True
    return claim, False


def _apply_changes(connection: Connection, changes: list[_Change]) -> list[Any]:
    """Return the store's time and the answer for each change."""
    shards = sorted({_shard_of(change.claim_id) for change in changes if change.apply is not None})
    answers: list[Any] = []

    def decide(now: int, rows: list[list[Row]]) -> Changes | None:
        claims: dict[tuple[str, str], StoredClaim | None] = {
            (row[0], row[1]): _claim_of(row) for row in rows[0]
        }
        names = {}
        answers.clear()
        for name, claim_id, apply in changes:
            answer = before = claims.get(claim_id)
            if apply is not None:
                claims[claim_id], answer = apply(before, now)
                if claims[claim_id] is not before:
                    names[claim_id] = name
            answers.append((now, answer))
        if not shards:
            return None
        # Commit even if nothing changed, so that a delayed commit from an earlier attempt conflicts.
        writes = Changes(is_durable=bool(names))
        writes.forget[CLAIMS] = [(shard, 20 + 2 * len(changes)) for shard in shards]
        for claim_id, name in names.items():
            if (claim := claims[claim_id]) is None:
                writes.delete[CLAIMS].append(claim_id)
            else:
                forget_at = None if claim.run else claim.expires_at or None
                writes.put[CLAIMS].append((*claim_id, _shard_of(claim_id), name, *claim, forget_at))
        return writes

    read = Read(CLAIMS, CLAIMS.primary_key, list({change.claim_id for change in changes}))
    connection.transact(Transaction(shards, [read], decide, is_read_only=not shards))
    return answers


def _shard_of(claim_id: tuple[str, str]) -> int:
    return FIRST_CLAIM_SHARD + int(claim_id[1][0], 16)
