"""LimitMiddleware between real uvicorn and real clients."""

import asyncio
import contextlib
import random

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from keyedlock import HoldLost, KeyedLock, Limiter, Quota, Reservoir, Semaphore, Window
from keyedlock.asgi import LimitMiddleware
from keyedlock.redis import RedisBackend
from tests.support.asgi import App, parameter, raw_request, tenant, until_waiting
from tests.support.waiting import eventually

UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture(params=["memory", "redis"])
async def backend(request, prefix):
    if request.param == "memory":
        yield None
    else:
        async with RedisBackend(request.getfixturevalue("redis_url"), prefix=prefix) as backend:
            yield backend


def websocket(client):
    return connect(str(client.base_url.copy_with(scheme="ws")), proxy=None)


async def test_a_tenant_is_told_what_is_left_and_when_to_come_back(backend, serve):
    limiter = Limiter(Window(5, per=600), name="api", backend=backend)
    app = LimitMiddleware(App(), limiter, key=tenant, cost=lambda scope: int(parameter(scope, "cost")))
    client = await serve(app)

    served = await client.post("/?cost=3", content=b"hello")
    assert (served.text, served.headers["x-app"]) == ("hello", "yes")
    assert served.headers["RateLimit-Policy"] == '"window-600s";q=5;w=600'
    assert served.headers["RateLimit"].startswith('"window-600s";r=2;t=')

    refused = await client.get("/?cost=3")
    assert (refused.status_code, refused.json()) == (429, {"detail": "Too many requests."})
    assert 570 < int(refused.headers["Retry-After"]) <= 600
    assert ";r=2;" in refused.headers["RateLimit"]

    too_large = await client.get("/?cost=6")
    assert too_large.status_code == 429
    assert "Retry-After" not in too_large.headers
    assert (await client.get("/?cost=3&tenant=other")).status_code == 200


async def test_a_tenant_with_no_credit_is_not_told_to_retry(backend, serve):
    limiter = Limiter(Reservoir(1), name="api", backend=backend)
    client = await serve(LimitMiddleware(App(), limiter, key=tenant))
    first, second = await client.get("/"), await client.get("/")
    assert (first.status_code, second.status_code) == (200, 429)
    assert "Retry-After" not in second.headers


async def test_no_key_or_name_reaches_a_response(backend, serve):
    text = 'secret"\r\nSet-Cookie: a=b\x00\N{SNOWMAN}'
    limiter = Limiter(Window(1, per=600), Quota(9, tz="Europe/Paris"), name=text, backend=backend)
    client = await serve(LimitMiddleware(App(), limiter, key=tenant))
    responses = [await client.get("/", params={"tenant": text}) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 429]
    for response in responses:
        assert "RateLimit" in response.headers
        assert "secret" not in repr(response.headers.raw) + response.text


async def test_a_stream_holds_its_slot_until_its_last_byte(backend, serve):
    app, slots = App(), Semaphore(1, name="api", backend=backend)
    client = await serve(LimitMiddleware(app, slots, key=tenant))
    async with client.stream("POST", "/stream", content=b"last") as stream:
        refused = await client.get("/")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        app.go_on.set()
        assert await stream.aread() == b"first last"
    assert (await client.get("/")).status_code == 200


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 300000\r\n\r\n" + bytes(300_000),
        b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\nunfinished",
        UPGRADE,
    ],
    ids=["no body", "a body", "part of a body", "websocket"],
)
async def test_a_client_that_hangs_up_leaves_the_queue_and_spends_nothing(backend, serve, request_bytes):
    app, limiter = App(), Limiter(Window(5, per=600), concurrency=1, name="api", backend=backend)
    client = await serve(LimitMiddleware(app, limiter, key=tenant, timeout=None))
    async with limiter("acme", cost=0):
        async with raw_request(client, request_bytes):
            await until_waiting(limiter, 1)
        await until_waiting(limiter, 0)
    assert app.holds == []
    assert (await limiter.usage("acme")).rates[0].remaining == 5


