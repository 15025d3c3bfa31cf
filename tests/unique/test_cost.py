"""What a claim costs its event loop."""

import asyncio


async def test_a_claim_that_is_not_cancelled_starts_no_task(unique):
    await unique.claim("k", "a")  # This connects.
    loop, started = asyncio.get_running_loop(), []
    factory = loop.get_task_factory()
    loop.set_task_factory(lambda loop, work, **options: started.append(work) or asyncio.Task(work, **options))
    try:
        await unique.claim("k", "a")
    finally:
        loop.set_task_factory(factory)
    assert not started
