"""A consumer that has died or lost its broker does not look like one that is idle."""

import asyncio
import logging

import pytest
from confluent_kafka import KafkaException
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from keyedlock import otel
from keyedlock.kafka import KeyedConsumer, _fetching, _lease
from tests.kafka.network import proxy_to
from tests.kafka.support import Handler, first, impatient, on_confluent, on_every_protocol
from tests.support.waiting import eventually


async def until_state(consumer, state):
    await eventually(lambda: consumer.health().state == state)
    return consumer.health()


async def test_health_follows_a_consumer_from_its_start_to_its_stop(topic):
    await topic.fill("a")
    handler = Handler(held="a")
    consumer, _ = topic.start(handler)
    health = consumer.health()
    assert (health.ok, health.state, health.answer_age, health.commit_age) == (False, "joining", None, None)

    await eventually(lambda: handler.started and consumer.health().commit_age is not None)
    health = consumer.health()
    assert (health.ok, health.state, health.error) == (True, "running", None)
    assert 0 <= health.answer_age <= health.commit_age

    closing = asyncio.create_task(consumer.aclose())
    assert not (await until_state(consumer, "stopping")).ok
    handler.release("a")
    await closing
    assert (consumer.health().ok, consumer.health().state) == (False, "stopped")


async def test_a_failure_is_logged_at_once_although_nobody_awaits_the_run(topic, caplog):
    await topic.fill(["hung", "bad"])

    async def handle(record):
        await asyncio.sleep(1000 * (record.key == b"hung"))
        raise OSError

    consumer, run = topic.start(handle, revoke_timeout=1000)
    await eventually(lambda: "offset 1 is not committed" in caplog.text)
    health = consumer.health()
    assert (health.ok, health.state, type(health.error), run.done()) == (False, "failed", OSError, False)
    run.cancel()
    await asyncio.wait([run])
    assert consumer.health().state == "failed"
    assert [each.exc_info[1] for each in caplog.records if each.levelno == logging.ERROR] == [health.error]


@on_confluent
async def test_a_broker_that_is_away_at_the_start_is_reported_and_waited_for(topic, caplog):
    await topic.fill("a")
    errors = []
    async with proxy_to(topic.bootstrap) as (proxy, address):
        proxy.refuse()
        inner = topic.consumer(bootstrap_servers=address) | {"error_cb": errors.append}
        consumer, _ = topic.start(Handler(), inner)
        await eventually(lambda: "the client reports" in caplog.text)
        health = consumer.health()
        assert (health.ok, health.state, type(health.error)) == (False, "joining", KafkaException)
        assert errors

        proxy.heal()
        assert (await until_state(consumer, "running")).error is None
        await consumer.aclose()


@on_confluent
async def test_a_consumer_that_cannot_join_says_so(topic, caplog, monkeypatch):
    monkeypatch.setattr(_lease, "_JOIN_SECONDS", 0.1)
    async with proxy_to(topic.bootstrap) as (proxy, address):
        proxy.hold()
        consumer, _ = topic.start(Handler(), topic.consumer(bootstrap_servers=address))
        await eventually(lambda: "has not joined its group" in caplog.text)
        proxy.heal()
        await consumer.aclose()


@on_every_protocol
@pytest.mark.parametrize("is_spare", [False, True], ids=["idle", "with no partition"])
async def test_a_member_with_nothing_to_do_is_ok_unless_it_is_cut_off(topic, is_spare, caplog):
    await topic.fill("a")
    await topic.set_session_timeout(2500)
    async with proxy_to(topic.bootstrap) as (proxy, address):
        members = []
        for _ in range(1 + is_spare):
            members.append(topic.start(Handler(), impatient(topic, 2500, bootstrap_servers=address))[0])
            await until_state(members[-1], "running")
        await eventually(lambda: sum(len(each.stats()) for each in members) == 1)
        consumer = min(members, key=lambda each: len(each.stats()))
        # It keeps hearing from the group, although there is nothing new to commit.
        await eventually(lambda: consumer.health().answer_age > 0.15)
        await eventually(lambda: consumer.health().answer_age < 0.15)

        proxy.hold()
        assert not (await until_state(consumer, "cut_off")).ok
        await eventually(lambda: "the group has not answered" in caplog.text)
        proxy.heal()
        assert (await until_state(consumer, "running")).error is None
        await asyncio.gather(*(each.aclose() for each in members))


