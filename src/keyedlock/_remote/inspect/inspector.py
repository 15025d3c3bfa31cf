"""What the `keyedlock` command asks of a server, and the views that it gets back.

The views' fields are the command's JSON: see docs/internals/details/inspector.md. A name is the one that a
backend sees, and a key or a job id is the text that `encode_key` writes.
"""

import contextlib
import functools
import heapq
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from keyedlock._api.errors import BackendError
from keyedlock._api.keys import backend_name
from keyedlock._api.portable import decode_key, encode_key
from keyedlock._remote.client.batches import SHARDS, shard_of
from keyedlock._remote.client.keyspace import RemoteKeyspace
from keyedlock._remote.client.link import Link
from keyedlock._unique.store import ClaimStore, Record

_STRING_OR_MARK = re.compile(r"""'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|[(),]""")

# Prefixes of the names of the locks that keyedlock takes for a user's object. The object's name follows.
_READ_WRITE = "$rw:"
INNER_NAMES = ("$commands:", "$unique:", "$reaper:", _READ_WRITE)
_ROWS_IN_A_LISTING = 10

# A stored text, its numbers of holders and of waiters or -1 if they cannot be read, and a persistent
# reservoir's id or "".
ScanRow: TypeAlias = tuple[str, int, int, str]
Lapse: TypeAlias = Literal["lease", "max_hold"] | None


@dataclass
class HolderView:
    fencing_token: int
    host: str | None
    pid: int | None
    age: float
    weight: int
    lapsed: Lapse
    label: str | None = None


@dataclass
class WaiterView:
    host: str | None
    pid: int | None
    weight: int
    cost: int
    priority: float
    lapsed: Lapse
    label: str | None = None
    waited: float | None = None


@dataclass
class RateView:
    kind: str
    period: float | None
    per_call: bool
    limit: int | None
    fresh_in: float | None
    used: float | None = None
    left: int | None = None
    refill_in: float | None = None
    stale: bool = False
    remaining: int | None = None
    resets_in: float | None = None


@dataclass
class KeyView:
    name: str
    key: str
    holder_count: int
    waiter_count: int
    slots_used: int
    slots: int | None
    paused_for: float | None
    holders: list[HolderView]
    waiters: list[WaiterView]
    rates: list[RateView]
    job_count: int = 0
    job_ids: list[str] = field(default_factory=list)
    slowed: float = 0.0
    recovers_in: float | None = None

    @property
    def is_fresh(self) -> bool:
        is_in_use = self.holder_count or self.waiter_count or self.job_count
        return not (is_in_use or self.paused_for or self.rates or self.recovers_in)


@dataclass
class ClaimView:
    name: str
    key: str
    job_id: str
    state: Literal["claimed", "running", "lapsed"]
    age: float
    ttl_left: float | None
    runner: HolderView | None


@dataclass
class NameView:
    name: str
    key_count: int = 0
    holder_count: int = 0
    waiter_count: int = 0


@dataclass
class BacklogView:
    name: str
    backlog: int


@dataclass
class Listing:
    names: list[NameView] = field(default_factory=list)
    keys: list[KeyView] = field(default_factory=list)
    claims: list[ClaimView] = field(default_factory=list)
    commands: list[BacklogView] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


@dataclass(slots=True)
class KeySummary:
    """What a scan saw of a key. It is kept small, as there may be a million."""

    name: str
    key: str
    holders: int = 0
    waiters: int = 0
    persistent_rates: frozenset[str] = frozenset()
    job_ids: set[str] | None = None

    @property
    def text(self) -> str:
        return f"({self.name!a},{self.key})"


def _split_text(text: str) -> tuple[str | None, str, str | None]:
    """Return the name, key and job id in a stored text, or no name. It is far quicker than `decode_key`."""
    depth, cuts = 0, [0]
    for mark in _STRING_OR_MARK.finditer(text):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth == 1 and mark[0] == ",":
            cuts.append(mark.start())
    if depth or len(cuts) not in (2, 3) or not (text.isascii() and text.isprintable() and text[-1] == ")"):
        return None, "", None
    name, key, *job_id = (text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], -1], strict=True))
    return _read_name(name), key, job_id[0] if job_id else None


@functools.lru_cache(1000)
def _read_name(text: str) -> str | None:
    try:
        name = decode_key(text)
    except ValueError:
        return None
    return name if isinstance(name, str) else None


