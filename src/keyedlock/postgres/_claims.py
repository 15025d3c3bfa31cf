"""The claims of unique jobs. A claim's position is its key's id, whose first digit picks its shard."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from keyedlock._api.errors import BackendError
from keyedlock._api.events import logger
from keyedlock._api.portable import encode_key
from keyedlock._remote.client.batches import SHARDS
from keyedlock._remote.client.link import Link, StoreBatchers
from keyedlock._remote.client.stored_claim import StoredClaim
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._unique.store import Page, Record
from keyedlock.postgres._connection.database import Database
from keyedlock.postgres._connection.thread import OperationCodec, Query, run_queries
from keyedlock.postgres._schema import id_of

FIRST_CLAIM_SHARD = SHARDS

_CLAIMS_PER_CALL = 1000


class _Change(NamedTuple):
    """`apply` takes the claim and the time, and returns the claim to keep and the answer. A read has none."""

    name: str
    claim_id: tuple[str, str]
    apply: Callable[[StoredClaim | None, int], tuple[StoredClaim | None, Any]] | None


class PostgresClaims:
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

        return self._change(text, functools.partial(_take, text, job, ttl_us, run, ended_run), read)

    async def read(self, key: Hashable) -> Record | None:
        text = encode_key(key)
        now, claim = await self._change(text, None)
        return None if claim is None else claim.record(id_of(text), now, {text: key})

    async def remove(self, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0) -> bool:
        removal = functools.partial(_remove, encode_key(job_id), version, run)
        return bool((await self._change(encode_key(key), removal))[1])

    async def page(self, cursor: str, limit: int) -> Page:
        records: list[Record] = []
        while limit:
            wanted = min(limit, _CLAIMS_PER_CALL)
            now, rows = await self._call("page_of_claims", after=cursor, most=wanted)
            for _, cursor, *fields in rows:
                try:
                    records.append(StoredClaim(*fields).record(cursor, now, {}))
                except BackendError:
                    logger.warning("Passed over the damaged claim %a.", f"{self._name} {cursor}")
            if len(rows) < wanted:
                return Page(records, "")
            limit -= wanted
        return Page(records, cursor)

    async def load_cursor(self) -> str:
        return str(await self._call("cursor"))

    async def save_cursor(self, cursor: str) -> None:
        await self._call("cursor", moved_to=cursor)

    def _change(self, key: str, apply: Any, read: Callable[[Any], Any] | None = None) -> asyncio.Future[Any]:
        return self._changes.for_shard(0).ask(
            _Change(self._name, (self._name_id, id_of(key)), apply), read=read
        )

    def _call(self, function: str, **arguments: object) -> Awaitable[Any]:
        return self._queries.for_shard(0).ask(
            lambda database: database.call_alone(function, of_name=self._name_id, **arguments)
        )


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


def _apply_changes(database: Database, changes: list[_Change]) -> list[Any]:
    """Return the server's time and the answer for each change."""
    shards = sorted({_shard_of(change.claim_id) for change in changes if change.apply is not None})

    def decide(rows: Any) -> tuple[str | None, list[Any]]:
        now, revisions, found = rows
        claims: dict[tuple[str, str], StoredClaim | None] = {
            (row[0], row[1]): StoredClaim(*row[2:]) for row in found
        }
        names, answers = {}, []
        for name, claim_id, apply in changes:
            answer = before = claims.get(claim_id)
            if apply is not None:
                claims[claim_id], answer = apply(before, now)
                if claims[claim_id] is not before:
                    names[claim_id] = name
            answers.append((now, answer))
        if not shards:
            return None, answers
        # Write even if nothing changed. That raises the revision, so a delayed write from an earlier attempt
        # fails.
        write = database.select(
            "write_claims",
            shards=revisions,
            as_of=now,
            most_forgotten=20 + 2 * len(changes),
            claims=[(*i, _shard_of(i), name, *claim) for i, name in names.items() if (claim := claims[i])],
            dropped_claims=[claim_id for claim_id in names if claims[claim_id] is None],
        )
        return write, answers

    read = database.select("read_claims", shards=shards, claims=[change.claim_id for change in changes])
    return database.transact(shards, read, decide)


def _shard_of(claim_id: tuple[str, str]) -> int:
    return FIRST_CLAIM_SHARD + int(claim_id[1][0], 16)
