"""What LimitMiddleware does that no client of uvicorn can bring about or see."""

import asyncio

import pytest

from keyedlock import (
    AcquireTimeout,
    Bucket,
    HoldLost,
    KeyedLock,
    Limiter,
    NeverFits,
    Semaphore,
    Window,
    blocking,
)
from keyedlock.asgi import LimitMiddleware
from keyedlock.asgi._middleware import MAX_READ_AHEAD
from tests.support.asgi import App, Connection, tenant
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock


async def async_key(scope):
    return "acme"


@pytest.mark.parametrize(
    ("primitive", "options", "error", "words"),
    [
        (blocking.KeyedLock(), {}, TypeError, "primitive must be"),
        (KeyedLock(), {"key": "tenant"}, TypeError, "key"),
        (KeyedLock(), {"key": async_key}, TypeError, "key"),
        (Semaphore(1), {"cost": 2}, TypeError, "cost"),
        (Semaphore(1), {"cost": len}, TypeError, "cost"),
        (Limiter(Window(1, per=1)), {"cost": -1}, ValueError, "cost"),
        (Limiter(Window(1, per=1)), {"cost": 2}, NeverFits, "cost"),
        (KeyedLock(), {"timeout": "1"}, TypeError, "timeout"),
    ],
)
def test_a_bad_argument_is_refused_at_once(primitive, options, error, words):
    with pytest.raises(error, match=words):
        LimitMiddleware(App(), primitive, **{"key": tenant, **options})


async def test_an_empty_key_is_an_error_and_no_exemption():
    app = App()
    with pytest.raises(ValueError, match="key"):
        await Connection().to(LimitMiddleware(app, KeyedLock(), key=lambda scope: ""))
    assert app.holds == []


@pytest.mark.parametrize("error", [AcquireTimeout(), HoldLost(), TimeoutError(), KeyError()], ids=repr)
async def test_the_applications_own_errors_pass_through(error):
    async def app(scope, receive, send):
        raise error

    lock, connection = KeyedLock(), Connection()
    with pytest.raises(type(error)):
        await connection.to(LimitMiddleware(app, lock, key=tenant, timeout=1))
    assert connection.sent == []
    assert not lock.active_keys


async def test_a_server_that_cannot_answer_a_websocket_with_a_status_closes_it():
    lock = KeyedLock()
    await lock.acquire("acme")
    sent = await Connection("websocket").to(LimitMiddleware(App(), lock, key=tenant))
    assert sent == [{"type": "websocket.close", "code": 1013}]


