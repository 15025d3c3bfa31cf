"""The inspector on Redis. It reads in short script calls, so that it never holds up the server for long."""

import asyncio
import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from keyedlock._admission.stored import load_learnt, to_json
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
from keyedlock.redis import _queues
from keyedlock.redis._backend import RedisDriver
from keyedlock.redis._claims.store import RedisClaims
from keyedlock.redis._commands.finder import list_backlogs
from keyedlock.redis._connection.scripts import Script, UnbatchedCalls, redis_key

# Seconds. Someone is waiting at a terminal.
TIMEOUT = 4

_RATE_ID = re.compile(r"([wbr])(.+?)(c?)\+*")
_RATE_KINDS = {"w": "window", "b": "bucket", "r": "reservoir"}

_SCAN_SCRIPT = Script(_queues.__name__, "scan")
_VIEW_SCRIPT = Script(_queues.__name__, "view")
_KEYS_PER_CALL = 100
_ROWS_PER_CALL = 200


@contextlib.asynccontextmanager
async def open_link(url: str, prefix: str, *, is_read_only: bool) -> AsyncIterator[Link]:
    """Yield a link to the server at `url`, or to its whole cluster. A failure to connect is final.

    If it `is_read_only`, Redis itself refuses any write, so a replica or a user who may only read will do.
    """
    loop, timing = asyncio.get_running_loop(), Timing(lease=15, unavailable_after=TIMEOUT)
    driver = RedisDriver(loop, url, prefix, timing, is_read_only=is_read_only)
    link = Link(driver, loop, driver, timing, lambda key, holder: None)
    try:
        server = driver.transport.server
        try:
            (await server.connect(None, TIMEOUT)).retire()
        except Exception as error:
            raise server.translate(error) from None
        yield link
    finally:
        await link.aclose(BACKEND_CLOSED)


@contextlib.asynccontextmanager
async def inspect(url: str, prefix: str) -> AsyncIterator[Inspector]:
    async with open_link(url, prefix, is_read_only=True) as link:
        yield _RedisInspector(url, prefix, link)


class _RedisInspector(Inspector):
    def __init__(self, url: str, prefix: str, link: Link) -> None:
        super().__init__(link, lambda: open_link(url, prefix, is_read_only=False))
        self._prefix = prefix
        self._calls = UnbatchedCalls(lambda: link)

    async def _scan_rows(self, shard: int, prefixes: Sequence[str]) -> AsyncIterator[ScanRow]:
        for part, kind in ("state", "k"), ("kept", "r"):
            cursor = None
            while cursor != "0":
                cursor, *page = await self._run(_SCAN_SCRIPT, shard, [part], kind, cursor or "0", *prefixes)
                for row in page:
                    yield row

    async def _view_keys(self, summaries: list[KeySummary], rows: int) -> dict[str, KeyView]:
        by_shard, views = defaultdict(list), {}
        for summary in summaries:
            by_shard[shard_of(summary.text)].append(summary)
        for shard, pending in by_shard.items():
            while pending:
                requests = [
                    [each.text, [*each.persistent_rates], False, False] for each in pending[:_KEYS_PER_CALL]
                ]
                now, *answers = await self._read_page(shard, rows, requests)
                for summary, answer in zip(pending, answers, strict=False):
                    if view := await self._complete(shard, summary, answer, now, rows):
                        views[summary.text] = view
                del pending[: len(answers)]
        return views

    def _claim_store(self, link: Link, name: str) -> RedisClaims:
        return RedisClaims(lambda: link, self._prefix, name)

    async def _names_with_claims(self) -> list[str]:
        return await self._claim_store(self._link, "").all_names()

    async def _backlogs(self) -> dict[str, int]:
        return await list_backlogs(self._link, self._prefix)

    async def _complete(
        self, shard: int, summary: KeySummary, answer: Any, now: int, rows: int
    ) -> KeyView | None:
        """Follow a key's first answer with as many more pages as `rows` needs."""
        view = page = _view_key(summary.name, summary.key, answer, now)
        last: dict[str, str | bool] = {"holders": False, "waiters": False}
        pages = 1
        while view and page and _ROWS_PER_CALL in (len(page.holders), len(page.waiters)):
            if pages * _ROWS_PER_CALL >= rows:
                break
            last |= {part: answer[part][-1].get("place", False) for part in last if answer[part]}
            now, answer = await self._read_page(shard, rows, [[summary.text, [], *last.values()]])
            if page := _view_key(summary.name, summary.key, answer, now):
                view.holders += page.holders
                view.waiters += page.waiters
            pages += 1
        if view is None or page is None:
            return None
        view.holders = sorted(view.holders, key=lambda holder: holder.fencing_token)[:rows]
        view.waiters = view.waiters[:rows]
        return view

    async def _read_page(self, shard: int, rows: int, requests: object) -> Any:
        parts = ["state", "order", "kept"]
        return await self._run(_VIEW_SCRIPT, shard, parts, min(rows, _ROWS_PER_CALL), to_json(requests))

    async def _run(self, script: Script, shard: int, parts: list[str], *arguments: str | int) -> Any:
        keys = [redis_key(self._prefix, shard, part) for part in parts]
        return json.loads(await self._calls.run(script, shard, keys, *arguments))


