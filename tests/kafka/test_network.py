"""The route that other tests break must itself leave nothing open."""

import asyncio
import gc
import socket

import pytest

from tests.kafka.network import HOST, proxy_to
from tests.support.waiting import eventually_sync


@pytest.mark.parametrize("turns", range(6))
async def test_a_client_that_connects_as_the_route_ends_leaks_no_socket(turns):
    before = asyncio.all_tasks()
    with socket.create_server((HOST, 0)) as broker, socket.socket() as client:
        async with proxy_to(f"{HOST}:{broker.getsockname()[1]}") as (proxy, _):
            client.connect((HOST, proxy.port))
            eventually_sync(lambda: proxy.connections() and all(link._connected for link in proxy._links))
            for _ in range(turns):
                await asyncio.sleep(0)
    assert asyncio.all_tasks() == before
    gc.collect()  # An unclosed socket warns now, and a warning fails the test.
