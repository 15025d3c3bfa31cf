"""Claims in this process. They outlive the event loop that made them."""

import asyncio
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from sortedcontainers import SortedDict, SortedList

from keyedlock._kernel.engine import tokens
from keyedlock._unique.store import Page, Record

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # Odd, so that multiplying by it never gives two claims one position.


@dataclass(slots=True)
class _Claim:
    key: Hashable
    job_id: Hashable
    position: str
    claimed_at: float
    changed_at: float = 0.0
    version: int = 0
    run: int = 0
    expires_at: float | None = None
    is_new: bool = False

    def record(self, now: float) -> Record:
        age, unchanged_for = max(0.0, now - self.claimed_at), max(0.0, now - self.changed_at)
        ttl_left = None if self.expires_at is None else self.expires_at - now
        return Record(
            self.key,
            self.job_id,
            self.version,
            self.run,
            age,
            unchanged_for,
            ttl_left,
            self.position,
            self.is_new,
        )


class MemoryClaims:
    """See `ClaimStore`."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Claim] = {}
        self._by_position: SortedDict[str, _Claim] = SortedDict()
        self._expiries: SortedList[tuple[float, str]] = SortedList()
        self._cursor = ""
        self.anchor: set[MemoryClaims] = set()  # Holds `self` while there are claims. See `ByName`.

    def take(
        self, key: Hashable, job_id: Hashable, *, ttl: float | None, run: int, ended_run: int
    ) -> asyncio.Future[Record]:
        taken = asyncio.get_running_loop().create_future()
        taken.set_result(self._take(key, job_id, ttl, run, ended_run))
        return taken

    def _take(self, key: Hashable, job_id: Hashable, ttl: float | None, run: int, ended_run: int) -> Record:
        now = self._drop_lapsed()
        claim = self._by_key.get(key)
        if claim is not None:
            has_ended = claim.run in (0, ended_run) or (claim.job_id == job_id and run > claim.run)
            if has_ended and claim.expires_at is not None and claim.expires_at <= now:
                self._drop(claim)
                claim = None
            elif claim.job_id != job_id:
                return claim.record(now)
        if claim is None:
            position = f"{next(tokens) * _HASH_MULTIPLIER % 2**64:016x}"
            claim = self._by_key[key] = self._by_position[position] = _Claim(key, job_id, position, now)
            self.anchor.add(self)
        self._forget_expiry(claim)
        claim.is_new = not claim.version
        claim.version, claim.changed_at = next(tokens), now
        claim.run = max(run, 0 if claim.run == ended_run else claim.run)
        if ttl is not None or not run:
            claim.expires_at = None if ttl is None else now + ttl
        if claim.expires_at is not None and not claim.run:
            self._expiries.add((claim.expires_at, claim.position))
        return claim.record(now)

    async def read(self, key: Hashable) -> Record | None:
        now = self._drop_lapsed()
        claim = self._by_key.get(key)
        return None if claim is None else claim.record(now)

    async def remove(self, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0) -> bool:
        claim = self._by_key.get(key)
        if claim is None or claim.job_id != job_id or not (claim.version == version or claim.run == run > 0):
            return False
        self._drop(claim)
        return True

    async def page(self, cursor: str, limit: int) -> Page:
        now = self._drop_lapsed()
        positions = itertools.islice(self._by_position.irange(cursor, inclusive=(False, True)), limit)
        records = [self._by_position[position].record(now) for position in positions]
        return Page(records, records[-1].position if len(records) == limit else "")

    async def load_cursor(self) -> str:
        return self._cursor

    async def save_cursor(self, cursor: str) -> None:
        self._cursor = cursor

    def _drop_lapsed(self) -> float:
        """Drop the claims that have lapsed, and return the current time."""
        now = asyncio.get_running_loop().time()
        while self._expiries and self._expiries[0][0] <= now:
            self._drop(self._by_position[self._expiries[0][1]])
        return now

    def _drop(self, claim: _Claim) -> None:
        self._forget_expiry(claim)
        del self._by_key[claim.key], self._by_position[claim.position]
        if not self._by_key:
            self.anchor.clear()

    def _forget_expiry(self, claim: _Claim) -> None:
        if claim.expires_at is not None:
            self._expiries.discard((claim.expires_at, claim.position))
