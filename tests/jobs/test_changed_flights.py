"""A flight runs on its first caller's objects, which may change after others have joined it."""

import asyncio

import pytest

from tests.support.calls import spawn
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def fetch(query):
    await asyncio.sleep(1)
    return query["page"]


async def test_those_who_joined_with_objects_of_their_own_get_another_run(lock):
    query = {"page": 1}
    queries = query, query, {"page": 1}, {"page": 1}
    callers = [await spawn(lock.single_flight("k", fetch, each)) for each in queries]
    query["page"] = 2
    assert (await asyncio.gather(*callers), now()) == ([2, 2, 1, 1], 2)


@pytest.mark.parametrize("size", [1, 20_000])
async def test_a_run_that_fills_what_all_its_callers_captured_is_enough(lock, size):
    table = []

    async def load():
        await asyncio.sleep(1)
        table.extend(range(size))

    await asyncio.gather(*(lock.single_flight("k", lambda: load()) for _ in range(3)))
    assert len(table) == size


async def test_those_who_captured_objects_of_their_own_get_another_run(lock):
    def page_of(query):
        return lock.single_flight("k", lambda: fetch(query))

    query = {"page": 1}
    callers = [await spawn(page_of(each)) for each in (query, query, {"page": 1}, {"page": 1})]
    query["page"] = 2
    assert (await asyncio.gather(*callers), now()) == ([2, 2, 1, 1], 2)


async def test_functions_that_differ_only_in_an_attribute_do_not_share(lock):
    def page(number):
        async def load():
            return await fetch({"page": load.page})

        load.page = number
        return load

    assert await asyncio.gather(*(lock.single_flight("k", page(n)) for n in (1, 2))) == [1, 2]
