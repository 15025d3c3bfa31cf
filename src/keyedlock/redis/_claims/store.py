"""Claims on Redis. Their layout, in docs/internals/storage/claims.md, is stored and so cannot change."""

import asyncio
import functools
import json
import re
import secrets
import zlib
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from keyedlock._admission.stored import to_json
from keyedlock._api.errors import BackendError
from keyedlock._api.portable import decode_key, encode_key
from keyedlock._remote.client.batches import SHARDS
from keyedlock._remote.client.link import Link, StoreBatchers
from keyedlock._remote.client.stored_claim import DAMAGED_CLAIM, StoredClaim
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._unique.store import Page, Record
from keyedlock.redis._connection.scripts import Script, ScriptCall, UnbatchedCalls, redis_key
from keyedlock.redis._eviction_guard import refusal_on

ClaimOperation: TypeAlias = tuple[str, ...]

_CLAIMS_SCRIPT = Script(__package__, "claims")
_ATTEMPTS_TO_VOID = 100

_CURSOR_SCRIPT = Script(__package__, "cursor")
_CLAIMS_PER_CALL = 250
_NAME = re.compile(r"""'(\\.|[^\\'])*'|"(\\.|[^\\"])*\"""")


class ClaimCodec:
    """See `StoreCodec`. Each answer is the server's time and what the operation returned."""

    def __init__(self, prefix: str, shard: int, refusal: Callable[[], str | None]) -> None:
        self._refusal = refusal
        self._keys = tuple(
            redis_key(prefix, shard, f"claims{part}") for part in ("", ":index", ":expiries", ":void")
        )
        self._unanswered: list[str] = []
        self._has_rights = self._checks_rights = False

    def encode(self, operations: list[ClaimOperation], now: float) -> ScriptCall:
        names = {operation[0] for operation in operations}
        attempt, earlier = secrets.token_urlsafe(9), list(self._unanswered)
        if "take" in names:
            # When the list is full, keep the oldest attempts: those are the likeliest to be still in flight.
            self._unanswered[_ATTEMPTS_TO_VOID - 1 :] = [attempt]
        self._checks_rights = not self._has_rights and not names.isdisjoint(("take", "remove"))
        # While a slot migrates, a call can run only if all the keys that it names exist.
        keys = self._keys if self._unanswered else self._keys[:3]
        header = [attempt, earlier, self._checks_rights, self._refusal() or False]
        return ScriptCall(_CLAIMS_SCRIPT, keys, [to_json(header), to_json(operations)])

    def decode(self, reply: bytes, now: float) -> list[Any]:
        self._unanswered.clear()
        self._has_rights |= self._checks_rights
        server_time, *answers = json.loads(reply.decode(errors="replace"))
        return [(server_time, answer) if ok else BackendError(answer) for ok, answer in answers]


class RedisClaims:
    """See `ClaimStore`. A position is `<CRC32 of the key> <key>`, and its first digit is the shard."""

    def __init__(self, get_link: Callable[[], Link], prefix: str, name: str) -> None:
        self._name = ascii(str.__str__(name))
        self._batchers = StoreBatchers(
            get_link, lambda shard: ClaimCodec(prefix, shard, refusal_on(get_link(), shard))
        )
        self._calls = UnbatchedCalls(get_link)
        self._cursors_key = redis_key(prefix, 0, "claims:cursors")

    def take(
        self, key: Hashable, job_id: Hashable, *, ttl: float | None, run: int, ended_run: int
    ) -> asyncio.Future[Record]:
        position, job = _position_of(key), encode_key(job_id)
        ttl_us = 0 if ttl is None else max(1, round(ttl * MICROSECONDS))
        read = functools.partial(_read_taken, position, key, job, job_id)
        return self._ask("take", position, job, str(ttl_us), str(run), str(ended_run), read=read, wait=False)

    async def read(self, key: Hashable) -> Record | None:
        position = _position_of(key)
        now, claim = await self._ask("read", position)
        return _read_record(position, claim, now, {position[9:]: key}) if claim else None

    async def remove(self, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0) -> bool:
        _, was_there = await self._ask(
            "remove", _position_of(key), encode_key(job_id), str(version), str(run)
        )
        return bool(was_there)

    async def page(self, cursor: str, limit: int) -> Page:
        records: list[Record] = []
        damaged: list[str] = []
        shard = _shard_at(cursor)
        while limit and shard < SHARDS:
            wanted = min(limit, _CLAIMS_PER_CALL)
            # "!" is the character after the space that ends the name.
            now, found = await self._range(shard, f"({self._name} {cursor}", f"({self._name}!", wanted)
            for claim_id, claim in found:
                cursor = claim_id.removeprefix(f"{self._name} ")
                try:
                    records.append(_read_record(cursor, claim, now, {}))
                except BackendError:
                    damaged.append(claim_id)
            limit -= len(found)
            shard += len(found) < wanted
        return Page(records, cursor if shard < SHARDS else "", damaged)

    async def load_cursor(self) -> str:
        return await self._cursor()

    async def save_cursor(self, cursor: str) -> None:
        await self._cursor(cursor)

    async def all_names(self) -> list[str]:
        """Return every name that has claims under the prefix, at one call per name and shard."""
        names: set[str] = set()
        for shard in range(SHARDS):
            after = "-"
            while found := (await self._range(shard, after, "+", 1))[1]:
                claim_id = found[0][0]
                if (name := _NAME.match(claim_id)) is None:
                    after = f"({claim_id}"
                else:
                    names.add(str(decode_key(name[0])))
                    after = f"[{name[0]}!"
        return sorted(names)

    def _ask(self, operation: str, position: str, *arguments: str, **options: Any) -> asyncio.Future[Any]:
        batcher = self._batchers.for_shard(_shard_at(position))
        return batcher.ask((operation, f"{self._name} {position}", *arguments), **options)

    async def _range(
        self, shard: int, first: str, last: str, limit: int
    ) -> tuple[int, list[tuple[str, str]]]:
        now, found = await self._batchers.for_shard(shard).ask(("range", first, last, str(limit)))
        return now, list(zip(found[::2], found[1::2], strict=True)) if found else []

    async def _cursor(self, *new: str) -> str:
        # The position of a damaged claim need not be ASCII. Any text near it will do.
        arguments = [self._name, *(each.encode("ascii", "replace").decode() for each in new)]
        return await self._calls.run(_CURSOR_SCRIPT, 0, [self._cursors_key], *arguments)


def _position_of(key: Hashable) -> str:
    text = encode_key(key)
    return f"{zlib.crc32(text.encode('ascii')):08x} {text}"


def _shard_at(position: str) -> int:
    return max(0, "0123456789abcdef".find(position[:1]))


def _read_taken(position: str, key: Hashable, job: str, job_id: Hashable, answer: tuple[int, str]) -> Record:
    now, claim = answer
    return _read_record(position, claim, now, {job: job_id, position[9:]: key})


def _read_record(position: str, claim: str, now: int, known: dict[str, Hashable]) -> Record:
    try:
        version, claimed_at, expires_at, run, job_id = claim.split(" ", 4)
        stored = StoredClaim(position[9:], job_id, *map(int, (version, claimed_at, expires_at, run)))
    except ValueError:
        raise BackendError(DAMAGED_CLAIM) from None
    return stored.record(position, now, known)
