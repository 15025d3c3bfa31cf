"""Metrics and traces for OpenTelemetry. This needs the extra "otel"."""

import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keyedlock._api.errors import BackendUnavailable, TimeoutInOutage, needs_extra
from keyedlock._api.events import Event

with needs_extra("otel", "opentelemetry"):
    import opentelemetry.metrics
    import opentelemetry.trace
    from opentelemetry.metrics import Observation

__all__ = ["metrics", "traces"]

# The SDK's default boundaries are meant for milliseconds, and would put nearly every wait in one bucket.
_SECONDS = (0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


def metrics(
    *, meter_provider: opentelemetry.metrics.MeterProvider | None = None
) -> Callable[[Event[Any]], None]:
    """Return an `on_event` function that feeds OpenTelemetry. Any number of primitives can share it.

    Measurements carry the primitive's name as `keyedlock.name`. Keys never become attributes, as there is no
    bound on how many there are. A `KeyedConsumer` that is given it also exports its health and its lag.

    Args:
        meter_provider: The default is the global one, which may be set later.
    """
    _check_provider("metrics: meter_provider", meter_provider, opentelemetry.metrics.MeterProvider)
    meter = opentelemetry.metrics.get_meter("keyedlock", meter_provider=meter_provider)

    def durations(name: str, description: str) -> opentelemetry.metrics.Histogram:
        return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

    waits = durations("keyedlock.wait.duration", "Time from a request until it was admitted or abandoned.")
    holds = durations("keyedlock.hold.duration", "Time from a grant until its release or loss.")
    observed = _observed_by(meter_provider)
    holders, waiters, lock = observed.holders, observed.waiters, observed.lock
    count, gauge = meter.create_observable_up_down_counter, meter.create_observable_gauge
    for create, name, observe, unit, description in (
        (count, "hold.active", _holders, "{hold}", "Holds in this process."),
        (count, "request.waiting", _waiters, "{request}", "Queued requests in this process."),
        (
            gauge,
            "consumer.ok",
            _health,
            "",
            "1 while a group's consumers in this process are running, else 0.",
        ),
        (gauge, "consumer.lag", _lags, "{record}", "A partition's records that are not finished."),
        (gauge, "consumer.oldest_age", _ages, "s", "Time since its oldest unfinished record was fetched."),
    ):
        create(f"keyedlock.{name}", [_callback(meter_provider, observe)], unit, description)
    counters = {
        "lost": meter.create_counter("keyedlock.hold.lost", "{hold}", "Holds that were taken away."),
        "reaped": meter.create_counter(
            "keyedlock.hold.reaped", "{hold}", "Holds of dead processes that were freed."
        ),
        "rejected": meter.create_counter(
            "keyedlock.request.refused", "{request}", "Requests that ended in an error."
        ),
        "slowed": meter.create_counter("keyedlock.key.slowed", "{back_off}", "Back-offs that slowed a key."),
        "retry": meter.create_counter(
            "keyedlock.job.retries", "{retry}", "Attempts that failed and will be repeated."
        ),
        "error": meter.create_counter(
            "keyedlock.backend.errors", "{error}", "Failures that no caller was given."
        ),
    }
    counters["abandoned"] = counters["rejected"]

    def record(event: Event[Any]) -> None:
        kind, name = event.kind, event.name
        if kind == "queued" or event.was_queued:
            with lock:
                waiters[name] = waiters.get(name, 0) + (1 if kind == "queued" else -1)
        if kind == "acquired" or event.held is not None:
            with lock:
                holders[name] = holders.get(name, 0) + (1 if kind == "acquired" else -1)
        if event.waited is not None:
            waits.record(event.waited, _outcome(name, kind))
        if event.held is not None:
            holds.record(event.held, _outcome(name, kind))
        if event.error is not None and kind in counters:
            counters[kind].add(1, {**_named(name), "error.type": _error_type(event.error)})
        elif kind in ("reaped", "slowed"):
            counters[kind].add(1, _named(name))

    record.watch_consumer = observed.watch_consumer  # type: ignore[attr-defined]
    return record


def traces(
    *, tracer_provider: opentelemetry.trace.TracerProvider | None = None
) -> Callable[[Event[Any]], None]:
    """Return an `on_event` function that records each wait as a span in the requester's trace.

    The span, `keyedlock.wait`, runs from the request until it was admitted or abandoned. Keys never become
    attributes, as they often identify people.

    Args:
        tracer_provider: The default is the global one, which may be set later.
    """
    _check_provider("traces: tracer_provider", tracer_provider, opentelemetry.trace.TracerProvider)
    tracer = opentelemetry.trace.get_tracer("keyedlock", tracer_provider=tracer_provider)

    def record(event: Event[Any]) -> None:
        if event.waited is None:
            return
        attributes = {**_outcome(event.name, event.kind), "keyedlock.queued": event.was_queued}
        ended = time.time_ns()
        span = tracer.start_span(
            "keyedlock.wait", attributes=attributes, start_time=ended - round(event.waited * 1e9)
        )
        if event.error is not None:
            span.set_attribute("error.type", _error_type(event.error))
            span.set_status(opentelemetry.trace.StatusCode.ERROR)  # No description: it would name the key.
        span.end(ended)

    return record


class _Observed:
    """What OpenTelemetry reads at each collection: holders and waiters by name, and Kafka consumers.

    We count the first two ourselves. An ordinary up-down counter drops what is added before the global
    provider is set, and would be wrong from then on.
    """

    def __init__(self) -> None:
        self.holders: dict[str | None, int] = {}
        self.waiters: dict[str | None, int] = {}
        self.lock = threading.Lock()  # A hook may serve several loops, each on a thread of its own.
        self._groups: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def watch_consumer(self, consumer: Any, group: str) -> None:
        """Observe a `KeyedConsumer`, in place of any of its group that have ended."""
        with self.lock:
            for other, its_group in list(self._groups.items()):
                if its_group == group and other.health().state in ("stopped", "failed"):
                    del self._groups[other]
            self._groups[consumer] = group

    def consumers(self) -> list[tuple[Any, str]]:
        """Return each consumer with its group."""
        with self.lock:
            return list(self._groups.items())


# All calls of `metrics` with one provider share this, because a provider keeps only the first callback that
# is registered for an instrument's name.
_observed: weakref.WeakKeyDictionary[object, _Observed] = weakref.WeakKeyDictionary()
_globally_observed = _Observed()


def _observed_by(provider: object) -> _Observed:
    return _globally_observed if provider is None else _observed.setdefault(provider, _Observed())


def _callback(
    provider: object, observe: Callable[[list[_Observed]], Iterable[Observation]]
) -> Callable[[object], list[Observation]]:
    def callback(options: object) -> list[Observation]:
        global_provider = opentelemetry.metrics.get_meter_provider()
        is_global = provider is None or provider is global_provider
        providers = (None, global_provider) if is_global else (provider,)
        return list(observe([_observed_by(each) for each in providers]))

    return callback


def _holders(sources: list[_Observed]) -> list[Observation]:
    return _totals(source.holders for source in sources)


def _waiters(sources: list[_Observed]) -> list[Observation]:
    return _totals(source.waiters for source in sources)


def _totals(counts: Iterable[dict[str | None, int]]) -> list[Observation]:
    totals: Counter[str | None] = Counter()
    for each in counts:
        totals.update(each.copy())
    return [Observation(total, _named(name)) for name, total in totals.items()]


def _health(sources: list[_Observed]) -> list[Observation]:
    is_ok: dict[str, bool] = {}
    for source in sources:
        for consumer, group in source.consumers():
            is_ok[group] = is_ok.get(group, True) and consumer.health().ok
    return [Observation(int(ok), _named(group)) for group, ok in is_ok.items()]


def _lags(sources: list[_Observed]) -> list[Observation]:
    return [Observation(stats.lag, where) for stats, where in _partitions(sources) if stats.lag is not None]


def _ages(sources: list[_Observed]) -> list[Observation]:
    return [Observation(stats.oldest_age or 0.0, where) for stats, where in _partitions(sources)]


def _partitions(sources: list[_Observed]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the `PartitionStats` of each assigned partition, and its attributes."""
    for source in sources:
        for consumer, group in source.consumers():
            for (topic, number), stats in consumer.stats().items():
                where = {
                    "messaging.destination.name": topic,
                    "messaging.destination.partition.id": str(number),
                }
                yield stats, {**_named(group), **where}


def _check_provider(what: str, provider: object, kind: type) -> None:
    if provider is not None and not isinstance(provider, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(provider).__name__}.")


def _named(name: str | None) -> dict[str, Any]:
    return {} if name is None else {"keyedlock.name": name}


@functools.lru_cache(maxsize=1024)
def _outcome(name: str | None, kind: str) -> dict[str, Any]:
    return {**_named(name), "keyedlock.outcome": kind}


def _error_type(error: BaseException) -> str:
    # `TimeoutInOutage` is private, so report its public base class.
    kind = BackendUnavailable if isinstance(error, TimeoutInOutage) else type(error)
    package = kind.__module__.partition(".")[0]
    if package == "builtins":
        return kind.__qualname__
    return f"{package if package == 'keyedlock' else kind.__module__}.{kind.__qualname__}"
