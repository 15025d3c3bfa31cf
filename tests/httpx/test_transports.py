"""The transports hold for as long as a response is open, and pass on what it says, with both libraries."""

import asyncio
import contextlib
import gc
import http.server
import itertools
import math
import threading
import time

import httpx
import httpx2
import openai
import pytest

from keyedlock import AcquireTimeout, Bucket, Limiter, Window, blocking
from keyedlock.httpx import AsyncLimitTransport, LimitTransport, _bodies
from keyedlock.redis import RedisBackend
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock
from tests.support.remote import in_every_outage, soon

HOST = "service.test"
URL = f"http://{HOST}/"
QUESTION = {"model": "mock", "messages": []}
EVENT = b'data: {"choices": []}\n\n'


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture
def no_automatic_collection(collect, monkeypatch):
    """As in a process whose tasks all wait, only the transport runs the collector."""
    monkeypatch.setattr(_bodies, "_may_collect_at", 0.0)
    gc.disable()
    yield
    gc.enable()


async def chunks(*parts):
    for part in parts:
        if isinstance(part, Exception):
            raise part
        yield part


def async_client(library, limiter, handler, **options):
    transport = AsyncLimitTransport(limiter, transport=library.MockTransport(handler), **options)
    return library.AsyncClient(transport=transport, follow_redirects=True)


def sync_client(library, limiter, handler, **options):
    transport = LimitTransport(limiter, transport=library.MockTransport(handler), **options)
    return library.Client(transport=transport, follow_redirects=True)


async def holders(limiter, key=HOST):
    return len((await limiter.status(key)).holders)


async def test_it_holds_until_the_response_is_closed(library):
    limiter = Limiter(concurrency=1)
    client = async_client(library, limiter, lambda _: library.Response(200, content=chunks(b"a", b"b")))
    async with client.stream("GET", URL):
        assert await holders(limiter) == 1
    assert await holders(limiter) == 0
    assert (await client.get(URL)).text == "ab"
    assert await holders(limiter) == 0


def test_the_sync_one_holds_until_the_response_is_closed(library):
    limiter = blocking.Limiter(concurrency=1)
    client = sync_client(library, limiter, lambda _: library.Response(200, content=iter([b"a", b"b"])))
    with client.stream("GET", URL):
        assert len(limiter.status(HOST).holders) == 1
    assert not limiter.status(HOST).holders
    assert client.get(URL).text == "ab"
    assert not limiter.status(HOST).holders


async def test_each_hop_of_a_redirect_is_counted_for_its_own_host(library):
    limiter = Limiter(Window(9, per=60), concurrency=1)
    hops = iter([URL + "moved", "http://other.test/"])

    def service(request):
        if location := next(hops, None):
            return library.Response(302, headers={"Location": location}, content=chunks(b""))
        return library.Response(200, text="Read already.")

    await async_client(library, limiter, service, timeout=0).get(URL)
    assert [(await limiter.usage(host)).rates[0].remaining for host in (HOST, "other.test")] == [7, 8]
    assert await holders(limiter, "other.test") == 0


async def test_key_and_cost_come_from_the_request_and_the_cost_can_be_settled(library):
    limiter = Limiter(Window(100, per=60))
    options = {"key": lambda request: request.url.path, "cost": lambda request: len(request.content)}
    client = async_client(library, limiter, lambda _: library.Response(200), **options)
    response = await client.post(URL + "a", content=b"x" * 30)
    assert (await limiter.usage("/a")).rates[0].remaining == 70
    await response.extensions["keyedlock.hold"].settle(10)
    assert (await limiter.usage("/a")).rates[0].remaining == 90


async def test_the_limits_of_a_key_are_asked_for_once_for_each_request():
    asked = []

    def rate_of(host):
        asked.append(host)
        return Window(9, per=60)

    await async_client(httpx, Limiter(rate_of), lambda _: httpx.Response(200)).get(URL)
    client = sync_client(httpx, blocking.Limiter(rate_of), lambda _: httpx.Response(200))
    await asyncio.to_thread(client.get, URL)
    assert asked == [HOST, HOST]


