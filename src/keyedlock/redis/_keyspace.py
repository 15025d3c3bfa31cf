"""The keys of one name on Redis."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from keyedlock._core.errors import Closed
from keyedlock._core.loops import PerLoop
from keyedlock._core.portable import encode_key
from keyedlock._core.protocols import Ticket
from keyedlock._core.status import Holder, Status
from keyedlock._core.terms import Limits, Terms
from keyedlock.redis._calls import BACKEND_CLOSED
from keyedlock.redis._layout import MICROSECONDS, shard_of
from keyedlock.redis._link import Link
from keyedlock.redis._requests import Command


def read_holder(fields: list[Any]) -> Holder:
    fencing_token, weight, owner, age = fields
    return Holder(fencing_token, weight, owner, age / MICROSECONDS)


class RedisKeyspace:
    """Writes a key as `('name',key)`, and hands its requests to the shard that this text falls in."""

    def __init__(self, links: PerLoop[Link], name: str, on_reaped: Callable[[Any, Holder], None]) -> None:
        self.name = name
        self.on_reaped = on_reaped
        self._links = links
        self._opening = f"({name!a},"

    def enter(self, ticket: Ticket) -> None:
        shard, text = self._locate(ticket.key)
        link = self._links.get()
        if link.is_closed:
            ticket.fail(Closed(BACKEND_CLOSED))
        else:
            link.shards[shard].ledger.enter(ticket, text)

    def leave(self, ticket: Ticket) -> Awaitable[None] | None:
        entry = ticket.receipt
        return None if entry is None else entry.ledger.leave(entry)

    def retry_after(self, ticket: Ticket) -> float | None:
        return ticket.receipt.ledger.retry_after(ticket.receipt)  # type: ignore[no-any-return]

    def rank(self, key: Hashable) -> str:
        return encode_key(key)

    def job_ids(self) -> "RedisKeyspace":
        return _JobIds(self._links, self.name, self.on_reaped)

    async def flush(self) -> None:
        await self._links.get().flush()

    async def status(self, key: Hashable) -> Status:
        holders: list[Holder] = []
        cursor = False
        while True:
            if not (answer := await self._ask(key, "status", cursor)):
                continue
            waiting, page, cursor = answer
            holders += map(read_holder, page)
            if not cursor:
                return Status(tuple(sorted(holders, key=lambda holder: holder.fencing_token)), waiting)

    async def evict(self, key: Hashable, fencing_token: int) -> bool:
        """Take away the hold with that token, whoever has it, and say whether there was one."""
        cursor = False
        while True:
            is_found, cursor = await self._ask(key, "evict", fencing_token, cursor)
            if not cursor:
                return bool(is_found)

    async def settle(self, ticket: Ticket, cost: int) -> None:
        await self._ask(
            ticket.key, "settle", cost, getattr(ticket.receipt, "drawn_at", 0), terms=ticket.terms
        )

    async def pause(self, key: Hashable, seconds: float) -> None:
        await self._ask(key, "pause", round(seconds * MICROSECONDS))

    async def add(self, key: Hashable, limits: Limits, amount: int) -> None:
        await self._ask(key, "add", amount, terms=Terms(limits))

    def _locate(self, key: Any) -> tuple[int, str]:
        text = f"{self._opening}{encode_key(key)})"
        return shard_of(text), text

    async def _ask(
        self, key: Hashable, name: str, *arguments: object, terms: Terms | None = None
    ) -> list[Any]:
        shard, text = self._locate(key)
        link = self._links.get()
        if link.is_closed:
            raise Closed(BACKEND_CLOSED)
        return await link.shards[shard].ledger.ask(Command(name, text, *arguments, terms=terms))


class _JobIds(RedisKeyspace):
    """Writes `('name',key,job_id)`, in the shard of the key itself so that their answers come in order."""

    def _locate(self, key: Any) -> tuple[int, str]:
        shard, text = super()._locate(key[0])
        try:
            return shard, f"{text[:-1]},{encode_key(key[1])})"
        except (TypeError, ValueError) as error:
            raise type(error)(f"a job_id follows the rules for keys, and {error}") from None
