"""A librdkafka client that never connects again, though the broker is back.

The real cause is a race in librdkafka. Here, one client alone has a route to the broker that then breaks.
"""

import asyncio
import gc
import threading
import weakref

import pytest

from keyedlock.kafka._clients import confluent, confluent_connection
from tests.kafka.network import proxy_to
from tests.kafka.support import Handler, impatient, on_confluent
from tests.support.waiting import eventually

REPLACED = "Starting a new one"
ROLES = {
    "member": ("Consumer", lambda settings: "error_cb" in settings),
    "log ends": ("Consumer", lambda settings: "error_cb" not in settings),
    "topic ids": ("AdminClient", lambda settings: True),
}


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(confluent_connection, "_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(confluent_connection, "_CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(confluent, "_REQUEST_SECONDS", 0.5)


@pytest.fixture
async def route(topic):
    async with proxy_to(topic.bootstrap) as route:
        yield route


def route_first(monkeypatch, role, address):
    """Send the first client in this role through `address`."""
    (name, has_role), routed = ROLES[role], []
    make = getattr(confluent, name)

    def make_routed(settings):
        if routed or not has_role(settings):
            return make(settings)
        routed.append(make({**settings, "bootstrap.servers": address}))
        return routed[0]

    monkeypatch.setattr(confluent, name, make_routed)


def cut_off(proxy):
    proxy.refuse()
    proxy.cut()


async def hold_a_commit(topic, proxy):
    """Hold the connection on which the member joined. There, only a commit names both group and topic."""
    proxy.hold(matching=b"roundrobin")
    await eventually(lambda: proxy.held().count(topic.name.encode()) >= 2)


async def start(topic, handler, **options):
    await topic.set_session_timeout(2500)
    return topic.start(handler, impatient(topic, 2500, reconnect_backoff_max_ms=100, **options))


async def check_that_a_stranded_member_is_replaced(topic, route, monkeypatch):
    proxy, address = route
    route_first(monkeypatch, "member", address)
    await topic.fill("a")
    handler = Handler()
    consumer, _ = await start(topic, handler)
    await topic.until_committed(1)
    cut_off(proxy)
    await topic.send("a")
    await eventually(lambda: len(handler.started) > 1, timeout=70)
    await topic.until_committed(2)
    assert handler.started == [0, 1]
    await eventually(lambda: consumer.health().ok)


@pytest.mark.parametrize("client", ["cooperative"])
async def test_a_stranded_member_is_replaced(topic, route, monkeypatch):
    await check_that_a_stranded_member_is_replaced(topic, route, monkeypatch)


@on_confluent
@pytest.mark.parametrize("is_committing", [False, True], ids=["at any time", "in a commit"])
async def test_a_replaced_member_that_comes_back_undoes_no_commit_and_repeats_nothing(
    topic, route, monkeypatch, is_committing
):
    proxy, address = route
    route_first(monkeypatch, "member", address)
    await topic.fill("a")
    handler = Handler()
    consumer, _ = await start(topic, handler)
    await topic.until_committed(1)
    old = consumer._member._client._member
    if is_committing:  # librdkafka then does not return until it has connected again.
        await hold_a_commit(topic, proxy)
    cut_off(proxy)
    await topic.send("bb")
    await topic.until_committed(3)

    proxy.heal()
    await asyncio.wrap_future(old.thread._ended)
    assert await topic.committed() == [3]
    await topic.send("c")
    await topic.until_committed(4)
    assert handler.started == [0, 1, 2, 3]


@on_confluent
async def test_a_member_that_is_stranded_in_its_assignment_is_replaced(topic, route, monkeypatch):
    proxy, address = route
    route_first(monkeypatch, "member", address)
    on_assign, has_cut = confluent.ConfluentClient._on_assign, threading.Event()

    def cut_and_assign(*arguments):
        if not has_cut.is_set():
            has_cut.set()
            cut_off(proxy)
        on_assign(*arguments)

    monkeypatch.setattr(confluent.ConfluentClient, "_on_assign", cut_and_assign)
    await topic.fill("ab")
    handler = Handler()
    await start(topic, handler)
    await topic.until_committed(2)
    assert handler.started == [0, 1]


@on_confluent
async def test_a_stranded_reader_of_topic_ids_is_replaced(topic, route, monkeypatch):
    proxy, address = route
    route_first(monkeypatch, "topic ids", address)
    await topic.fill("a")
    handler = Handler()
    await start(topic, handler)
    await topic.until_committed(1)
    cut_off(proxy)
    await topic.send("a")
    await topic.until_committed(2)
    assert handler.started == [0, 1]


@on_confluent
async def test_a_stranded_reader_of_log_ends_is_replaced(topic, route, monkeypatch):
    proxy, address = route
    route_first(monkeypatch, "log ends", address)
    await topic.fill("a")
    consumer, _ = await start(topic, Handler())
    await topic.until_committed(1)
    cut_off(proxy)
    member = consumer._member
    [name] = member._assignment
    assert await eventually(lambda: member._fetcher._log_range(name)) == range(1)


@on_confluent
async def test_no_client_is_replaced_while_the_broker_is_away(topic, route, monkeypatch, caplog):
    proxy, address = route
    await topic.fill("a")
    consumer, _ = await start(topic, Handler(), bootstrap_servers=address)
    await topic.until_committed(1)
    cut_off(proxy)
    await eventually(lambda: consumer.health().answer_age > 4)
    assert REPLACED not in caplog.text


@on_confluent
async def test_the_trial_clients_of_an_outage_do_not_pile_up(topic, route, monkeypatch, request):
    """Each has threads and sockets, and an idle process seldom runs the cyclic collector."""
    made = []

    class Noted(confluent_connection.AdminClient):
        def __init__(self, settings):
            super().__init__(settings)
            made.append(weakref.ref(self))

    proxy, address = route
    await topic.fill("a")
    await start(topic, Handler(), bootstrap_servers=address)
    await topic.until_committed(1)
    request.addfinalizer(gc.enable)
    gc.disable()
    with monkeypatch.context() as patch:
        patch.setattr(confluent_connection, "AdminClient", Noted)
        cut_off(proxy)
        await eventually(lambda: len(made) > len(ROLES))
    await eventually(lambda: made[0]() is None)
    proxy.heal()


@pytest.mark.parametrize("client", ["new-protocol"])
async def test_the_replacement_of_a_static_member_waits_for_its_place(topic, route, monkeypatch, caplog):
    proxy, address = route
    route_first(monkeypatch, "member", address)
    await topic.fill("a")
    consumer, run = await start(topic, Handler(), group_instance_id="one")
    await topic.until_committed(1)
    cut_off(proxy)
    consumer._member._client._member.give_up("is stranded")
    await topic.send("a")
    await topic.until_committed(2)
    assert "failed to rejoin" in caplog.text
    assert not run.done()
