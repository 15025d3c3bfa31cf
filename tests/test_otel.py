import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from keyedlock import AcquireTimeout, Event, HoldLost, KeyedLock, Limiter, QueueFull, Retry
from keyedlock._api.errors import TimeoutInOutage
from keyedlock.otel import _error_type, metrics, traces
from tests.support.clock import until_blocked
from tests.support.distant import DistantBackend
from tests.support.docs import run_block
from tests.support.loops import on_virtual_clock


class Collector:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.on_event = metrics(meter_provider=MeterProvider(metric_readers=[self._reader]))

    def all(self):
        data = self._reader.get_metrics_data()
        return {m.name: m for r in data.resource_metrics for scope in r.scope_metrics for m in scope.metrics}

    def values(self, name, by="keyedlock.name"):
        points = self.all()[name].data.data_points
        return {
            point.attributes.get(by): getattr(point, "sum", None) or getattr(point, "value", 0)
            for point in points
        }


@pytest.fixture
def collector():
    return Collector()


@on_virtual_clock
async def test_wait_and_hold_times_are_seconds(collector):
    lock = KeyedLock(name="users", on_event=collector.on_event)
    await asyncio.gather(lock.run("k", asyncio.sleep, 2), lock.run("k", asyncio.sleep, 3))
    assert collector.values("keyedlock.wait.duration") == {"users": 2}
    assert collector.values("keyedlock.hold.duration") == {"users": 5}
    histogram = collector.all()["keyedlock.hold.duration"]
    assert histogram.unit == "s"
    assert 0.005 in histogram.data.data_points[0].explicit_bounds


@on_virtual_clock
async def test_holders_and_waiters_return_to_zero_however_requests_end(collector):
    lock = KeyedLock(name="users", max_hold=10, max_waiters=3, on_event=collector.on_event)
    overstayer = lock.submit("k", asyncio.sleep, 60)
    impatient = lock.submit("k", asyncio.sleep, 0, timeout=1)
    quitter = lock.submit("k", asyncio.sleep, 0)
    lock.submit("k", asyncio.sleep, 0)
    with pytest.raises(QueueFull):
        await lock.acquire("k")
    await until_blocked()
    assert collector.values("keyedlock.hold.active") == {"users": 1}
    assert collector.values("keyedlock.request.waiting") == {"users": 3}

    quitter.cancel()
    await lock.wait_all()
    assert isinstance(overstayer.exception(), HoldLost)
    assert isinstance(impatient.exception(), AcquireTimeout)
    assert collector.values("keyedlock.hold.active") == {"users": 0}
    assert collector.values("keyedlock.request.waiting") == {"users": 0}
    assert collector.values("keyedlock.hold.lost") == {"users": 1}
    refusals = collector.values("keyedlock.request.refused", by="error.type")
    assert refusals == {"keyedlock.QueueFull": 1, "keyedlock.AcquireTimeout": 1}


@on_virtual_clock
async def test_retries_are_counted_and_keys_are_never_attributes(collector):
    async def fail():
        raise OSError

    limiter = Limiter(on_event=collector.on_event)
    with pytest.raises(OSError):  # noqa: PT011
        await limiter.run("customer-17", fail, retry=Retry(3))
    assert collector.values("keyedlock.job.retries", by="error.type") == {"OSError": 2}
    attributes = [dict(point.attributes) for m in collector.all().values() for point in m.data.data_points]
    assert "customer-17" not in repr(attributes)


def test_reaped_holds_and_backend_errors_are_counted(collector):
    collector.on_event(Event("reaped", "users", "k", fencing_token=1))
    collector.on_event(Event("error", "users", "k", error=ConnectionError()))
    assert collector.values("keyedlock.hold.reaped") == {"users": 1}
    assert collector.values("keyedlock.backend.errors") == {"users": 1}


def test_a_meter_is_not_mistaken_for_a_provider():
    with pytest.raises(TypeError, match="MeterProvider"):
        metrics(meter_provider=MeterProvider().get_meter("x"))


LATE_PROVIDER = """
import asyncio
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from keyedlock import KeyedLock
from keyedlock.otel import metrics

def show():
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    levels = {m.name: m.data.data_points for m in scope.metrics}
    for name in ("keyedlock.hold.active", "keyedlock.request.waiting"):
        print(sum(point.value for point in levels[name]))

async def main():
    early, named = KeyedLock(on_event=metrics()), KeyedLock(on_event=metrics(meter_provider=provider))
    async with early("k"), named("k"):
        early.submit("k", asyncio.sleep, 0)
        set_meter_provider(provider)
        async with KeyedLock(on_event=metrics())("k"):
            show()
    await early.wait_all()
    show()

reader = InMemoryMetricReader()
provider = MeterProvider(metric_readers=[reader])
asyncio.run(main())
"""


def test_a_provider_that_is_set_during_a_hold_counts_it_and_every_hook(tmp_path):
    assert run_block(LATE_PROVIDER, {}, tmp_path).split() == ["3", "1", "0", "0"]


@on_virtual_clock
async def test_each_wait_is_a_span_in_the_trace_of_its_requester(collector):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    on_event = [traces(tracer_provider=provider), collector.on_event]
    lock = KeyedLock(name="users", backend=DistantBackend(0.5), on_event=on_event)

    async def request(name, ask, **options):
        with provider.get_tracer("app").start_as_current_span(name):
            await ask("customer-17", asyncio.sleep, 3, **options)

    requests = [
        request("first", lock.run),
        request("hasty", lock.run, timeout=2),
        request("last", lock.submit),
    ]
    await asyncio.gather(*requests, return_exceptions=True)
    names = {span.context.span_id: span.name for span in exporter.get_finished_spans()}
    waits = {names[s.parent.span_id]: s for s in exporter.get_finished_spans() if s.name == "keyedlock.wait"}
    seconds = {name: (span.end_time - span.start_time) / 1e9 for name, span in waits.items()}
    assert seconds == {"first": 0.5, "hasty": 2, "last": 4}
    assert dict(waits["hasty"].attributes) == {
        "keyedlock.name": "users",
        "keyedlock.outcome": "abandoned",
        "keyedlock.queued": True,
        "error.type": "keyedlock.AcquireTimeout",
    }
    assert [name for name, span in waits.items() if not span.status.is_ok] == ["hasty"]
    assert not any("customer-17" in span.to_json() for span in waits.values())
    assert collector.values("keyedlock.hold.duration") == {"users": 6}


def test_a_tracer_is_not_mistaken_for_a_provider():
    with pytest.raises(TypeError, match="TracerProvider"):
        traces(tracer_provider=TracerProvider().get_tracer("x"))


def test_a_timeout_in_an_outage_is_counted_under_a_public_name():
    assert _error_type(TimeoutInOutage()) == "keyedlock.BackendUnavailable"
