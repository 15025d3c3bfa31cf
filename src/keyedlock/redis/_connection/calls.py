"""Script calls that have nothing to gain from sharing a round trip."""

from collections.abc import Callable
from typing import Any

from keyedlock._remote.link import Couriers, Link
from keyedlock.redis._connection.scripts import Script, ScriptCall


class SingleCalls:
    """Has couriers of its own, so that its calls hold up no others."""

    def __init__(self, get_link: Callable[[], Link]) -> None:
        self._couriers = Couriers(get_link, lambda shard: _OneAtATime())

    async def run(self, script: Script, shard: int, keys: list[str], *arguments: str | int) -> str:
        call = ScriptCall(script, tuple(keys), [*map(str, arguments)])
        return str(await self._couriers.of(shard).ask(call))


class _OneAtATime:
    """See `StoreCodec`."""

    def encode(self, operations: list[ScriptCall], now: float) -> ScriptCall:
        return operations[0]

    def decode(self, reply: bytes, now: float) -> list[Any]:
        return [reply.decode(errors="replace")]