async def test_a_hang_up_behind_a_function_middleware_is_no_error(serve):
    lock, app, ended = KeyedLock(), FastAPI(), asyncio.Queue()
    app.add_middleware(LimitMiddleware, lock, key=tenant, timeout=None)

    @app.middleware("http")
    async def note_status(request, call_next):
        try:
            response = await call_next(request)
        except Exception as error:
            ended.put_nowait(error)
            raise
        ended.put_nowait(response.status_code)
        return response

    client = await serve(app)
    async with lock("acme"):
        async with raw_request(client, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"):
            await until_waiting(lock, 1)
        assert await ended.get() == 499


@pytest.mark.parametrize("size", [0, 10, 3 * 2**20])
async def test_a_request_that_waited_has_its_whole_body(serve, start, size):
    lock, body = KeyedLock(), random.Random(size).randbytes(size)
    client = await serve(LimitMiddleware(App(), lock, key=tenant, timeout=None))
    async with lock("acme"):
        request = start(client.post("/", content=body))
        await until_waiting(lock, 1)
    assert (await request).content == body


async def test_a_body_may_arrive_on_both_sides_of_the_admission(serve):
    app, lock = App(), KeyedLock()
    client = await serve(LimitMiddleware(app, lock, key=tenant, timeout=None))
    hold = await lock.acquire("acme")
    opening = b"POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: 12\r\n\r\nbefore "
    async with raw_request(client, opening) as (reader, writer):
        await until_waiting(lock, 1)
        await hold.release()
        await eventually(lambda: app.holds)
        writer.write(b"after")
        assert b"before after" in await reader.read()


async def test_a_client_that_asks_before_it_uploads_is_refused_without_uploading(serve):
    lock = KeyedLock()
    client = await serve(LimitMiddleware(App(), lock, key=tenant, timeout=0.05))
    opening = b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n"
    async with lock("acme"), raw_request(client, opening) as (reader, _):
        assert (await reader.readline()).startswith(b"HTTP/1.1 429")


async def test_a_full_queue_is_a_429_and_a_closed_primitive_a_503(serve):
    lock = KeyedLock(max_waiters=0)
    client = await serve(LimitMiddleware(App(), lock, key=tenant, timeout=None))
    async with lock("acme"):
        assert (await client.get("/")).status_code == 429
    await lock.aclose()
    assert (await client.get("/")).status_code == 503


async def test_a_websocket_holds_its_slot_until_it_closes(backend, serve):
    limiter = Limiter(Window(5, per=600), concurrency=1, name="api", backend=backend)
    client = await serve(LimitMiddleware(App(), limiter, key=tenant))
    async with websocket(client) as first:
        assert ";r=4;" in first.response.headers["RateLimit"]
        with pytest.raises(InvalidStatus) as refusal:
            await websocket(client)
        assert refusal.value.response.status_code == 429
        assert refusal.value.response.headers["Retry-After"] == "1"
    await eventually(lambda: not limiter.active_keys)


async def test_a_websocket_that_waited_works(serve, start):
    lock = KeyedLock()
    client = await serve(LimitMiddleware(App(), lock, key=tenant, timeout=None))

    async def talk():
        async with websocket(client) as socket:
            await socket.send("hello")
            return await socket.recv()

    async with lock("acme"):
        talking = start(talk())
        await until_waiting(lock, 1)
    assert await talking == "hello"


async def test_a_hold_that_is_lost_before_the_response_is_a_503(serve):
    client = await serve(LimitMiddleware(App(), KeyedLock(max_hold=0.05), key=tenant))
    assert (await client.get("/slow")).status_code == 503


async def test_a_hold_that_is_lost_during_a_stream_cuts_it_short(serve, caplog):
    client = await serve(LimitMiddleware(App(), KeyedLock(max_hold=0.2), key=tenant))
    with pytest.raises(httpx.RemoteProtocolError):
        await client.get("/stream")
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [HoldLost]
    caplog.clear()


@pytest.mark.parametrize("timeout", [0, 0.05, None])
async def test_an_outage_is_a_503_and_spares_a_response_under_way(own_redis, serve, start, timeout):
    async with RedisBackend(own_redis.url, unavailable_after=0.3) as backend:
        app, limiter = App(), Limiter(Window(5, per=600), name="api", backend=backend)
        client = await serve(LimitMiddleware(app, limiter, key=tenant, timeout=timeout))
        patient = await serve(LimitMiddleware(app, limiter, key=tenant, timeout=None))
        under_way = start(patient.get("/slow"))
        await eventually(lambda: app.holds)
        own_redis.kill()
        assert (await client.get("/")).status_code == 503
        app.go_on.set()
        assert (await under_way).status_code == 200
        assert "RateLimit" not in under_way.result().headers


async def test_a_fallback_serves_and_refuses_without_waiting_for_the_usage(own_redis, serve, monkeypatch):
    monkeypatch.setattr("keyedlock._http.USAGE_TIMEOUT", None)
    async with RedisBackend(own_redis.url, unavailable_after=1) as backend:
        limiter = Limiter(
            Window(5, per=600), name="api", backend=backend, fallback=Limiter(Window(2, per=600))
        )
        client = await serve(LimitMiddleware(App(), limiter, key=tenant))
        own_redis.kill()
        assert (await client.get("/")).status_code == 200  # Once the backend counts as down.
        responses = [await client.get("/") for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 429]
    assert max(response.elapsed.total_seconds() for response in responses) < 1


class Api:
    """A FastAPI application with 2 slots for each tenant."""

    def __init__(self, timeout):
        self.limiter = Limiter(Window(100, per=600), concurrency=2)
        self.go_on = asyncio.Event()
        self.streams = 0
        self.app = app = FastAPI(lifespan=self._lifespan)
        app.add_middleware(LimitMiddleware, self.limiter, key=self._key, cost=10, timeout=timeout)

        @app.get("/health")
        async def health(request: Request):
            return [request.state.greeting, hasattr(request.state, "hold")]

        @app.get("/settled")
        async def settled(request: Request, later: BackgroundTasks):
            await request.state.hold.settle(3)
            later.add_task(self.go_on.wait)
            return request.state.greeting

        @app.get("/stream")
        async def stream():
            return StreamingResponse(self._words())

    def _key(self, scope):
        return None if scope["path"] == "/health" else "acme"

    @contextlib.asynccontextmanager
    async def _lifespan(self, app):
        yield {"greeting": "hello"}

    async def _words(self):
        self.streams += 1
        yield "first "
        await self.go_on.wait()
        yield "last"


async def test_lifespan_state_exemptions_settling_and_background_tasks(serve):
    api = Api(timeout=0)
    client = await serve(api.app, lifespan="on")
    response = await client.get("/settled")
    assert response.json() == "hello"
    assert ";r=97;" in response.headers["RateLimit"]
    assert not api.limiter.active_keys
    api.go_on.set()

    exempt = await client.get("/health")
    assert exempt.json() == ["hello", False]
    assert "RateLimit" not in exempt.headers


async def test_streaming_responses_do_not_overlap_beyond_the_slots(serve, start):
    api = Api(timeout=None)
    client = await serve(api.app, lifespan="on")
    requests = [start(client.get("/stream")) for _ in range(10)]
    await until_waiting(api.limiter, 8)
    await eventually(lambda: api.streams == 2)
    api.go_on.set()
    assert [response.text for response in await asyncio.gather(*requests)] == ["first last"] * 10


@pytest.mark.parametrize("waits", [False, True])
async def test_a_client_that_hangs_up_during_a_stream_frees_its_slot(serve, waits):
    api = Api(timeout=None)
    client = await serve(api.app, lifespan="on")
    hold = await api.limiter.acquire("acme", weight=1 + waits)
    async with raw_request(client, b"GET /stream HTTP/1.1\r\nHost: x\r\n\r\n") as (reader, _):
        await until_waiting(api.limiter, waits)
        await hold.release()
        await reader.readuntil(b"first ")
        assert api.limiter.active_keys
    await eventually(lambda: not api.limiter.active_keys)
