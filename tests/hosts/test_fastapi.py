"""FastAPI runs each sync route, and each half of a dependency, on whichever pool thread is free."""

import asyncio
import contextlib
import threading
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import Depends, FastAPI

from keyedlock import Deadlock
from keyedlock.blocking import Hold, KeyedLock
from keyedlock.redis import RedisBackend
from tests.support.redis_servers import HOST
from tests.support.threads import until_waiting
from tests.support.waiting import eventually


@pytest.fixture(params=["memory", "redis"])
def lock(request, redis_url, prefix):
    backend = RedisBackend(redis_url, prefix=prefix) if request.param == "redis" else None
    return KeyedLock(name="users", backend=backend)


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, host=HOST, port=0, ws="none", log_config=None))
    task = asyncio.create_task(server.serve())
    try:
        await eventually(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        async with httpx.AsyncClient(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=30) as client:
            yield client
    finally:
        server.should_exit = True
        await task


async def test_a_thread_that_entered_one_requests_dependency_may_wait_for_it_in_the_next(lock, start):
    app, inside, may_answer, threads = FastAPI(), asyncio.Event(), asyncio.Event(), []

    def held():
        threads.append(threading.get_ident())
        with lock("k") as hold:
            yield hold

    @app.get("/")
    async def route(hold: Annotated[Hold, Depends(held)]):
        inside.set()
        await may_answer.wait()
        return hold.fencing_token

    async with serving(app) as client:
        try:
            first = start(client.get("/"))
            await inside.wait()
            second = start(client.get("/"))
            await asyncio.to_thread(until_waiting, lock, "k")
        finally:
            may_answer.set()
        assert (await first).json() < (await second).json()
    assert threads[0] == threads[1]
    assert not lock.active_keys


async def test_sync_routes_and_dependencies_exclude_each_other(lock):
    app, counts = FastAPI(), [0]

    def add_one():
        seen = counts[0]
        lock.status("k")  # Lets other threads run.
        counts[0] = seen + 1

    def held():
        with lock("k"):
            yield

    app.get("/dependency", dependencies=[Depends(held)])(add_one)
    app.get("/guard")(lock.guard(key=lambda: "k")(add_one))
    async with serving(app) as client:
        responses = await asyncio.gather(*map(client.get, ["/dependency", "/guard"] * 15))
    assert {response.status_code for response in responses} == {200}
    assert counts == [30]
    assert not lock.active_keys


async def test_a_route_that_asks_twice_is_told(lock):
    app = FastAPI()

    @app.get("/")
    def route():
        with lock("k"), pytest.raises(Deadlock):
            lock.acquire("k")

    async with serving(app) as client:
        assert (await client.get("/")).status_code == 200