async def test_a_failure_to_connect_or_to_read_gives_the_slot_back(library):
    limiter = Limiter(concurrency=1)

    def service(request):
        if request.method == "POST":
            raise library.ConnectError("Refused.")
        return library.Response(200, content=chunks(b"a", library.ReadError("Reset.")))

    client = async_client(library, limiter, service, timeout=0)
    with pytest.raises(library.ConnectError):
        await client.post(URL)
    response = await client.send(client.build_request("GET", URL), stream=True)
    with pytest.raises(library.ReadError):
        await response.aread()
    assert await holders(limiter) == 0


def test_a_sync_failure_to_connect_or_to_read_gives_the_slot_back(library):
    limiter = blocking.Limiter(concurrency=1)

    def body():
        yield b"a"
        raise library.ReadError("Reset.")

    def service(request):
        if request.method == "POST":
            raise library.ConnectError("Refused.")
        return library.Response(200, content=body())

    client = sync_client(library, limiter, service, timeout=0)
    with pytest.raises(library.ConnectError):
        client.post(URL)
    response = client.send(client.build_request("GET", URL), stream=True)
    with pytest.raises(library.ReadError):
        response.read()
    assert not limiter.status(HOST).holders


@pytest.mark.parametrize("stage", ["headers", "body"])
async def test_cancelled_requests_leave_nothing(library, stage, start):
    limiter = Limiter(concurrency=1)

    async def endless():
        yield await asyncio.Event().wait()

    async def service(request):
        if stage == "headers":
            await asyncio.Event().wait()
        return library.Response(200, content=endless())

    client = async_client(library, limiter, service)
    requests = [start(client.get(URL)) for _ in range(2)]
    await until_blocked()
    assert (await limiter.status(HOST)).waiting == 1
    for request in requests:
        request.cancel()
    await asyncio.wait(requests)
    assert not limiter.is_active(HOST)


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
async def test_a_response_that_is_dropped_unread_gives_its_slot_back(library):
    client = async_client(
        library, Limiter(concurrency=1), lambda _: library.Response(200, content=chunks(b"a")), timeout=5
    )
    await client.send(client.build_request("GET", URL), stream=True)
    assert (await client.get(URL)).text == "a"


@pytest.mark.usefixtures("no_automatic_collection")
def test_a_sync_response_that_is_dropped_gives_its_slot_back():
    limiter = blocking.Limiter(concurrency=1)
    client = sync_client(httpx, limiter, lambda _: httpx.Response(200, content=iter([b"a"])), timeout=30)
    client.send(client.build_request("GET", URL), stream=True)
    assert client.get(URL).text == "a"


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
async def test_a_dropped_response_gives_back_an_outer_slot_that_another_key_waits_for():
    limiter = Limiter(Window(9, per=1), within=Limiter(concurrency=1))
    client = async_client(httpx, limiter, lambda _: httpx.Response(200, content=chunks(b"a")), timeout=5)
    await client.send(client.build_request("GET", URL), stream=True)
    assert (await client.get("http://other.test/")).text == "a"


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
async def test_a_dropped_response_gives_its_slot_back_to_requests_that_never_wait():
    limiter = Limiter(concurrency=1)
    client = async_client(httpx, limiter, lambda _: httpx.Response(200, content=chunks(b"a")), timeout=0)
    await client.send(client.build_request("GET", URL), stream=True)
    await asyncio.sleep(5)
    assert (await client.get(URL)).text == "a"


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.parametrize("concurrency", [1, None])
async def test_a_dropped_response_does_not_keep_the_limiter_from_closing(concurrency):
    limiter = Limiter(Window(9, per=1), concurrency=concurrency)
    client = async_client(httpx, limiter, lambda _: httpx.Response(200, content=chunks(b"a")))
    await client.send(client.build_request("GET", URL), stream=True)
    await limiter.aclose(timeout=5)
    assert not limiter.active_keys


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.parametrize("but", [None, "it is being read", "the service is slow", "it was closed"])
async def test_the_collector_runs_only_while_a_response_lies_unread(but, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(now()))

    async def body():
        for _ in range(60):
            yield await asyncio.sleep(5 if but == "the service is slow" else 0, b"a")

    client = async_client(httpx, Limiter(concurrency=1), lambda _: httpx.Response(200, content=body()))
    async with client.stream("GET", URL) as response:
        if but == "it was closed":
            await response.aclose()
        elif but is not None:
            async for _ in response.aiter_raw():
                await asyncio.sleep(0.9)
        await asyncio.sleep(60)
    assert bool(collections) == (but is None)


