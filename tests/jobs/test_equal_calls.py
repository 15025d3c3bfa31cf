"""Which calls of `single_flight` share a run."""

import asyncio
import functools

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


WAYS = {
    "argument": lambda user: (invoice, user),
    "closure": lambda user: (lambda: invoice(user),),
    "default": lambda user: (lambda user=user: invoice(user),),
    "keyword default": lambda user: (lambda *, user=user: invoice(user),),
    "partial": lambda user: (functools.partial(invoice, user),),
    "keyword": lambda user: (functools.partial(invoice, user=user),),
    "decorator": lambda user: (without_wraps(lambda: invoice(user)),),
}
UNEQUAL = [
    ("ada", "bob"),
    (1, True),
    ((1,), (1.0,)),
    ({"id": 1}, {"id": 2}),
    (Incomparable(), Incomparable()),
]


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("users", UNEQUAL)
async def test_unequal_calls_take_turns_and_get_their_own_results(lock, call, users):
    results = await asyncio.gather(*(lock.single_flight("acme", *call(user)) for user in users))
    assert (results, now()) == (list(map(repr, users)), 2)


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
async def test_equal_calls_share_a_run(lock, call):
    await asyncio.gather(*(lock.single_flight("acme", *call({"ids": [1, 2]})) for _ in range(3)))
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
