"""A key may be a secret, such as an API token, so no text of ours shows a long one whole."""

import dataclasses
import functools
import uuid

import pytest

from keyedlock import AcquireTimeout, Duplicate, KeyedLock, KeyedPool, UniqueJobs
from tests.support.calls import echo, fail
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]

TOKEN = "sk-live-0123456789abcdef-wxyz"


@dataclasses.dataclass(frozen=True)
class Account:
    token: str


@pytest.mark.parametrize(
    "key", [TOKEN, TOKEN.encode(), ("eu", TOKEN), Account(TOKEN), uuid.UUID(int=0x123456789ABCDEF << 32)]
)
async def test_errors_holds_events_and_logs_cut_it(key, caplog):
    events = []
    lock = KeyedLock(on_event=[events.append, lambda event: 1 / 0])
    hold = await lock.acquire(key)
    with pytest.raises(AcquireTimeout) as caught:
        await lock.acquire(key, timeout=0)
    assert caught.value.key == hold.key == events[0].key == key
    for text in str(caught.value), repr(hold), repr(events), caplog.text:
        assert "..." in text
        assert "89abcdef" not in text.replace("-", "")
    caplog.clear()


async def test_the_ends_of_a_long_key_and_all_of_a_short_one_are_shown():
    lock = KeyedLock()
    assert "'sk-live-...wxyz'" in repr(await lock.acquire(TOKEN))
    assert repr(TOKEN[:24]) in repr(await lock.acquire(TOKEN[:24]))


async def test_pools_and_unique_jobs_cut_it():
    unique = UniqueJobs()
    await unique.claim(TOKEN, 1)
    with pytest.raises(Duplicate) as caught:
        await unique.claim(TOKEN, 2)
    async with KeyedPool() as pool:
        done = await pool.process([1], echo, key=lambda _: TOKEN)
        failed = await pool.process([OSError()] * 2, fail, key=lambda _: TOKEN, on_failure="skip")
    assert TOKEN not in repr([caught.value, done, failed])


async def test_a_function_is_named_without_what_is_bound_to_it():
    lock, plain = KeyedLock(), functools.partial(len, TOKEN)
    async with KeyedPool() as pool:
        for call in lock.run, lock.submit, pool.submit:
            with pytest.raises(TypeError, match=": len ") as caught:
                await call("k", plain)
            assert TOKEN not in str(caught.value)