class Inspector(ABC):
    """Reads over `link`. Only `keys_to_change`, `reset` and `claims_to_change` can write."""

    def __init__(
        self, link: Link, link_for_writing: Callable[[], contextlib.AbstractAsyncContextManager[Link]]
    ) -> None:
        self._link = link
        self._link_for_writing = link_for_writing

    @abstractmethod
    def _scan_rows(self, shard: int, prefixes: Sequence[str]) -> AsyncIterator[ScanRow]:
        """Yield a row for each of the shard's stored texts that starts with one of `prefixes`."""

    @abstractmethod
    async def _view_keys(self, summaries: list[KeySummary], rows: int) -> dict[str, KeyView]:
        """Return keys by their text, with up to `rows` holders and waiters. A damaged one is left out."""

    @abstractmethod
    def _claim_store(self, link: Link, name: str) -> ClaimStore: ...

    @abstractmethod
    async def _names_with_claims(self) -> list[str]: ...

    @abstractmethod
    async def _backlogs(self) -> dict[str, int]:
        """Return the number of unfinished commands in each queue."""

    async def listing(self, name: str | None, limit: int) -> Listing:
        """Return up to `limit` each of names, keys, claims and command queues, the busiest first."""
        listing, damaged = Listing(), set[str]()
        await self._list_keys(listing, name, limit, damaged)
        await self._list_claims(listing, name, limit, damaged)
        backlogs = sorted((await self._backlogs()).items(), key=lambda each: -each[1])
        queues = [BacklogView(backend_name(queue), backlog) for queue, backlog in backlogs]
        queues = [queue for queue in queues if name in (None, queue.name)]
        listing.commands = queues[:limit]
        listing.truncated += ["commands"] * (len(queues) > limit)
        listing.damaged += map(_damage, sorted(damaged))
        return listing

    async def name_in_use(self, name: str, key: Hashable) -> str:
        """Return `name`, unless the key is in use only under the `ReadWriteLock` of that name."""
        if name.startswith(INNER_NAMES) or not (await self.key(name, key, 1)).is_fresh:
            return name
        inner = _READ_WRITE + _users_name(name)
        return name if (await self.key(inner, key, 1)).is_fresh else inner

    async def key(self, name: str, key: Hashable, rows: int) -> KeyView:
        """Return a key with up to `rows` of its holders, waiters and job ids."""
        wanted, damaged = KeySummary(name, encode_key(key)), set[str]()
        seen = await self._scan(shard_of(wanted.text), [wanted.text, f"{wanted.text[:-1]},"], damaged)
        views = await self._read(seen or [wanted], rows, damaged)
        _refuse_damaged(damaged)
        return views[wanted.text]

    async def claim(self, name: str, key: Hashable) -> ClaimView | None:
        if name.startswith(INNER_NAMES):
            return None
        record = await self._claims(name).read(key)
        if record is None:
            return None
        damaged = set[str]()
        [claim] = await self._view_claims(name, [record], damaged)
        _refuse_damaged(damaged)
        return claim

    async def reset(self, name: str, key: Hashable) -> None:
        """See `Limiter.reset`."""
        text = KeySummary(name, encode_key(key)).text
        seen = await self._scan(shard_of(text), [text], set())
        async with self.keys_to_change(name) as keyspace:
            await keyspace.reset(key, [rate_id for each in seen for rate_id in each.persistent_rates])

    @contextlib.asynccontextmanager
    async def keys_to_change(self, name: str) -> AsyncIterator[RemoteKeyspace]:
        async with self._link_for_writing() as link:
            yield RemoteKeyspace(lambda loop: link, name, lambda key, holder: None)

    @contextlib.asynccontextmanager
    async def claims_to_change(self, name: str) -> AsyncIterator[ClaimStore]:
        async with self._link_for_writing() as link:
            yield self._claim_store(link, _users_name(name))

    def _claims(self, name: str) -> ClaimStore:
        return self._claim_store(self._link, _users_name(name))

    async def _scan(self, shard: int, prefixes: Sequence[str], damaged: set[str]) -> list[KeySummary]:
        """Return the shard's keys whose text, or whose job id's, starts with one of `prefixes`.

        Here and below, the text of a key that cannot be read is added to `damaged`, and it is passed over.
        """
        seen: dict[tuple[str, str], KeySummary] = {}
        async for text, holders, waiters, rate_id in self._scan_rows(shard, prefixes):
            name, key, job_id = _split_text(text)
            if name is None or min(holders, waiters) < 0:
                damaged.add(text)
                continue
            summary = seen.get((name, key)) or seen.setdefault((name, key), KeySummary(name, key))
            if job_id is not None:
                summary.job_ids = summary.job_ids or set()
                summary.job_ids.add(job_id)
            elif rate_id:
                summary.persistent_rates |= {rate_id}
            else:
                summary.holders, summary.waiters = holders, waiters
        return list(seen.values())

    async def _read(self, summaries: list[KeySummary], rows: int, damaged: set[str]) -> dict[str, KeyView]:
        views = await self._view_keys(summaries, rows)
        for summary in summaries:
            if view := views.get(summary.text):
                job_ids = sorted(summary.job_ids or ())
                view.job_count, view.job_ids = len(job_ids), job_ids[:rows]
            else:
                damaged.add(summary.text)
        return views

    async def _list_keys(self, listing: Listing, name: str | None, limit: int, damaged: set[str]) -> None:
        prefixes = [""]
        if name is not None:
            inner = [] if name.startswith(INNER_NAMES) else [each + _users_name(name) for each in INNER_NAMES]
            prefixes = [f"({each!a}," for each in (name, *inner)]
        totals: dict[str, NameView] = {}
        busiest: list[KeySummary] = []
        for shard in range(SHARDS):
            seen = await self._scan(shard, prefixes, damaged)
            for each in seen:
                total = totals.get(each.name) or totals.setdefault(each.name, NameView(each.name))
                total.key_count += 1
                total.holder_count += each.holders
                total.waiter_count += each.waiters
            busiest = heapq.nsmallest(
                limit, busiest + seen, key=lambda each: (-each.waiters, -each.holders, each.name, each.key)
            )
        views = await self._read(busiest, _ROWS_IN_A_LISTING, damaged)
        listing.keys = [view for each in busiest if (view := views.get(each.text)) and not view.is_fresh]
        # Every key that is listed has its name's totals beside it.
        listed = {each.name for each in busiest}
        kept = sorted(totals, key=lambda name: (name not in listed, name))[:limit]
        listing.names = [totals[name] for name in sorted(kept)]
        listing.truncated += ["names"] * (len(totals) > limit)
        listing.truncated += ["keys"] * (sum(total.key_count for total in totals.values()) > limit)

    async def _list_claims(self, listing: Listing, name: str | None, limit: int, damaged: set[str]) -> None:
        names = [name] if name is not None else map(backend_name, await self._names_with_claims())
        for each in names:
            cursor, has_more = "", not each.startswith(INNER_NAMES)
            while has_more:
                room = limit - len(listing.claims)
                page = await self._claims(each).page(cursor, room + 1)
                listing.damaged += [_damage(f"the claim {claim_id!a}") for claim_id in page.damaged]
                listing.claims += await self._view_claims(each, page.records[:room], damaged)
                if len(page.records) > room:
                    listing.truncated.append("claims")
                    return
                cursor, has_more = page.cursor, bool(page.cursor)

    async def _view_claims(self, name: str, records: list[Record], damaged: set[str]) -> list[ClaimView]:
        """A job is running for as long as it has its hold on `(key, job_id)`."""
        claims, run_lock = [], f"$unique:{_users_name(name)}"
        runs = [KeySummary(run_lock, encode_key((each.key, each.job_id))) for each in records]
        started = [run for run, record in zip(runs, records, strict=True) if record.run]
        holds = await self._read(started, 1, damaged)
        for run, record in zip(runs, records, strict=True):
            holders = holds[run.text].holders if run.text in holds else []
            runner = next((holder for holder in holders if not holder.lapsed), None)
            claims.append(
                ClaimView(
                    name,
                    encode_key(record.key),
                    encode_key(record.job_id),
                    "running" if runner else "lapsed" if record.is_overdue else "claimed",
                    record.age,
                    record.ttl_left,
                    runner,
                )
            )
        return sorted(claims, key=lambda claim: claim.key)


def _users_name(name: str) -> str:
    return name.removeprefix("$")


def _damage(text: str) -> str:
    return f"The stored record of {text} is damaged."


def _refuse_damaged(damaged: set[str]) -> None:
    if damaged:
        raise BackendError(_damage(min(damaged)))