async def test_a_rebalance_that_waits_for_another_member_is_logged(topic, caplog, monkeypatch):
    await topic.fill("a")
    handler = Handler(held="b")
    topic.start(handler)
    await topic.until_committed(1)
    await until_state(topic.start(handler)[0], "running")
    await topic.send("b")
    await eventually(lambda: 1 in handler.started)

    monkeypatch.setattr(_lease, "_JOIN_SECONDS", 0)
    topic.start(handler)  # The member with no partition rejoins at once, and the other waits for its handler.
    await eventually(lambda: "for the group to end its rebalance" in caplog.text)
    handler.release("b")


def test_a_consumer_that_was_never_run_is_not_ok():
    health = KeyedConsumer({"group.id": "g"}, ["orders"], Handler()).health()
    assert (health.ok, health.state) == (False, "joining")


@on_every_protocol
@pytest.mark.parametrize("has_commit", [False, True], ids=["a new group", "from a commit"])
async def test_the_lag_of_a_backlog_is_unknown_or_right_from_the_assignment_on(topic, has_commit):
    await topic.fill("a" * 2000)
    if has_commit:
        await topic.write_commit(0, "")
    consumer, _ = topic.start(Handler(held="a"))
    lags = set()

    def is_known():
        lags.update(each.lag for each in consumer.stats().values())
        return lags - {None}

    await eventually(is_known, interval=0)
    assert lags - {None} == {2000}


async def test_the_lag_is_unknown_while_the_end_of_the_log_is_out_of_reach(topic, monkeypatch):
    monkeypatch.setattr(_fetching, "_LOG_END_SECONDS", 0)
    monkeypatch.setattr(_fetching, "_REQUEST_SECONDS", 0.5)
    await topic.fill("a")
    async with proxy_to(topic.bootstrap) as (proxy, address):
        consumer, _ = topic.start(Handler(held="b"), topic.consumer(bootstrap_servers=address))
        await eventually(lambda: first(consumer) and first(consumer).lag == 0)
        proxy.hold()
        await topic.send("bb")
        await eventually(lambda: first(consumer).lag is None)
        proxy.heal()
        await eventually(lambda: first(consumer).lag == 2)
        with pytest.raises(TimeoutError):
            await consumer.aclose(0)


def gauges(reader):
    """Return each of the consumer's gauges, by its last word and its partition."""
    data = reader.get_metrics_data()
    return {
        (
            metric.name.rpartition(".")[2],
            point.attributes.get("messaging.destination.partition.id"),
        ): point.value
        for metric in (data.resource_metrics[0].scope_metrics[0].metrics if data else ())
        if metric.name.startswith("keyedlock.consumer.")
        for point in metric.data.data_points
    }


async def test_health_and_lag_are_metrics_and_a_new_consumer_takes_the_place_of_one_that_ended(topic):
    await topic.fill(["a", "hung", "hung"], [])
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for _ in range(2):
        consumer, run = topic.start(Handler(held=["hung"]), on_event=[otel.metrics(meter_provider=provider)])
        await asyncio.sleep(0)
        assert gauges(reader) == {("ok", None): 0}

        await eventually(lambda: [each.lag for each in consumer.stats().values()] == [2, 0])  # noqa: B023
        found = await asyncio.to_thread(gauges, reader)
        assert found.pop(("oldest_age", "0")) > 0
        assert found == {("ok", None): 1, ("lag", "0"): 2, ("lag", "1"): 0, ("oldest_age", "1"): 0}

        run.cancel()
        await asyncio.wait([run])
        assert gauges(reader) == {("ok", None): 0}


@pytest.mark.parametrize("client", ["aiokafka"])
async def test_lag_is_unknown_once_it_is_too_old(topic, monkeypatch):
    await topic.fill("a")
    consumer, _ = topic.start(Handler())
    await topic.until_committed(1)
    assert consumer.stats()[topic.name, 0].lag == 0
    loop = asyncio.get_running_loop()
    later = loop.time() + 11
    with monkeypatch.context() as patch:  # As an exporter's thread would see it, if the loop stood still.
        patch.setattr(loop, "time", lambda: later)
        assert consumer.stats()[topic.name, 0].lag is None
