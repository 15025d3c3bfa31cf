"""Which keys, and which names, are the same."""

import asyncio
import enum
from collections.abc import Hashable
from typing import NamedTuple
from uuid import UUID

from keyedlock._api.keys import GLOBAL
from keyedlock._api.rates import Reservoir
from keyedlock.testing._contract.rig import KEY, Rig, Topic, admits, counts, drain, echo, until_status

_ID = UUID(int=42)

_DISTINCT: list[Hashable] = [
    *(42, "42", b"42", (42,), ("42",), ((42,),), "(42,)", -42, 0, 2**53, 2**53 + 1, 10**40),
    *(_ID, str(_ID), _ID.bytes, GLOBAL, "GLOBAL", (), ("",), ("a", "b"), ("a,b",), "a:b", ("a", ("b",))),
    *("a", "A", "a ", " ", "'a'", "{a}", "}{", "*", "a\n", "\0", "\\x00", b"\xff\0", "x" * 1000),
    *("\u00e9", "e\u0301", "\U0001f511", "\ud800"),
]


class _Colour(enum.StrEnum):
    RED = "red"


class _Level(enum.IntEnum):
    HIGH = 3


class _Pair(NamedTuple):
    left: str
    right: int


class KeyTests(Topic):
    async def test_keys_that_differ_in_python_differ_here(self, rig: Rig) -> None:
        lock, twin = rig.lock(), rig.lock()
        holds = await asyncio.gather(*(rig.take(lock, key, timeout=0) for key in _DISTINCT))
        assert [hold.key for hold in holds] == _DISTINCT
        assert [key for key in _DISTINCT if await counts(twin, key) != (1, 0)] == []

    async def test_keys_that_are_equal_in_python_are_one_key(self, rig: Rig) -> None:
        lock, twin = rig.lock(), rig.lock()
        pairs = [(1, True), ("red", _Colour.RED), (3, _Level.HIGH), (("a", 1), _Pair("a", True))]
        for key, equal in [*pairs, (_ID, UUID(str(_ID)))]:
            await rig.take(lock, key)
            assert not await admits(twin, equal)

    async def test_names_keep_their_keys_apart(self, rig: Rig) -> None:
        for suffix in ("", "a", "A", ":a", "{a}", "}", " ", "*", "\u00e9"):
            lock = rig.lock(name=rig.name + suffix)
            for key in ("b", "a:b", ":b", "ab"):
                await rig.take(lock, key, timeout=0)

    async def test_names_keep_their_rates_and_job_ids_apart(self, rig: Rig) -> None:
        one, other = rig.limiter(Reservoir(2)), rig.limiter(Reservoir(2), name=rig.name + "2")
        job = one.submit(KEY, asyncio.Event().wait, job_id="job", cost=2)
        await until_status(one, holders=1, waiting=0)
        assert await other.run(KEY, echo, 1, job_id="job") == 1
        assert await drain(other) == 1
        job.cancel()
