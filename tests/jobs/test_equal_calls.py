"""Which calls of `single_flight` share a run."""

import asyncio
import dataclasses
import functools
from collections import deque
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest.mock import AsyncMock
from uuid import UUID

import pytest

from tests.support.calls import spawn
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def invoice(user):
    return await asyncio.sleep(1, repr(user))


def without_wraps(fn):
    async def wrapper():
        return await fn()

    return wrapper


class Incomparable:
    __hash__ = None

    def __eq__(self, other):
        raise ValueError("The truth value of an array is ambiguous.")


@dataclasses.dataclass
class Query:
    page: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    page: object


class Model:
    """It keeps and compares its state as a pydantic model does."""

    __slots__ = ("__dict__", "fields_set")
    __hash__ = None

    def __init__(self, **fields):
        vars(self).update(fields)
        self.fields_set = set(fields)

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __getstate__(self):
        return {"__dict__": vars(self), "fields_set": self.fields_set}

    def __repr__(self):
        return f"Model({vars(self)})"


class Plain:
    def __init__(self, page):
        self.page = page

    def __repr__(self):
        return f"Plain({self.page})"


class Client:
    def __init__(self):
        self.requests = 0

    async def get(self):
        self.requests += 1
        await asyncio.sleep(1)

    __call__ = get

    def getter(self):
        return lambda: self.get()


def circle():
    query = Query([])
    query.page.append(query)
    return query


def turn_page(query):
    query.page += 1


WAYS = {
    "argument": lambda user: (invoice, user),
    "closure": lambda user: (lambda: invoice(user),),
    "default": lambda user: (lambda user=user: invoice(user),),
    "keyword default": lambda user: (lambda *, user=user: invoice(user),),
    "partial": lambda user: (functools.partial(invoice, user),),
    "keyword": lambda user: (functools.partial(invoice, user=user),),
    "decorator": lambda user: (without_wraps(lambda: invoice(user)),),
}
CAPTURING = {"closure", "decorator"}
UNEQUAL = [
    ("ada", "bob"),
    (1, True),
    ((1,), (1.0,)),
    ({"id": 1}, {"id": 2}),
    (Incomparable(), Incomparable()),
    (Query(1), Query(True)),
    (Frozen(1), Frozen(True)),
    (deque([1]), deque([True])),
    (0.0, -0.0),
    (Decimal("1.0"), Decimal("1.00")),
    (datetime(2020, 1, 1, 0, tzinfo=UTC), datetime(2020, 1, 1, 1, tzinfo=timezone(timedelta(hours=1)))),
]
EQUAL = {
    "dict": lambda: {"ids": [1, 2]},
    "long list": lambda: list(range(150)),
    "dataclass": lambda: Query([1.5]),
    "frozen": lambda: Frozen((1, "a")),
    "model": lambda: Model(page=1),
    "library types": lambda: (UUID(int=1), Path("a"), Decimal(1), datetime(2020, 1, 1, tzinfo=UTC)),
    "containers": lambda: (deque([1]), bytearray(2), frozenset("ab"), MappingProxyType({1: 2}), range(3)),
}
CHANGES = {
    "dict": (dict, lambda value: value.update(page=2)),
    "dataclass": (lambda: Query(1), turn_page),
    "model": (lambda: Model(page=1), turn_page),
    "namespace": (lambda: SimpleNamespace(page=1), turn_page),
    "inside a frozen one": (lambda: Frozen([]), lambda value: value.page.append(1)),
    "bytearray": (bytearray, lambda value: value.append(1)),
    "deque": (deque, lambda value: value.append(1)),
    "circle": (circle, lambda value: value.page.append(1)),
    "long list": (lambda: [0] * 1000, lambda value: value.__setitem__(-1, 1)),
    "huge list": (lambda: [0] * 20_000, lambda value: value.__setitem__(-1, 1)),
}


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("users", UNEQUAL)
async def test_unequal_calls_take_turns_and_get_their_own_results(lock, call, users):
    results = await asyncio.gather(*(lock.single_flight("acme", *call(user)) for user in users))
    assert (results, now()) == (list(map(repr, users)), 2)


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", EQUAL.values(), ids=EQUAL)
async def test_equal_calls_share_a_run(lock, call, make):
    await asyncio.gather(*(lock.single_flight("acme", *call(make())) for _ in range(3)))
    assert now() == 1


