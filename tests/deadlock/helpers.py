import asyncio
import contextlib

import anyio

from keyedlock import BatchFailed, Deadlock, KeyedLock, KeyedPool


async def enter(request):
    async with request:
        return "entered"


async def result_of(task):
    return await task


async def nest(first, second, barrier):
    async with first:
        await barrier.wait()
        return await enter(second)


async def outcomes(*work):
    """Return each result or error. A wait that does not end fails the test, and no timeout cancels it."""
    tasks = [asyncio.ensure_future(each) for each in work]
    _, hung = await asyncio.wait(tasks, timeout=100)
    for task in hung:
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not hung
    return results


async def kinds(*work):
    return [type(each) if isinstance(each, BaseException) else each for each in await outcomes(*work)]


# Ways to put a time limit on some work. Each raises `TimeoutError`.


async def asyncio_timeout(work, seconds):
    async with asyncio.timeout(seconds):
        return await work


async def anyio_scope(work, seconds):
    with anyio.fail_after(seconds):
        return await work


async def timeout_on_a_stack(work, seconds):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(seconds))
        return await work


async def wait_for_in_a_generator(work, seconds):
    async def results():
        yield await asyncio.wait_for(work, seconds)

    return [result async for result in results()]


async def own_timer(work, seconds):
    task = asyncio.ensure_future(work)
    asyncio.get_running_loop().call_later(seconds, lambda: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        raise TimeoutError from None


async def timeout_around_a_task_group(work, seconds):
    async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
        group.create_task(work)
        await asyncio.Event().wait()


async def timeout_around_an_anyio_group(work, seconds):
    async with asyncio.timeout(seconds), anyio.create_task_group() as group:
        group.start_soon(lambda: work)
        await asyncio.Event().wait()


TIME_LIMITS = [
    asyncio.wait_for,
    asyncio_timeout,
    anyio_scope,
    timeout_on_a_stack,
    wait_for_in_a_generator,
    own_timer,
    timeout_around_a_task_group,
    timeout_around_an_anyio_group,
]


# Ways to start children and wait for them all. Each takes functions, and returns their results.


async def await_tasks(*children):
    return [await asyncio.create_task(child()) for child in children]


async def gather(*children):
    return await asyncio.gather(*(child() for child in children))


async def task_group(*children):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(child()) for child in children]
    return [task.result() for task in tasks]


async def anyio_group(*children):
    async with anyio.create_task_group() as group:
        for child in children:
            group.start_soon(child)


async def wait_for_ever(*children):
    return await asyncio.wait_for(asyncio.gather(*(child() for child in children)), None)


async def wait(*children):
    tasks = [asyncio.create_task(child()) for child in children]
    await asyncio.wait(tasks)
    return await asyncio.gather(*tasks)


async def submit(*children):
    lock = KeyedLock()
    return await asyncio.gather(*(lock.submit(key, child) for key, child in enumerate(children)))


async def single_flight(*children):
    return [await KeyedLock().single_flight("k", child) for child in children]


async def pool_submit(*children):
    pool = KeyedPool(concurrency=2)
    return await asyncio.gather(*(pool.submit(key, child) for key, child in enumerate(children)))


async def pool_process(*children):
    done = await KeyedPool(concurrency=2).process(children, lambda child: child(), key=lambda child: None)
    return [each.value for each in done]


JOINS = [
    await_tasks,
    gather,
    task_group,
    anyio_group,
    wait_for_ever,
    wait,
    submit,
    single_flight,
    pool_submit,
    pool_process,
]


def is_deadlock(outcome):
    """Say whether it is `Deadlock`, or the error in which a task group or a batch wraps that."""
    if isinstance(outcome, BaseExceptionGroup):
        return any(map(is_deadlock, outcome.exceptions))
    return isinstance(outcome, Deadlock) or (
        isinstance(outcome, BatchFailed) and is_deadlock(outcome.__cause__)
    )
