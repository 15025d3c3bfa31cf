"""Sending a primitive to another process."""

import asyncio
import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from keyedlock import KeyedLock, Limiter, MemoryBackend, Semaphore, UniqueJobs, Window

pytestmark = pytest.mark.usefixtures("no_errors_logged")

KINDS = [KeyedLock, lambda **where: Semaphore(2, **where), Limiter, UniqueJobs]


class AddressedBackend(MemoryBackend):
    """Is pickled as a backend on a URL is."""

    def __reduce__(self):
        return AddressedBackend, ()


class Tenants(Limiter):
    def __init__(self, plan):
        super().__init__(Window(2, per=60), concurrency=len, name="tenants", backend=AddressedBackend())
        self.plan = plan


def admitted_of_three(limiter):
    async def ask():
        return [await limiter.try_acquire("key") is not None for _ in range(3)]

    return limiter.name, limiter.plan, asyncio.run(ask())


def test_a_used_primitive_works_in_a_worker_with_its_limits_and_its_subclass():
    limiter = Tenants("gold")
    here = admitted_of_three(limiter)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        there = workers.submit(admitted_of_three, limiter).result()
    assert here == there == ("tenants", "gold", [True, True, False])


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_can_be_pickled_again(kind):
    original = kind(name="a", backend=AddressedBackend(), on_event=print)
    twice_copied = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(original))))
    assert (type(twice_copied), repr(twice_copied)) == (type(original), repr(original))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ({}, "RedisBackend"),
        ({"name": "a", "backend": MemoryBackend()}, "its backend cannot.*RedisBackend"),
        (
            {"name": "a", "backend": AddressedBackend(), "on_event": lambda _: None},
            "its on_event.*module-level",
        ),
    ],
)
def test_what_could_not_work_in_another_process_says_what_to_do(kind, where, advice):
    with pytest.raises(TypeError, match=advice):
        pickle.dumps(kind(**where))


@pytest.mark.parametrize(("make_copy", "shares_keys"), [(copy.copy, True), (copy.deepcopy, False)])
async def test_copying_needs_no_pickling(lock, make_copy, shares_keys):
    twin = make_copy(lock)
    async with lock("k"):
        assert (await twin.try_acquire("k") is None) == shares_keys
