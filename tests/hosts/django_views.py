"""Async views under threads, run as `python -m tests.hosts.django_views URL PREFIX`.

Under WSGI, Django gives each such request a new event loop.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from keyedlock import KeyedLock
from keyedlock.redis import RedisBackend

URL, PREFIX = sys.argv[1:]
lock = KeyedLock(name="accounts", backend=RedisBackend(URL, prefix=PREFIX))
balances = Counter()


async def deposit(request, account):
    async with lock(account):
        balance = balances[account]
        await lock.status(account)
        balances[account] = balance + 1
    return HttpResponse()


urlpatterns = [path("<int:account>", deposit)]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["testserver"], SECRET_KEY="test")
django.setup()
with ThreadPoolExecutor(10) as server:
    statuses = Counter(server.map(lambda number: Client().get(f"/{number % 4}").status_code, range(100)))
assert statuses == {200: 100}, statuses
assert balances == dict.fromkeys(range(4), 25), balances
