"""Which keys, names and job ids are the same, and how long a job keeps its id."""

import asyncio
import enum
from collections.abc import Hashable
from typing import NamedTuple
from uuid import UUID

import pytest

from keyedlock._api.errors import Duplicate
from keyedlock._api.keys import GLOBAL
from keyedlock._api.rates import Reservoir
from keyedlock._api.retry import Retry
from keyedlock.testing._contract.rig import (
    KEY,
    LONG,
    ContractTests,
    Rig,
    admits,
    counts,
    drain,
    echo,
    until,
    until_status,
)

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


class KeyTests(ContractTests):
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


class JobTests(ContractTests):
    @pytest.mark.parametrize("where", ["same primitive", "another primitive"])
    async def test_a_running_job_keeps_its_id_and_a_duplicate_costs_nothing(
        self, rig: Rig, where: str
    ) -> None:
        limiter = rig.limiter(Reservoir(5), concurrency=2)
        rival = limiter if where == "same primitive" else rig.limiter(Reservoir(5), concurrency=2)
        finish = asyncio.Event()
        job = limiter.submit(KEY, finish.wait, job_id="job")
        await until_status(limiter, holders=1, waiting=0)
        with pytest.raises(Duplicate) as caught:
            await rival.run(KEY, echo, 1, job_id="job")
        assert caught.value.job_id == "job"
        with pytest.raises(Duplicate):
            await rival.submit(KEY, echo, 1, job_id="job")
        await until_status(limiter, holders=1, waiting=0)
        finish.set()
        await job
        await limiter.wait_all()
        assert await rival.run(KEY, echo, 2, job_id="job") == 2
        assert await drain(limiter) == 3

    async def test_a_queued_job_keeps_its_id_until_it_is_cancelled(self, rig: Rig) -> None:
        limiter, rival = rig.limiter(Reservoir(0)), rig.limiter(Reservoir(0))
        job = limiter.submit(KEY, echo, 1, job_id="job")
        await until_status(limiter, holders=0, waiting=1)
        with pytest.raises(Duplicate):
            await rival.run(KEY, echo, 2, job_id="job")
        assert not rival.cancel(KEY, "job")
        assert limiter.cancel(KEY, "job")
        await limiter.wait_all()
        assert job.cancelled()
        await rival.add(KEY, 1)
        assert await rival.run(KEY, echo, 3, job_id="job") == 3

    async def test_a_job_keeps_its_id_between_attempts(self, rig: Rig) -> None:
        async def fail() -> None:
            raise OSError

        job = rig.limiter().submit(KEY, fail, job_id="job", retry=Retry(2, delay=LONG))
        await until(lambda: "retry" in rig.kinds())
        with pytest.raises(Duplicate):
            await rig.limiter().run(KEY, echo, 1, job_id="job")
        job.cancel()

    async def test_an_id_belongs_to_its_key_and_is_no_key_itself(self, rig: Rig) -> None:
        limiter, rival = rig.limiter(concurrency=2), rig.limiter(concurrency=2)
        job = limiter.submit(KEY, asyncio.Event().wait, job_id=7)
        await until_status(limiter, holders=1, waiting=0)
        assert await rival.run("other", echo, 1, job_id=7) == 1
        assert await rival.run(KEY, echo, 2, job_id="7") == 2
        assert await admits(rival, (KEY, 7), weight=2)
        job.cancel()