async def test_a_waiting_upload_is_read_only_so_far(start):
    lock, connection, chunk = KeyedLock(), Connection(), bytes(MAX_READ_AHEAD // 4)
    hold = await lock.acquire("acme")
    for number in range(10):
        connection.upload(chunk, more=number < 9)
    request = start(connection.to(LimitMiddleware(App(), lock, key=tenant, timeout=None)))
    await until_blocked()
    assert connection.inbox.qsize() == 6
    await hold.release()
    assert (await request)[-1]["body"] == chunk * 10


@pytest.mark.parametrize("headers", [[], [(b"content-length", b"%d" % MAX_READ_AHEAD)]])
async def test_waiting_uploads_share_one_budget(start, headers):
    lock, chunk = KeyedLock(), bytes(MAX_READ_AHEAD // 4)
    app = LimitMiddleware(App(), lock, key=tenant, timeout=None)
    for _ in range(2):  # The budget is whole again for the second round.
        hold, uploads = await lock.acquire("acme"), [Connection() for _ in range(100)]
        for upload in uploads:
            upload.scope["headers"] = headers
        requests = [start(upload.to(app)) for upload in uploads]
        await until_blocked()
        for upload in uploads:
            upload.upload(chunk, more=True).upload(chunk, more=True).upload(chunk, more=True).upload(chunk)
        await until_blocked()
        assert sum(4 - upload.inbox.qsize() for upload in uploads) * len(chunk) == 16 * 2**20

        for small in {"method": "GET"}, {"headers": [(b"content-length", b"2000")]}:
            quitter = Connection().upload()
            quitter.scope |= small
            quitter.inbox.put_nowait({"type": "http.disconnect"})
            await quitter.to(app)  # It returns while the key is held, so the hang-up was noticed.
        await hold.release()
        assert all([(await request)[-1]["body"] == chunk * 4 for request in requests])


@on_virtual_clock
@pytest.mark.parametrize("ending", ["hangs up", "is cancelled"])
@pytest.mark.parametrize("turns", range(-3, 4))
async def test_a_request_that_ends_as_it_is_admitted_leaves_nothing_behind(ending, turns):
    app, limiter, connection = App(), Limiter(Window(5, per=60), concurrency=1), Connection().upload()
    hold, tasks = await limiter.acquire("acme", cost=0), asyncio.all_tasks()
    request = asyncio.create_task(connection.to(LimitMiddleware(app, limiter, key=tenant, timeout=None)))
    await until_blocked()

    async def end():
        if ending == "hangs up":
            connection.inbox.put_nowait({"type": "http.disconnect"})
        else:
            request.cancel()

    first, second = (end, hold.release) if turns <= 0 else (hold.release, end)
    await first()
    await until_blocked(turns - 1 if turns > 0 else -turns)
    await second()
    await until_blocked()
    assert request.cancelled() if ending == "is cancelled" and not app.holds else request.exception() is None
    assert (await limiter.usage("acme")).rates[0].remaining == 5 - len(app.holds)
    assert not limiter.active_keys
    assert asyncio.all_tasks() == tasks


async def test_a_plan_that_cannot_be_read_again_costs_only_the_headers(caplog):
    plans = {}
    app = LimitMiddleware(App(), Limiter(plans.pop), key=tenant)
    for _ in range(2):
        plans["acme"] = Window(5, per=60)
        opening, _ = await Connection().upload().to(app)
        assert (opening["status"], opening["headers"]) == (200, [(b"x-app", b"yes")])
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


async def headers_of(app):
    opening, _ = await Connection().upload().to(app)
    pairs = [(name.decode(), value.decode()) for name, value in opening["headers"]]
    return {name: ", ".join(value for other, value in pairs if other == name) for name, _ in pairs}


@on_virtual_clock
async def test_two_middlewares_keep_their_policies_apart_whichever_refuses():
    inner = LimitMiddleware(App(), Limiter(Window(1, per=60)), key=tenant)
    app = LimitMiddleware(
        LimitMiddleware(inner, Semaphore(1), key=tenant), Limiter(Window(2, per=60)), key=tenant
    )
    both = '"window-60s-2";q=1;w=60, "window-60s";q=2;w=60'
    policies = [(await headers_of(app))["ratelimit-policy"] for _ in range(3)]
    assert policies == [both, both, '"window-60s";q=2;w=60']


@on_virtual_clock
async def test_a_buckets_t_is_the_time_to_its_next_unit():
    limiter = Limiter(Bucket(60, per=600, burst=60))
    app = LimitMiddleware(App(), limiter, key=tenant, cost=30)
    assert (await headers_of(app))["ratelimit"] == '"bucket-600s";r=30;t=10'
    await headers_of(app)
    await asyncio.sleep(3)
    refused = await headers_of(LimitMiddleware(App(), limiter, key=tenant))
    assert (refused["ratelimit"], refused["retry-after"]) == ('"bucket-600s";r=0;t=7', "7")


@on_virtual_clock
@pytest.mark.parametrize("cost", [2, 3])
async def test_the_rate_that_refuses_has_no_t_beyond_retry_after(cost):
    app = LimitMiddleware(
        App(), Limiter(Window(6 + cost % 2, per=60), Window(99, per=600)), key=tenant, cost=cost
    )
    for _ in range(6 // cost):
        await headers_of(app)
        await asyncio.sleep(30 // (6 // cost))
    refused = await headers_of(app)
    assert refused["retry-after"] == "30"
    short, long = refused["ratelimit"].split(", ")
    assert short == f'"window-60s";r={cost % 2};t=30'
    assert int(long.rpartition("=")[2]) > 500


async def test_a_server_may_refuse_the_answer_to_a_client_that_hung_up():
    async def send(message):
        connection.sent.append(message["status"])
        raise ConnectionResetError

    lock, connection = KeyedLock(), Connection()
    connection.inbox.put_nowait({"type": "http.disconnect"})
    async with lock("acme"):
        app = LimitMiddleware(App(), lock, key=tenant, timeout=None)
        await asyncio.create_task(app(connection.scope, connection.inbox.get, send))
    assert connection.sent == [499]
