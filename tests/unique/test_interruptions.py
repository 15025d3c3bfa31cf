"""What a cancelled `claim`, and an error inside a group, leave behind."""

import asyncio

import pytest

from keyedlock import Duplicate, UniqueJobs, blocking
from keyedlock.blocking._calls import PortalCall
from tests.support.backends import on_servers
from tests.support.proxy import REPLIES
from tests.support.waiting import eventually
from tests.unique.helpers import is_free, owner, stop


async def cancel_claim(unique, turns):
    """Cancel job "a"'s claim after that many turns of the loop, and say whether that was in time."""
    claiming = asyncio.create_task(unique.claim("k", "a"))
    for _ in range(turns):
        await asyncio.sleep(0)
    claiming.cancel()
    await asyncio.wait([claiming])
    return claiming.cancelled()


@pytest.mark.parametrize("had_it", [False, True])
async def test_a_cancelled_claim_leaves_the_key_as_it_found_it(unique, had_it):
    for turns in range(12):
        await unique.release("k", "a")
        if had_it:
            await unique.claim("k", "a")
        was_cancelled = await cancel_claim(unique, turns)
        assert await owner(unique, "k") == (None if was_cancelled and not had_it else "a")


async def test_a_cancelled_claim_leaves_another_jobs_claim(unique):
    await unique.claim("k", "b")
    claiming = asyncio.create_task(unique.claim("k", "a"))
    await asyncio.sleep(0)
    claiming.cancel()
    with pytest.raises((asyncio.CancelledError, Duplicate)):  # Memory answers before it can be cancelled.
        await claiming
    assert await owner(unique, "k") == "b"


@on_servers
@pytest.mark.parametrize("then", ["nothing", "claim", "cancelled claim"])
async def test_a_claim_that_the_server_has_made_is_undone_once_it_answers(connect, proxy, then):
    direct, unique = (UniqueJobs(name="reports", backend=each) for each in (connect(), connect(proxy.url)))
    await is_free(unique, "k")
    proxy.hold(REPLIES, matching=b"'a'")
    claiming = asyncio.create_task(unique.claim("k", "a"))
    await eventually(lambda: proxy.held(REPLIES))
    await stop(claiming)
    if then == "cancelled claim":
        assert await cancel_claim(unique, 5)
    again = asyncio.create_task(unique.claim("k", "a") if then == "claim" else asyncio.sleep(0))
    proxy.deliver()
    proxy.heal(cut_damaged=False)
    await again
    assert await owner(unique, "k") == await owner(direct, "k") == ("a" if then == "claim" else None)


def test_a_blocking_claim_that_is_interrupted_as_it_succeeds_is_undone(monkeypatch):
    unique, wait = blocking.UniqueJobs(), PortalCall._wait

    def wait_and_interrupt(call):
        wait(call)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PortalCall, "_wait", wait_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            unique.claim("k", "a")
    unique.claim("k", "b")


@pytest.mark.parametrize(
    ("error", "is_kept"),
    [
        (ConnectionResetError(), True),
        (ExceptionGroup("nested", [ValueError(), ConnectionError()]), True),
        (ValueError(), False),
    ],
)
async def test_keep_on_looks_inside_a_task_groups_error(unique, error, is_kept):
    async def fail():
        raise error

    async def job():
        async with unique.running("k", "a", keep_on=ConnectionError), asyncio.TaskGroup() as group:
            group.create_task(fail())

    with pytest.raises(ExceptionGroup):
        await job()
    assert await owner(unique, "k") == ("a" if is_kept else None)
