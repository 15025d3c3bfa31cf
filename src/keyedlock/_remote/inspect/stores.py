"""What the inspector reads from a `Store`. That changes nothing, so a read-only connection will do."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from keyedlock._admission.meters import Meter
from keyedlock._api.portable import decode_key
from keyedlock._api.rates import Bucket, Quota, Rate, Window
from keyedlock._remote.client.batches import shard_of
from keyedlock._remote.client.link import Link
from keyedlock._remote.client.senders import BACKEND_CLOSED
from keyedlock._remote.client.timing import MICROSECONDS, Timing
from keyedlock._remote.inspect.inspector import (
    HolderView,
    Inspector,
    KeySummary,
    KeyView,
    Lapse,
    RateView,
    ScanRow,
    WaiterView,
)
from keyedlock._remote.server.backend import StoreDriver
from keyedlock._remote.server.claims import StoreClaims
from keyedlock._remote.server.rows import UNREADABLE, StoredKey, StoredTicket
from keyedlock._remote.server.store import Connection, Row, Store, Transaction, id_of
from keyedlock._remote.server.thread import OperationCodec, Query, run_queries
from keyedlock._remote.server.transaction import Snapshot, first_reads
from keyedlock._unique.store import ClaimStore

# Seconds. Someone is waiting at a terminal.
TIMEOUT = 2
_KEYS_PER_SCAN = 5000
_KEYS_PER_READ = 100


@contextlib.asynccontextmanager
async def inspect(store: Store) -> AsyncIterator[Inspector]:
    async with _open_link(store, is_read_only=True) as link:
        yield _StoreInspector(store, link)


@contextlib.asynccontextmanager
async def _open_link(store: Store, *, is_read_only: bool) -> AsyncIterator[Link]:
    loop, timing = asyncio.get_running_loop(), Timing(lease=15, unavailable_after=TIMEOUT)
    driver = StoreDriver(loop, store, timing, is_read_only=is_read_only)
    link = Link(driver, loop, driver, timing, lambda key, holder: None)
    try:
        yield link
    finally:
        await link.aclose(BACKEND_CLOSED)


class _StoreInspector(Inspector):
    def __init__(self, store: Store, link: Link) -> None:
        super().__init__(link, lambda: _open_link(store, is_read_only=False))
        self._ask = link.new_batcher(0, OperationCodec[Query](run_queries)).ask

    async def _scan_rows(self, shard: int, prefixes: Sequence[str]) -> AsyncIterator[ScanRow]:
        after: str | None = ""
        while after is not None:
            rows = await self._ask(functools.partial(_scan_keys, shard, list(prefixes), after))
            for _, text, holders, waiters in rows:
                yield text, holders, waiters, ""
            after = rows[-1][0] if len(rows) == _KEYS_PER_SCAN else None

    async def _view_keys(self, summaries: list[KeySummary], rows: int) -> dict[str, KeyView]:
        views: dict[str, KeyView] = {}
        for start in range(0, len(summaries), _KEYS_PER_READ):
            views |= await self._ask(
                functools.partial(_read_keys, summaries[start : start + _KEYS_PER_READ], rows)
            )
        return views

    def _claim_store(self, link: Link, name: str) -> ClaimStore:
        return StoreClaims(lambda: link, name)

    async def _names_with_claims(self) -> list[str]:
        names = await self._ask(lambda connection: connection.claim_names())
        return sorted(str(decode_key(name)) for name in names)

    async def _backlogs(self) -> dict[str, int]:
        return {}


def _scan_keys(shard: int, prefixes: list[str], after: str, connection: Connection) -> list[Row]:
    return connection.scan_keys(shard, prefixes, after, _KEYS_PER_SCAN)


def _read_keys(summaries: list[KeySummary], rows: int, connection: Connection) -> dict[str, KeyView]:
    keys = {id_of(each.text): max(1, min(rows, 10)) for each in summaries}
    views: dict[str, KeyView] = {}

    def view(now: int, found: list[list[Row]]) -> None:
        snapshot = Snapshot(connection.read, keys, now, found)
        for summary in summaries:
            with contextlib.suppress(*UNREADABLE):
                views[summary.text] = _view_key(snapshot, summary, rows)

    reads = first_reads({shard_of(each.text) for each in summaries}, keys, [])
    connection.transact(Transaction([], reads, view, is_read_only=True))
    return views


def _view_key(snapshot: Snapshot, summary: KeySummary, rows: int) -> KeyView:
    key, now = snapshot.open_key(id_of(summary.text), summary.text), snapshot.now / MICROSECONDS
    sessions = snapshot.sessions[shard_of(summary.text)]

    def owner_of(ticket: StoredTicket) -> tuple[str | None, int | None, Lapse]:
        if (session := sessions.get(ticket.session)) is None:
            return None, None, "lease"
        host, _, pid = session.owner.rpartition(":")
        return host, int(pid), None if session.is_alive(snapshot.now) else "lease"

    def age_of(ticket: StoredTicket) -> float:
        return max(0, snapshot.now - ticket.since) / MICROSECONDS

    holders, waiters = [], []
    for ticket in sorted(key.holders.first(rows), key=lambda each: each.token):
        (host, pid, lapsed), terms = owner_of(ticket), ticket.terms
        lapsed = lapsed or ("max_hold" if ticket.order[0] <= snapshot.now else None)
        holders.append(HolderView(ticket.token, host, pid, age_of(ticket), terms.weight, lapsed, terms.label))
    for ticket in key.waiters.first(rows):
        (host, pid, lapsed), terms = owner_of(ticket), ticket.terms
        amounts = terms.weight, terms.cost, terms.priority
        waiters.append(WaiterView(host, pid, *amounts, lapsed, terms.label, age_of(ticket)))
    # Limits are stored only with tickets, so show those of the head waiter, or else of a holder.
    first = key.waiters.head or key.holders.head
    return KeyView(
        summary.name,
        summary.key,
        holder_count=len(key.holders),
        waiter_count=len(key.waiters),
        slots_used=key.rules.used,
        slots=first.terms.limits.slots if first else None,
        paused_for=_until(key.rules.paused_until, now) if key.is_paused(now) else None,
        holders=holders,
        waiters=waiters,
        rates=_view_rates(key, now),
        slowed=round(key.rules.slowed(now), 6),
        recovers_in=key.rules.learnt and (_until(key.rules.learnt.ends_at(), now) or None),
    )


def _view_rates(key: StoredKey, now: float) -> list[RateView]:
    meters: dict[str, Meter] = {i: m for i, m in sorted(key.rules.meters.items()) if m.forgettable_at() > now}
    allowances = {rate_id: meter.allowance(now) for rate_id, meter in meters.items()}
    stored, views = key.dump(now).get("meters", {}), []
    for rate_id, meter in meters.items():
        view = _view_rate(meter.rate, stored[rate_id], meter.forgettable_at(), now)
        view.remaining, view.resets_in = allowances[rate_id]
        if view.left is not None:
            view.left, view.refill_in = view.remaining or min(0, view.left), view.resets_in
        views.append(view)
    return views


def _view_rate(rate: Rate, stored: dict[str, Any], fresh_at: float, now: float) -> RateView:
    fresh_in = _until(fresh_at, now) if fresh_at < float("inf") else None
    view = RateView(stored["rate"]["kind"], None, rate.per_call, rate.n, fresh_in)
    if isinstance(rate, Window):
        view.period, view.used = rate.per, stored["used"]
    elif isinstance(rate, Bucket):
        # What is owed falls evenly until the bucket is full.
        still_owed = stored["owed"] * (fresh_at - max(now, stored["at"])) / (fresh_at - stored["at"] or 1)
        view.period, view.limit, view.used = rate.per, rate.burst, round(still_owed, 6)
    elif isinstance(rate, Quota):
        view.period, view.used = stored["end"] - stored["start"], stored["spent"]
    else:
        view.period, view.left = rate.every, stored["level"]
    return view


def _until(moment: float, now: float) -> float:
    return round(max(0.0, moment - now), 6)