async def test_a_variable_or_an_argument_that_changed_makes_another_call(lock):
    query, callers = {}, []
    for user in "ada", "bob":
        query["user"] = user
        callers.append(await spawn(lock.single_flight("a", lambda: invoice(user))))  # noqa: B023
        callers.append(await spawn(lock.single_flight("b", invoice, query)))
    assert await asyncio.gather(*callers) == ["'ada'", "{'user': 'ada'}", "'bob'", "{'user': 'bob'}"]


async def test_a_function_that_counts_its_own_runs_is_still_shared(lock):
    runs = 0

    async def refresh():
        nonlocal runs
        runs += 1
        await asyncio.sleep(1)

    await asyncio.gather(*[await spawn(lock.single_flight("k", refresh)) for _ in range(3)])
    assert runs == 1


@pytest.mark.parametrize("way", sorted(WAYS.keys() - CAPTURING))
@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
async def test_an_argument_that_its_caller_changed_makes_another_call(lock, way, make, change):
    value, call = make(), WAYS[way]
    first = await spawn(lock.single_flight("k", *call(value)))
    change(value)
    assert await lock.single_flight("k", *call(value)) != await first


async def test_a_captured_value_that_the_function_changed_counts_as_it_was(lock):
    def fetcher(query):
        async def fetch_and_advance():
            turn_page(query)
            return await asyncio.sleep(1, query.page - 1)

        return fetch_and_advance

    callers = [await spawn(lock.single_flight("k", fetcher(Query(page)))) for page in (1, 2)]
    assert await asyncio.gather(*callers) == [1, 2]


@pytest.mark.parametrize("size", [0, 20_000])
async def test_a_function_that_captures_a_busy_cache_is_still_shared(lock, size):
    cache, callers = dict.fromkeys(range(size)), []

    async def load():
        cache["k"] = await asyncio.sleep(1, "loaded")

    for other in "abc":
        callers.append(await spawn(lock.single_flight("k", load)))
        cache[other] = "loaded"
    await asyncio.gather(*callers)
    assert now() == 1


async def test_an_argument_that_the_function_changed_counts_as_it_was(lock):
    async def fetch_and_advance(query):
        turn_page(query)
        return await asyncio.sleep(1, query.page - 1)

    callers = [await spawn(lock.single_flight("k", fetch_and_advance, Query(page))) for page in (1, 2)]
    assert await asyncio.gather(*callers) == [1, 2]


@pytest.mark.parametrize("call", [lambda client: client.get, lambda client: client, Client.getter])
async def test_a_client_that_keeps_count_is_still_shared(lock, call):
    client, other = Client(), Client()
    callers = [await spawn(lock.single_flight("k", call(each))) for each in (client, client, other, client)]
    await asyncio.gather(*callers)
    assert (client.requests, other.requests) == (1, 1)


async def test_a_session_whose_connections_are_busy_is_still_shared(lock):
    session = Plain(Client())
    await asyncio.gather(
        *[await spawn(lock.single_flight("k", lambda each: each.page.get(), session)) for _ in range(3)]
    )
    assert session.page.requests == 1


async def test_a_circle_is_shared_and_what_is_too_deep_to_compare_is_not(lock):
    deep = []
    for _ in range(20_000):
        deep = [deep]
    for value in circle(), deep:
        await asyncio.gather(*(lock.single_flight("k", asyncio.sleep, 1, value) for _ in range(2)))
    assert now() == 1 + 2


async def test_a_mock_that_records_its_calls_is_still_shared(lock):
    client = AsyncMock()

    async def fetch():
        await client.get()
        await asyncio.sleep(1)

    await asyncio.gather(*[await spawn(lock.single_flight("k", fetch)) for _ in range(3)])
    assert client.get.await_count == 1