def _view_key(name: str, key: str, answer: Any, now: int) -> KeyView | None:
    """Return the view of one answer of `view.lua`, or `None` if its records are damaged."""
    try:
        state, tickets = answer["state"], [*answer["waiters"], *answer["holders"]]
        # Limits are stored only with tickets, so show those of the head waiter, or else of a holder.
        terms = json.loads(tickets[0]["terms"]) if tickets else {"rates": []}
        limits = {rate["id"]: rate for rate in [*terms["rates"], *terms.get("quotas", ())]}
        learnt = load_learnt(state.get("learnt", {}))  # In microseconds, as is `now`.
        return KeyView(
            name,
            key,
            holder_count=int(state["holders"]),
            waiter_count=int(state["waiting"]),
            slots_used=int(state["used"]),
            slots=terms.get("slots"),
            paused_for=_until(state.get("paused", 0), now) or None,
            holders=[_view_holder(ticket, now) for ticket in answer["holders"]],
            waiters=[_view_waiter(ticket, now) for ticket in answer["waiters"]],
            rates=[
                _view_rate(rate_id, meter, limits.get(rate_id, {}), now)
                for rate_id, meter in sorted(state["meters"].items())
                if float(meter.get("fresh", math.inf)) > now
            ],
            slowed=round(learnt.slowed(now), 6),
            recovers_in=_until(learnt.ends_at(), now) or None,
        )
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _until(moment: str | float, now: int) -> float:
    return round(max(0, float(moment) - now) / MICROSECONDS, 6)


def _owner(ticket: Any, now: int) -> tuple[str | None, int | None, Lapse]:
    if not (session := ticket["session"]):
        return None, None, "lease"
    host, _, pid = session["owner"].rpartition(":")
    is_alive = not session.get("ended") and float(session["expires"]) > now
    return host, int(pid), None if is_alive else "lease"


def _view_holder(ticket: Any, now: int) -> HolderView:
    host, pid, lapsed = _owner(ticket, now)
    terms, held_for = json.loads(ticket["terms"]), max(0, now - int(ticket["at"]))
    if lapsed is None and held_for >= terms.get("max_hold", math.inf):
        lapsed = "max_hold"
    age, weight = held_for / MICROSECONDS, int(terms["weight"])
    return HolderView(int(ticket["token"]), host, pid, age, weight, lapsed, _label(terms))


def _view_waiter(ticket: Any, now: int) -> WaiterView:
    host, pid, lapsed = _owner(ticket, now)
    terms = json.loads(ticket["terms"])
    waited = max(0, now - int(ticket["since"])) / MICROSECONDS if "since" in ticket else None
    amounts = int(terms["weight"]), int(terms["cost"]), terms["priority"] + 0
    return WaiterView(host, pid, *amounts, lapsed, _label(terms), waited)


def _label(terms: Any) -> str | None:
    return str(json.loads(terms["label"])) if "label" in terms else None


def _view_rate(rate_id: str, meter: Any, limits: dict[str, Any], now: int) -> RateView:
    if (parts := _RATE_ID.fullmatch(rate_id)) is None:
        raise ValueError(rate_id)
    fresh_in = _until(meter["fresh"], now) if "fresh" in meter else None
    limit = limits.get("burst", limits.get("n"))
    if limit is None and "limit" in meter:
        limit = int(meter["limit"])
    rate = RateView(_RATE_KINDS[parts[1]], float(parts[2]) or None, bool(parts[3]), limit, fresh_in)
    if "ends" in meter:
        rate.kind, rate.limit = "quota", limit or int(meter["n"])
        rate.period = round((float(meter["ends"]) - float(meter["began"])) / MICROSECONDS)
        rate.used = int(meter["n"]) - int(meter["level"])
    elif rate.kind == "window":
        rate.used, rate.stale = int(meter["used"]), meter.get("is_stale", False)
    elif rate.kind == "bucket":
        # What is owed falls evenly from `at` to `fresh`, so the rate's own numbers are not needed.
        fresh, at = float(meter["fresh"]), float(meter["at"])
        rate.used = round(float(meter["owed"]) * (fresh - max(now, at)) / (fresh - at or 1), 6)
    else:
        rate.left = int(meter["level"])
        if rate.period and "began" in meter:
            rate.refill_in = _until(float(meter["began"]) + rate.period * MICROSECONDS, now)
            rate.stale = rate.refill_in == 0
    # In the terms of `RateUsage`.
    if rate.left is not None:
        rate.remaining, rate.resets_in = max(0, rate.left), rate.refill_in
    else:
        rate.remaining = None if rate.limit is None else max(0, math.floor(rate.limit - (rate.used or 0)))
        rate.resets_in = fresh_in
    return rate
