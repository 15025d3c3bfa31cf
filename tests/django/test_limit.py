"""`limit` on sync and async views."""

import asyncio
import contextlib
import gc
import threading

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.db.transaction import atomic
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client, RequestFactory, override_settings
from django.test.utils import setup_test_environment, teardown_test_environment
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View

import keyedlock
from keyedlock import GLOBAL, MemoryBackend, Reservoir, Window, blocking
from keyedlock.asgi import LimitMiddleware
from keyedlock.django import KeyedLock, Limiter, limit
from tests.django.helpers import committed, is_held, write
from tests.support.asgi import App, Connection
from tests.support.waiting import PATIENCE, eventually, eventually_sync

pytestmark = pytest.mark.usefixtures("configured")


def acme(request):
    return "acme"


def get(view):
    return (async_to_sync(view) if iscoroutinefunction(view) else view)(RequestFactory().get("/"))


@pytest.fixture(params=["sync", "async"])
def view_of(request):
    """`view_of(answer)` gives a view of either kind that returns `answer(request)`."""

    def view_of(answer=lambda request: HttpResponse()):
        async def view(request):
            return answer(request)

        return answer if request.param == "sync" else view

    return view_of


@pytest.mark.parametrize(
    ("make", "statuses"),
    [
        (lambda kind: kind.Limiter(Window(2, per=600)), [200, 200, 429]),
        (lambda kind: kind.Limiter(Reservoir(1)), [200, 429]),
        (lambda kind: kind.Limiter(Window(9, per=60), within=kind.Limiter(Window(1, per=600))), [200, 503]),
    ],
    ids=["rate", "credit", "outer"],
)
def test_the_answers_are_those_of_the_middleware(view_of, make, statuses):
    async def from_middleware():
        app = LimitMiddleware(App(), make(keyedlock), key=acme)
        return [await Connection().upload().to(app) for _ in statuses]

    view = limit(make(blocking), key=acme)(view_of())
    for status, (opening, body) in zip(statuses, asyncio.run(from_middleware()), strict=True):
        response = get(view)
        assert (response.status_code, opening["status"], response.content) == (status, status, body["body"])
        ours = {name.lower(): value for name, value in response.items()}
        theirs = {name.decode(): value.decode() for name, value in opening["headers"]}
        for name in "ratelimit", "ratelimit-policy", "retry-after":
            # A second may pass between two requests.
            assert ours.get(name, "").replace("599", "600") == theirs.get(name, "").replace("599", "600")


def test_stacked_limits_exemptions_costs_and_settling(view_of):
    def answer(request):
        if not iscoroutinefunction(view):
            request.hold.settle(4)
        return HttpResponse(request.hold.key)

    view = view_of(answer)
    for key in acme, lambda request: None, acme:
        view = limit(blocking.Limiter(Window(9, per=60)), key=key, cost=lambda request: 3)(view)
    response = get(view)
    assert response.content == b"acme"
    assert response["RateLimit-Policy"] == '"window-60s-3";q=9;w=60, "window-60s";q=9;w=60'
    assert response["RateLimit"].count(";r=6;") == 1 + iscoroutinefunction(view)


def test_the_users_functions_may_use_the_database(db, view_of):
    numbers = iter(range(9))
    limiter = Limiter(lambda key: write(next(numbers)) or Window(5, per=60), name="plans")
    response = get(limit(limiter, key=lambda request: write(next(numbers)) or "acme")(view_of()))
    assert ("RateLimit" in response, committed()) == (True, 2)


def test_an_error_in_the_view_passes_through_and_frees_the_key(view_of):
    def fail(request):
        raise keyedlock.AcquireTimeout

    lock = blocking.KeyedLock()
    with pytest.raises(keyedlock.AcquireTimeout):
        get(limit(lock, key=acme)(view_of(fail)))
    assert not lock.active_keys


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_the_hold_covers_a_stream(view_of, ending):
    view = limit(blocking.Semaphore(1), key=acme)(view_of(lambda request: StreamingHttpResponse(["a"])))
    stream = get(view)
    assert get(view).status_code == 429
    if ending == "closed":
        stream.close()
    else:
        del stream
    eventually_sync(lambda: get(view).status_code == 200)


def test_under_atomic_requests_the_hold_lasts_until_the_commit(db):
    lock = KeyedLock(name="lock")
    with atomic():
        get(limit(lock, key=acme)(lambda request: lock.run("acme", HttpResponse)))
        assert is_held(lock, "acme")
    assert not is_held(lock, "acme")


