import asyncio

from keyedlock import Duplicate


async def owner(unique, key):
    """Return the id of the job that has `key`, as another job would find out, or `None`."""
    try:
        await unique.claim(key, "probe")
    except Duplicate as error:
        return error.job_id
    await unique.release(key, "probe")
    return None


async def is_free(unique, key):
    return await owner(unique, key) is None


async def dead(claim):
    return False


async def start_job(unique, key, job_id, **options):
    """Return a task that is inside `running`, and the event that lets it finish with "done"."""
    inside, finish = asyncio.Event(), asyncio.Event()

    async def job():
        async with unique.running(key, job_id, **options):
            inside.set()
            await finish.wait()
        return "done"

    task = asyncio.create_task(job())
    task.add_done_callback(lambda _: inside.set())
    await inside.wait()
    assert not task.done(), task
    return task, finish


async def stop(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
