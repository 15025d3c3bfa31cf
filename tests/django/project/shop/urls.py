import asyncio
import os
import time

from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from keyedlock import Window, blocking
from keyedlock.django import KeyedLock, Limiter, Semaphore, database_backend, limit
from shop import bare_queue
from shop.models import Counter

counters = KeyedLock(name="counters")
plain_counters = blocking.KeyedLock(name="plain", backend=database_backend())
logins = Limiter(Window(5, per=600), name="logins")
streams = Semaphore(1, name="streams")


def increment(pk, rows=Counter.objects):
    counter = rows.get(pk=pk)
    counter.value += 1
    counter.save()
    return HttpResponse(str(os.getpid()))


def linger(response):
    """Widen the gap between the end of the block and the commit."""
    time.sleep(0.005)
    return response


@transaction.non_atomic_requests
def inside(request, pk):
    with transaction.atomic():
        with counters(pk):
            response = increment(pk)
        return linger(response)


@transaction.non_atomic_requests
def around(request, pk):
    with counters(pk), transaction.atomic():
        return linger(increment(pk))


@counters.guard(key="pk")
def guarded(request, pk):
    return increment(pk)


@limit(counters, key=lambda request: request.resolver_match.kwargs["pk"], timeout=None)
def queued(request, pk):
    return increment(pk)


def plain(request, pk):
    with plain_counters(pk):
        response = increment(pk)
    return linger(response)


def for_update(request, pk):
    return increment(pk, Counter.objects.select_for_update())


def bare(request, pk):
    bare_queue.hold_until_commit()
    return increment(pk)


def value(request, pk):
    return HttpResponse(str(Counter.objects.get_or_create(pk=pk)[0].value))


@limit(logins, key=lambda request: request.resolver_match.kwargs["pk"])
def login(request, pk):
    return HttpResponse()


@transaction.non_atomic_requests
@limit(logins, key=lambda request: request.resolver_match.kwargs["pk"])
async def login_async(request, pk):
    return HttpResponse()


@transaction.non_atomic_requests
@limit(streams, key=lambda request: "all")
async def endless(request, pk):
    async def words():
        while True:
            yield "word"
            await asyncio.sleep(0.01)

    return StreamingHttpResponse(words())


VIEWS = inside, around, guarded, queued, plain, for_update, bare, value, login, login_async, endless
urlpatterns = [path(f"{view.__name__}/<int:pk>", view) for view in VIEWS]