@on_virtual_clock
@pytest.mark.usefixtures("no_automatic_collection")
async def test_a_collection_that_is_put_off_is_tried_again_within_a_second(monkeypatch):
    monkeypatch.setattr(_bodies, "_may_collect_at", math.inf)
    client = async_client(httpx, Limiter(concurrency=1), lambda _: httpx.Response(200, content=chunks(b"a")))
    await client.send(client.build_request("GET", URL), stream=True)
    await asyncio.sleep(15.5)
    monkeypatch.setattr(_bodies, "_may_collect_at", 0.0)
    await client.get(URL)
    assert now() == pytest.approx(16)


@on_virtual_clock
@pytest.mark.parametrize("status", [403, 429])
async def test_nothing_is_sent_to_github_until_its_reset(status):
    arrivals = []

    def github(request):
        arrivals.append(now())
        reset = str(int(time.time()) + 3000)
        return httpx.Response(status, headers={"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset})

    client = async_client(httpx, Limiter(Window(100, per=1), concurrency=1), github)
    await asyncio.gather(client.get(URL), client.get(URL))
    assert arrivals == [0, pytest.approx(3000, abs=10)]


@on_virtual_clock
async def test_a_bare_503_slows_its_host_ever_more_and_no_other():
    def web(request):
        return httpx.Response(503 if request.url.host == HOST else 200)

    async def gaps(url):
        times = [now() for _ in range(8) if await client.get(url)]
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    client = async_client(httpx, Limiter(Bucket(5, per=1), concurrency=2), web)
    refusing, calm = await asyncio.gather(gaps(URL), gaps("http://other.test/"))
    assert refusing == sorted(set(refusing))
    assert refusing[0] > 0.39
    assert calm == pytest.approx([0.2] * 7)


@on_virtual_clock
@pytest.mark.parametrize(
    ("status", "headers"), [(429, {"Retry-After": "30"}), (200, {"RateLimit": '"a";r=0;t=30'})]
)
async def test_the_next_request_waits_as_told_and_nothing_is_retried(library, status, headers):
    arrivals = []

    def service(request):
        arrivals.append(now())
        return library.Response(status, headers=headers)

    client = async_client(library, Limiter(Window(100, per=1)), service)
    assert [(await client.get(URL)).status_code for _ in range(2)] == [status, status]
    assert arrivals == [0, pytest.approx(30.5, abs=0.5)]


def test_the_sync_one_passes_on_what_it_is_told(library):
    def service(request):
        if request.url.host == HOST:
            return library.Response(503, headers={"Retry-After": "600"})
        return library.Response(200, headers={"RateLimit": '"a";r=0;t=600'})

    client = sync_client(library, blocking.Limiter(Window(100, per=1)), service, timeout=0)
    for url in (URL, "http://other.test/"):
        client.get(url)
        with pytest.raises(AcquireTimeout):
            client.get(url)


@on_virtual_clock
@pytest.mark.parametrize(("cost", "wait"), [(1, 0), (500, 5)])
async def test_tokens_are_waited_for_as_they_refill_if_requests_have_a_cost(cost, wait):
    values = {"limit": "6000", "remaining": "0", "reset": "1m0s"}
    headers = {f"x-ratelimit-{name}-tokens": value for name, value in values.items()}
    limiter = Limiter(Window(100_000, per=60))
    client = async_client(httpx, limiter, lambda _: httpx.Response(200, headers=headers), cost=cost)
    for _ in range(2):
        await client.get(URL)
    assert now() == pytest.approx(wait, abs=0.002)


@in_every_outage
async def test_an_outage_neither_loses_nor_holds_up_a_response(proxy, prefix, outage):
    def service(request):
        outage(proxy)
        return httpx.Response(429, headers={"RateLimit": '"a";r=0;t=900'}, content=chunks(b"Later."))

    async with RedisBackend(proxy.url, prefix=prefix, lease=600, unavailable_after=600) as backend:
        limiter = Limiter(concurrency=1, name="api", backend=backend)
        assert (await soon(async_client(httpx, limiter, service).get(URL))).text == "Later."
        proxy.heal()
        assert await limiter.try_acquire(HOST) is None
        assert (await limiter.status(HOST)).holders == ()


@pytest.fixture(scope="module")
def real_url():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


async def test_by_default_it_wraps_the_transport_of_the_client_s_library(library, real_url):
    def in_a_thread():
        with library.Client(transport=LimitTransport(blocking.Limiter(concurrency=1))) as client:
            return client.get(real_url)

    async with library.AsyncClient(transport=AsyncLimitTransport(Limiter(concurrency=1))) as client:
        for response in (await client.get(real_url), await asyncio.to_thread(in_a_thread)):
            assert (type(response), response.status_code) == (library.Response, 204)


async def test_closing_the_client_closes_the_wrapped_transport(library):
    closed = []

    class Wrapped(library.AsyncBaseTransport, library.BaseTransport):
        def close(self):
            closed.append("sync")

        async def aclose(self):
            closed.append("async")

    for manage in (contextlib.aclosing, lambda client: client):
        transport = AsyncLimitTransport(Limiter(concurrency=1), transport=Wrapped())
        async with manage(library.AsyncClient(transport=transport)):
            pass
    for manage in (contextlib.closing, lambda client: client):
        with manage(
            library.Client(transport=LimitTransport(blocking.Limiter(concurrency=1), transport=Wrapped()))
        ):
            pass
    assert closed == ["async", "async", "sync", "sync"]


@pytest.mark.parametrize("in_a_block", [True, False])
async def test_closing_the_client_frees_the_slots_of_its_open_responses(library, in_a_block):
    limiter, sync_limiter = Limiter(concurrency=1), blocking.Limiter(concurrency=1)

    def in_a_thread():
        client = sync_client(library, sync_limiter, lambda _: library.Response(200, content=iter([b"a"])))
        with client if in_a_block else contextlib.closing(client):
            response = client.send(client.build_request("GET", URL), stream=True)
        return response, sync_limiter.status(HOST).holders

    client = async_client(library, limiter, lambda _: library.Response(200, content=chunks(b"a")))
    async with client if in_a_block else contextlib.aclosing(client):
        response = await client.send(client.build_request("GET", URL), stream=True)
    assert (response.is_closed, await holders(limiter)) == (False, 0)
    response, held = await asyncio.to_thread(in_a_thread)
    assert (response.is_closed, held) == (False, ())


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match=r"LimitTransport a keyedlock\.blocking\.Limiter"):
        LimitTransport(Limiter(concurrency=1))
    with pytest.raises(TypeError, match=r"takes a keyedlock\.Limiter"):
        AsyncLimitTransport(blocking.Limiter(concurrency=1))
    for name, value in {"key": "host", "cost": -1, "timeout": -1, "priority": "high"}.items():
        with pytest.raises((TypeError, ValueError), match=f"AsyncLimitTransport: {name}"):
            AsyncLimitTransport(Limiter(concurrency=1), **{name: value})


def completions(limiter, service, **options):
    http_client = async_client(httpx2, limiter, service, **options)
    return openai.AsyncOpenAI(base_url=URL, api_key="mock", http_client=http_client).chat.completions


async def test_the_sdk_s_retries_are_counted_and_it_passes_on_the_limiter_s_errors():
    limiter = Limiter(Window(2, per=600))
    answers = iter([httpx2.Response(500, headers={"retry-after-ms": "1"}), httpx2.Response(200, json={})])
    sdk = completions(limiter, lambda _: next(answers), timeout=0)
    raw = await sdk.with_raw_response.create(**QUESTION)
    assert raw.http_response.extensions["keyedlock.hold"].key == HOST
    with pytest.raises(AcquireTimeout):
        await sdk.create(**QUESTION)


@pytest.mark.usefixtures("no_automatic_collection")
async def test_breaking_out_of_the_sdk_s_stream_gives_the_slot_back():
    def service(request):
        return httpx2.Response(200, content=chunks(EVENT, EVENT))

    sdk = completions(Limiter(concurrency=1), service, timeout=30)
    async for _ in await sdk.create(**QUESTION, stream=True):
        break
    assert len([chunk async for chunk in await sdk.create(**QUESTION, stream=True)]) == 2
