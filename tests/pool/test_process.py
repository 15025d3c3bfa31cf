"""Batches and their failure policies."""

import asyncio
import pickle
import threading

import pytest

from keyedlock import BatchFailed, Closed, Done, Failed, KeyedLockError, KeyedPool, Retry, Skipped
from tests.pool.helpers import Log, echo, fail
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock

BATCH = ["a1", "b1", "a!", "b2", "a3"]


def first_letter(item):
    return item[0]


async def shout(item):
    await asyncio.sleep(1)
    if "!" in item:
        raise OSError(item)
    return item.upper()


def summary(outcomes):
    return [outcome.value if outcome.ok else type(outcome.error) for outcome in outcomes]


async def test_outcomes_come_in_input_order():
    outcomes = await KeyedPool().process(iter([3, 1, 2]), lambda n: asyncio.sleep(n, -n), key=str)
    assert outcomes == [Done(3, -3), Done(1, -1), Done(2, -2)]
    assert await KeyedPool().process([], echo, key=str) == []


async def test_by_default_a_failure_skips_its_key_and_raises_after_the_others_finish():
    pool = KeyedPool()
    with pytest.raises(BatchFailed, match=r"key 'a'.*2 of the batch's 5") as caught:
        await pool.process(BATCH, shout, key=first_letter)
    outcomes = caught.value.outcomes
    assert summary(outcomes) == ["A1", "B1", OSError, "B2", Skipped]
    assert [outcome.item for outcome in outcomes] == BATCH
    assert caught.value.__cause__ is outcomes[4].error.__cause__ is outcomes[2].error
    assert await pool.process(["a4"], shout, key=first_letter) == [Done("a4", "A4")]


@pytest.mark.parametrize(("policy", "last"), [("skip", Skipped), ("continue", "A3")])
async def test_the_other_policies_return_the_failures(policy, last):
    outcomes = await KeyedPool().process(BATCH, shout, key=first_letter, on_failure=policy)
    assert summary(outcomes) == ["A1", "B1", OSError, "B2", last]


async def test_a_failure_without_a_key_skips_nothing():
    outcomes = await KeyedPool(concurrency=1).process("!a", shout, key=lambda _: None, on_failure="skip")
    assert summary(outcomes) == [OSError, "A"]


async def test_an_item_that_succeeds_on_a_retry_skips_nothing():
    replies = [fail(OSError()), echo(1), echo(2)]
    outcomes = await KeyedPool(retry=Retry(2)).process("aa", lambda _: replies.pop(0), key=str)
    assert summary(outcomes) == [1, 2]


async def test_a_hot_key_that_fills_max_pending_does_not_hold_up_the_rest_of_its_batch():
    log = Log()
    await KeyedPool(max_pending=5).process(
        [f"h{n}" for n in range(20)] + ["cold"], log.work, key=first_letter
    )
    assert log.started["cold"] == 0


async def test_batches_wait_for_room_and_keep_their_order():
    pool, log = KeyedPool(max_pending=2), Log()
    batches = [[0, 1, 2], [3, 4, 5], [6]]
    calls = asyncio.gather(*(pool.process(batch, log.work, key=lambda _: "k") for batch in batches))
    await until_blocked()
    assert pool.pending == 3
    await calls
    assert log.started == {n: n for n in range(7)}


async def test_cancelling_a_batch_ends_its_items_and_no_others():
    pool, log = KeyedPool(), Log()
    batch = asyncio.create_task(pool.process(["a1", "a2"], log.stubborn, key=first_letter))
    await until_blocked()
    other = pool.submit("a", log.work, "other")
    batch.cancel()
    await asyncio.wait([batch])
    assert batch.cancelled()
    assert now() == log.ended["a1"] == 1
    await other
    assert "a2" not in log.started


async def test_a_batch_that_is_cut_short_by_closing_never_looks_handled():
    pool = KeyedPool()
    batch = asyncio.create_task(pool.process(BATCH, shout, key=first_letter, on_failure="continue"))
    await until_blocked()
    with pytest.raises(TimeoutError):
        await pool.aclose(timeout=1.5)
    with pytest.raises(Closed):
        await batch


@pytest.mark.parametrize(
    ("items", "options", "kind"),
    [
        (["a", ""], {"key": first_letter}, IndexError),
        (["a", [[]]], {"key": first_letter}, TypeError),
        (["a"], {"key": echo}, TypeError),
        (["a"], {"key": "id"}, TypeError),
        ({"partition": ["a"]}, {"key": str}, TypeError),
        (["a"], {"key": str, "on_failure": "ignore"}, ValueError),
    ],
)
async def test_a_bad_batch_runs_nothing(items, options, kind):
    log = Log()
    async with KeyedPool() as pool:
        with pytest.raises(kind):
            await pool.process(items, log.work, **options)
    assert not log.started


async def test_batch_failed_can_be_pickled_whatever_it_holds():
    awkward = threading.Lock()
    with pytest.raises(BatchFailed) as caught:
        await KeyedPool(name="p").process([awkward, 2], lambda item: fail(OSError(item)), key=lambda _: "k")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, KeyedLockError)
    assert (str(copy), copy.name, copy.key) == (str(caught.value), "p", "k")
    assert [type(outcome) for outcome in copy.outcomes] == [Failed, Failed]
    assert [outcome.item for outcome in copy.outcomes] == [repr(awkward), 2]
    assert isinstance(copy.outcomes[1].error, Skipped)


@pytest.mark.parametrize("parks", [False, True])
async def test_a_method_that_was_not_called_is_no_key(parks):
    options = {"dead_letter": lambda item, error: echo(item)} if parks else {}
    async with KeyedPool() as pool:
        with pytest.raises(TypeError, match=r"Call it: lower\(\)"):
            await pool.process(["A", "a"], echo, key=lambda item: (1, item.lower), **options)


async def test_a_method_that_was_not_called_ends_a_stream():
    async def items():
        yield "A"

    async with KeyedPool() as pool:
        with pytest.raises(TypeError, match=r"Call it: lower\(\)"):
            async with pool.stream(items(), echo, key=lambda item: item.lower) as outcomes:
                await anext(outcomes)