def test_a_hold_that_is_lost_in_a_transaction_is_a_503_and_a_rollback(db):
    @atomic
    @limit(KeyedLock(name="lock", max_hold=0.05), key=acme)
    def view(request):
        write()
        eventually_sync(lambda: request.hold.lost)
        return HttpResponse()

    assert (get(view).status_code, committed()) == (503, 0)


async def test_an_async_request_that_is_cancelled_leaves_the_queue_and_spends_nothing(start):
    limiter, go_on = blocking.Limiter(Window(5, per=600), concurrency=1), asyncio.Event()

    @limit(limiter, key=lambda request: GLOBAL, timeout=None)
    async def view(request):
        await go_on.wait()
        return HttpResponse()

    async def until_waiting(count):
        async def is_so():
            return (await asyncio.to_thread(limiter.status)).waiting == count

        await eventually(is_so)

    holder, quitter, last = (start(view(RequestFactory().get("/"))) for _ in range(3))
    await until_waiting(2)
    quitter.cancel()
    await until_waiting(1)
    go_on.set()
    await holder
    assert ";r=3;" in (await last)["RateLimit"]


@pytest.mark.parametrize("ending", ["cancelled", "cancelled twice", "returns", "raises"])
async def test_the_hold_outlasts_the_sync_work_that_an_async_view_left_running(start, ending):
    lock, seen = blocking.KeyedLock(), []
    started, left, go_on = threading.Event(), asyncio.Event(), threading.Event()

    def work():
        started.set()
        go_on.wait(PATIENCE)
        seen.append(is_held(lock, "acme"))

    @limit(lock, key=acme)
    async def view(request):
        working = asyncio.ensure_future(sync_to_async(work)())
        await eventually(started.is_set)
        try:
            left.set()
            if "cancelled" in ending:
                await working
            if ending == "raises":
                raise OSError
            return HttpResponse()
        finally:
            working.cancel()  # As a timeout in the view does.

    serving = start(view(RequestFactory().get("/")))
    await left.wait()
    for _ in range({"cancelled": 1, "cancelled twice": 2}.get(ending, 0)):
        serving.cancel()
        await asyncio.wait([serving], timeout=0.01)
    await asyncio.wait([serving], timeout=0.05)  # Time enough for a release that does not wait.
    go_on.set()
    with contextlib.suppress(asyncio.CancelledError, OSError):
        await serving
    await eventually(lambda: seen and not lock.active_keys)
    assert (seen, serving.cancelled()) == ([True], "cancelled" in ending)


def test_a_stream_that_a_test_drops_unread_does_not_refuse_the_next_request(db, view_of):
    view = limit(KeyedLock(name="lock"), key=acme)(view_of(lambda request: StreamingHttpResponse(["a"])))
    with contextlib.ExitStack() as stack:
        setup_test_environment()
        stack.callback(teardown_test_environment)
        stack.enter_context(override_settings(ROOT_URLCONF=(path("", view),)))
        gc.disable()
        stack.callback(gc.enable)
        assert [Client().get("/").status_code for _ in range(3)] == [200] * 3
        kept = Client().get("/")
        assert Client().get("/").status_code == 429
        kept.close()


def test_class_based_views():
    once = limit(blocking.Limiter(Window(2, per=600)), key=acme)

    class Plain(View):
        @method_decorator(once)
        def get(self, request):
            return HttpResponse()

    class Async(View):
        async def get(self, request):
            return HttpResponse()

    class Mistaken(View):
        @once
        def get(self, request):
            return HttpResponse()

    assert [get(view).status_code for view in [Plain.as_view(), once(Async.as_view())] * 2] == [
        200,
        200,
        429,
        429,
    ]
    with pytest.raises(TypeError, match="method_decorator"):
        get(Mistaken.as_view())


def test_an_async_class_is_refused():
    with pytest.raises(TypeError, match=r"keyedlock\.django"):
        limit(keyedlock.KeyedLock(name="n", backend=MemoryBackend()), key=acme)


async def test_async_with_says_what_to_use():
    lock = KeyedLock(name="lock", backend=MemoryBackend())
    for block in lock("k"), lock.many("j", "k"):
        with pytest.raises(TypeError, match="sync_to_async"):
            async with block:
                pass
