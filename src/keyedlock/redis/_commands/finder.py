"""Listing the command queues and their commands, by a script that writes nothing."""

import itertools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, get_args

from keyedlock._remote.client.batches import SHARDS
from keyedlock._remote.client.link import Link
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock.commands._store import DAMAGED, UNFINISHED, Details, Search, State, encode_failure
from keyedlock.redis._commands.layout import QueueLayout, escape, index_key, unescape
from keyedlock.redis._connection.scripts import Script, UnbatchedCalls

_FIND_SCRIPT = Script(__package__, "find")
_PAGE = 200
_STATES = get_args(State)
# State -> the lists to read; see records.lua. A command that version 0.1 ended is in "u" until a replica
# moves it to "o".
_LISTS = {
    None: "usfco",
    "queued": "u",
    "running": "u",
    "succeeded": "uso",
    "failed": "ufo",
    "cancelled": "uco",
}
_UNREADABLE = encode_failure(DAMAGED, "its record is missing or cannot be read")


async def list_backlogs(link: Link, prefix: str) -> dict[str, int]:
    """Return the number of unfinished commands in each queue under the prefix, sorted by name.

    A queue is listed while it has any, and for the `retention` of the one that ended last.
    """
    calls, backlogs = UnbatchedCalls(lambda: link), {}
    for shard in range(SHARDS):
        for offset in itertools.count(0, _PAGE):
            page = await calls.run(_FIND_SCRIPT, shard, [index_key(prefix, shard)], "queues", offset, _PAGE)
            names = json.loads(page)
            for name in filter(None, map(unescape, names)):
                layout = QueueLayout(prefix, name)
                backlogs[name] = int(await calls.run(_FIND_SCRIPT, layout.shard, [layout.pending], "backlog"))
            if len(names) < _PAGE:
                break
    return dict(sorted(backlogs.items()))


class Finder:
    """Has a batcher of its own, so that a long listing does not hold up the queue's work."""

    def __init__(self, get_link: Callable[[], Link], layout: QueueLayout) -> None:
        self._layout = layout
        self._calls = UnbatchedCalls(get_link)

    async def details(self, command_id: str) -> Details | None:
        found = [each async for each in self._read([(None, escape(command_id))], Search())]
        return found[0] if found else None

    async def find(self, search: Search) -> AsyncIterator[Details]:
        lists = _LISTS[search.state]
        newest, _ = await self._run("listed", [self._layout.order], lists, "", 1)
        async for details in self._unlisted(search):
            yield details
        async for details in self._listed(search, lists, newest):
            yield details

    async def oldest_age(self) -> float | None:
        """Return the seconds since the oldest unfinished command was enqueued, if there is one."""
        oldest = None
        async for details in self._unlisted(Search()):
            oldest = max(oldest or 0, details.age or 0)
        async for details in self._listed(Search(), "u", "~"):
            if details.state in UNFINISHED:
                return max(oldest or 0, details.age or 0)
        return oldest

    async def _unlisted(self, search: Search) -> AsyncIterator[Details]:
        keys, cursor = [self._layout.pending, self._layout.places], None
        while cursor != "0":
            cursor, ids = await self._run("unlisted", keys, cursor or "0", _PAGE)
            async for details in self._read([(None, each) for each in ids], search):
                yield details

    async def _listed(self, search: Search, lists: str, newest: str) -> AsyncIterator[Details]:
        after = ""
        while True:
            _, entries = await self._run("listed", [self._layout.order], lists, after, _PAGE)
            # Each list gave at most a page, so only the first page of the merged entries is sure to have no
            # gap.
            page = sorted({each for each in entries if each.isascii() and each[:16] <= newest})[:_PAGE]
            async for details in self._read([(each[:16], each[17:]) for each in page], search):
                yield details
            if len(page) < _PAGE:
                return
            after = page[-1]

    async def _read(self, entries: list[tuple[str | None, str]], search: Search) -> AsyncIterator[Details]:
        """Each entry is a `since`, if one is expected, and an escaped id."""
        layout = self._layout
        wanted = [escape(each or "") for each in (search.type, search.key, search.state)]
        while entries:
            keys = [layout.places, layout.order, *(layout.record(escaped) for _, escaped in entries)]
            now, *records = await self._run("details", keys, *wanted)
            for (since, escaped), record in zip(entries, records, strict=False):
                # A different `since` means that the command was enqueued again, and this list entry is stale.
                is_current = record and (since is None or (record.get("since") or since) == since)
                if is_current and (command_id := unescape(escaped)) is not None:
                    details = _details_of(command_id, record, now)
                    if search.matches(details):
                        yield details
            entries = entries[len(records) :]

    async def _run(self, reading: str, keys: list[str], *arguments: str | int) -> Any:
        return json.loads(await self._calls.run(_FIND_SCRIPT, self._layout.shard, keys, reading, *arguments))


def _details_of(command_id: str, record: dict[str, Any], now: int) -> Details:
    def text(field: str) -> str:
        return record.get(field) or ""

    is_sound = record["state"] in _STATES and text("type")
    since = _number(text("since")) or _number(text("entry").partition("-")[0]) * 1000
    due_in = (_number(text("check_at")) * 1000 - now) / MICROSECONDS
    head = unescape(text("head")) or command_id
    return Details(
        command_id,
        unescape(text("type")) or "",
        unescape(text("key")) or None,
        record["state"] if is_sound else "failed",
        _number(text("attempt")),
        max(0, now - since) / MICROSECONDS if since else None,
        (None if text("outcome") in ("", "null") else text("outcome")) if is_sound else _UNREADABLE,
        text("params") or None,
        due_in if due_in > 0 and record["state"] in UNFINISHED else None,
        None if head == command_id else head,
    )


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= 18 else 0
